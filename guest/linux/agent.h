/* The agent runs the host's commands inside the guest, with one process for each connection. */
#pragma once

/* Listens on AGENT_PORT. Returns only if it cannot. */
void agent_listen(void);

/* Runs one command for the host on the stream `fd`. Call it in a process of its own. */
void agent_serve(int fd);
