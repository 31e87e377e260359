#include "vmm/cli/command.h"
#include "vmm/cli/output.h"

#include <stdio.h>
#include <stdlib.h>

struct doctor_options {
    bool json, cpu;
};

static const struct flag doctor_flags[] = {
    {"json", NULL, flag_set, offsetof(struct doctor_options, json), "print JSON", 0},
    {"cpu", NULL, flag_set, offsetof(struct doctor_options, cpu),
     "instead, print this host's CPU as a file for --cpu-baseline", 0},
    {0},
};

static const char *const results[] = {"ok", "limited", "failed"};

static void print_check(void *unused, const struct vmm_check *check)
{
    (void)unused;
    printf("%-8s %-16s %s\n", results[check->result], check->name, check->detail);
    if (check->remedy)
        printf("%-25s -> %s\n", "", check->remedy);
}

static void append_check(void *list, const struct vmm_check *check)
{
    json_array_append_new(list,
                          json_pack("{ss ss so so}", "name", check->name, "result",
                                    results[check->result], "detail", printable_json(check->detail),
                                    "remedy", printable_json(check->remedy)));
}

static int print_cpu(void)
{
    struct vmm_error err;
    char *text;

    if (vmm_describe_cpu(&text, &err))
        return report_error(&err);
    puts(text);
    free(text);
    return EXIT_SUCCESS;
}

static int doctor(int argc, char **argv)
{
    struct doctor_options options = {0};

    parse_arguments(&doctor_command, argc, argv, &options);
    if (options.cpu)
        return print_cpu();

    json_t *checks = json_array();
    int failures = vmm_doctor(options.json ? append_check : print_check, checks);
    json_t *report = json_pack("{sb so}", "ok", !failures, "checks", checks);

    if (options.json)
        print_json(report);
    json_decref(report);
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}

const struct command doctor_command = {
    .name = "doctor",
    .usage = "[--json] [--cpu]",
    .summary = "Try what this host can do, and say how to mend the rest",
    .details = "The exit status is 1 if a check failed; a limited one does not count.",
    .flags = doctor_flags,
    .run = doctor,
};
