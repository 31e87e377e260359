/* What a service manager is told, by the protocol of sd_notify(3). Main thread only. */
#pragma once

/* Connects to $NOTIFY_SOCKET, if that is set. Returns 0 or a negative errno. */
int notify_open(void);

/* Sends lines of KEY=VALUE, and never waits. */
void notify(const char *format, ...) __attribute__((format(printf, 1, 2)));
