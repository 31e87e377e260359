/* From the words of AGENT_START to a running program. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct guest_command {
    char *settings, *arguments, *end; /* words that each end in a NUL; an empty one parts them */
};

/* `words` ends in a NUL. Returns false if there is no program among them. */
bool command_parse(struct guest_command *command, char *words, size_t length, bool has_settings);

/* The value of the last setting of that kind, or NULL. */
const char *command_setting(const struct guest_command *command, char kind);

/* In a new process, whose three streams are ready. A failure is told on its stderr. */
_Noreturn void command_become(const struct guest_command *command);
