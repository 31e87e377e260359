/* Commands and their flags, as tables that drive parsing, suggestions and help alike. */
#pragma once

#include "vmm/api/logger.h"
#include "vmm/api/support.h"

#include <limits.h>

#define EXIT_USAGE      2
#define EXIT_UNFINISHED 125 /* a guest command did not finish here */

struct flag;

/* Stores `text`, which is NULL for a flag without a value, in `field`. */
typedef int flag_parser(const struct flag *flag, const char *text, void *field,
                        struct vmm_error *err);

/* Defines a flag_parser, few of which need all their arguments. */
#define FLAG_PARSER(name)                                                                          \
    int name(const struct flag *flag __attribute__((unused)),                                      \
             const char *text __attribute__((unused)), void *field,                                \
             struct vmm_error *err __attribute__((unused)))

/* A table of flags ends with a zeroed one. */
struct flag {
    const char *name;  /* without the dashes */
    const char *value; /* such as "FILE" or "lazy|map|eager"; NULL if it takes none */
    flag_parser *parse;
    size_t offset;    /* of its field in the command's options */
    const char *help; /* NULL hides it */
    char letter;      /* its short form, or 0 */
};

struct cpu_list {
    unsigned cpus[1024];
    size_t count;
};

flag_parser flag_set;      /* bool */
flag_parser flag_text;     /* const char * */
flag_parser flag_number;   /* unsigned */
flag_parser flag_count;    /* unsigned, at least 1 */
flag_parser flag_choice;   /* int or an enum: the position in the flag's `value` */
flag_parser flag_word;     /* const char *: one of those */
flag_parser flag_size;     /* uint64_t bytes; needs a unit */
flag_parser flag_duration; /* uint64_t milliseconds */
flag_parser flag_period;   /* the same, at least 1 */
flag_parser flag_cpus;     /* struct cpu_list, from "0,2-5" */

/* For a command whose only option is a bool that --json sets. */
extern const struct flag json_flags[];

struct command {
    const char *name;
    const char *usage; /* what follows the name */
    const char *summary;
    const char *details;                                         /* for --help; may be NULL */
    const struct flag *flags;                                    /* may be NULL */
    const struct flag *boot_flags, *host_flags, *resource_flags; /* for the same options struct */
    unsigned min_operands, max_operands;
    bool guest_command;                /* what follows "--" is a command for the guest */
    int (*run)(int argc, char **argv); /* gets what follows the name; returns the exit status */
    /* Optional: is shown each flag, in place of its parser. */
    void (*visit)(const struct flag *flag, const char *text, void *options);
};

struct arguments {
    const char *operands[3];
    unsigned count;
    char **guest_command; /* NULL if there is none */
};

/* Fills `options`. Exits after --help or a usage error. */
struct arguments parse_arguments(const struct command *command, int argc, char **argv,
                                 void *options);

/* Prints one line and exits with EXIT_USAGE. */
_Noreturn void usage_error(const struct command *command, const char *format, ...)
    PRINTF_LIKE(2, 3);

#define ADDRESS_HELP                                                                               \
    "ADDRESS is unix:PATH or tcp:HOST:PORT. TCP needs --key or --insecure on both sides."

/* Makes a usage error of a migration address of no known kind, or of TCP with no word on a key. */
void check_address(const struct command *command, const char *address, const char *key_file,
                   bool insecure);

/* The user's own folder for vmm's data, followed by `rest`. False if the user has none. */
bool data_folder(const char *rest, char folder[PATH_MAX]);

/* Whether this program was started under that name, perhaps with a version after it. */
bool named_firecracker(void);

/* Exits afterwards. */
_Noreturn void print_version(void);

/* Prints the error as one line on stderr, and returns EXIT_FAILURE. */
int report_error(const struct vmm_error *err);

extern const struct command run_command, receive_command, restore_command, migrate_command,
    snapshot_command, inspect_command, exec_command, cp_command, list_command, stats_command,
    top_command, heat_command, reclaim_command, pause_command, resume_command, stop_command,
    wait_command, fork_command, checkpoint_command, rollback_command, logs_command, upgrade_command,
    image_command, park_command, store_command, keygen_command, doctor_command, stress_command,
    firecracker_command;
