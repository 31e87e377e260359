#include "vmm/cli/command.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const struct command *const commands[] = {
    &run_command,     &exec_command,     &cp_command,         &logs_command,     &image_command,
    &list_command,    &top_command,      &stats_command,      &pause_command,    &resume_command,
    &stop_command,    &wait_command,     &receive_command,    &migrate_command,  &upgrade_command,
    &keygen_command,  &snapshot_command, &restore_command,    &inspect_command,  &park_command,
    &store_command,   &fork_command,     &checkpoint_command, &rollback_command, &heat_command,
    &reclaim_command, &doctor_command,   &stress_command,
};

static void print_overview(FILE *out)
{
    fputs("Usage: vmm COMMAND [OPTIONS]\n"
          "       vmm --api-sock PATH [--config-file FILE] ...   (Firecracker's form)\n\n"
          "Runs, migrates, forks, snapshots and ages microVMs on KVM.\n\nCommands:\n",
          out);
    for (size_t i = 0; i < COUNT(commands); i++)
        fprintf(out, "  %-12s%s\n", commands[i]->name, commands[i]->summary);
    fputs("\nVM is a name or, if it holds a slash, the path of a control socket.\n"
          "'vmm COMMAND --help' describes a command, and 'vmm help firecracker' the second form.\n"
          "To try it: vmm run --builtin hello\n",
          out);
}

static const struct command *find_command(const char *name)
{
    /* What other tools call them. */
    static const char *const synonyms[][2] = {
        {"ls|ps", "list"},        {"start|boot|create", "run"}, {"kill|shutdown|rm", "stop"},
        {"save", "snapshot"},     {"load", "restore"},          {"clone", "fork"},
        {"status|info", "stats"},
    };
    struct suggestion suggestion = {.typed = name};

    for (size_t i = 0; i < COUNT(synonyms); i++) {
        if (choice_index(synonyms[i][0], name) >= 0)
            suggestion.best = synonyms[i][1];
    }
    for (size_t i = 0; i < COUNT(commands); i++) {
        if (!strcmp(commands[i]->name, name))
            return commands[i];
        suggestion_offer(&suggestion, commands[i]->name);
    }
    usage_error(NULL, "unknown command '%s'%s", name, suggestion_text(&suggestion, ""));
}

static int dispatch(int argc, char **argv)
{
    if (named_firecracker())
        return firecracker_command.run(argc - 1, argv + 1);
    if (argc < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    if (choice_index("--version|-V|version", argv[1]) >= 0) {
        print_version();
    }
    if (choice_index("--help|-h|help", argv[1]) >= 0) {
        char *help[] = {"--help", NULL};

        if (argc > 2 && !strcmp(argv[2], "firecracker"))
            return firecracker_command.run(1, help);
        if (argc > 2 && strcmp(argv[2], "help") != 0)
            return find_command(argv[2])->run(1, help);
        print_overview(stdout);
        return EXIT_SUCCESS;
    }
    if (argv[1][0] == '-')
        return firecracker_command.run(argc - 1, argv + 1);
    return find_command(argv[1])->run(argc - 2, argv + 2);
}

int main(int argc, char **argv)
{
    struct vmm_error err;

    /* A disk image that took the place of a closed stream would receive the console's output. */
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) != fd)
            return EXIT_FAILURE;
    }

    int status = dispatch(argc, argv);

    if ((fflush(stdout) || ferror(stdout)) && !status) {
        fail_errno(&err, "cannot write the output");
        return report_error(&err);
    }
    return status;
}
