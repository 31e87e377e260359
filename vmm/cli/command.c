#include "vmm/cli/command.h"

#include "vmm/api/monitor.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define HELP_COLUMN 28

const struct flag json_flags[] = {
    {"json", NULL, flag_set, 0, "print JSON", 0},
    {0},
};

int report_error(const struct vmm_error *err)
{
    fprintf(stderr, "vmm: %s\n", err->message);
    return EXIT_FAILURE;
}

void usage_error(const struct command *command, const char *format, ...)
{
    const char *name = command ? command->name : "";
    char line[640];
    va_list args;

    va_start(args, format);
    vsnprintf(line, sizeof(line), format, args);
    va_end(args);
    make_printable(line);
    if (command == &firecracker_command)
        fprintf(stderr, "vmm: %s (see 'vmm --help' and 'vmm help firecracker')\n", line);
    else
        fprintf(stderr, "vmm: %s (see 'vmm %s%s--help')\n", line, name, *name ? " " : "");
    exit(EXIT_USAGE);
}

bool data_folder(const char *rest, char folder[PATH_MAX])
{
    const char *data = getenv("XDG_DATA_HOME"), *home = getenv("HOME");

    if (data && *data)
        snprintf(folder, PATH_MAX, "%s/vmm%s", data, rest);
    else
        snprintf(folder, PATH_MAX, "%s/.local/share/vmm%s", home ? home : "", rest);
    return (data && *data) || (home && *home);
}

bool named_firecracker(void)
{
    return !strncmp(program_invocation_short_name, "firecracker", strlen("firecracker"));
}

void print_version(void)
{
    if (named_firecracker())
        printf("Firecracker v" FIRECRACKER_API_VERSION "\n\nThat API, as served by ");
    printf("vmm %s\n", vmm_version());
    exit(fflush(stdout) ? EXIT_FAILURE : EXIT_SUCCESS);
}

void check_address(const struct command *command, const char *address, const char *key_file,
                   bool insecure)
{
    bool tcp = !strncmp(address, "tcp:", strlen("tcp:"));

    if (!tcp && strncmp(address, "unix:", strlen("unix:")) != 0)
        usage_error(command, "'%s' is not an address; write unix:PATH or tcp:HOST:PORT", address);
    if (key_file && insecure)
        usage_error(command, "give --key or --insecure, not both");
    if (tcp && !key_file && !insecure)
        usage_error(command, "TCP needs --key FILE (make one with 'vmm keygen') or --insecure");
}

static void print_flags(const char *title, const struct flag *flags)
{
    if (flags)
        printf("\n%s:\n", title);
    for (const struct flag *flag = flags; flag && flag->name; flag++) {
        if (!flag->help)
            continue;

        int width = flag->letter ? printf("  -%c, ", flag->letter) : printf("  ");

        width +=
            printf("--%s%s%s", flag->name, flag->value ? " " : "", flag->value ? flag->value : "");
        if (width >= HELP_COLUMN - 1) {
            putchar('\n');
            width = 0;
        }
        printf("%*s%s\n", HELP_COLUMN - width, "", flag->help);
    }
}

static _Noreturn void print_help(const struct command *command)
{
    printf("Usage: vmm %s%s%s\n\n%s.\n", command->name, *command->name ? " " : "", command->usage,
           command->summary);
    if (command->details)
        printf("\n%s\n", command->details);
    print_flags("Options", command->flags);
    print_flags(command == &run_command ? "What to boot" : "What --on-reboot restart boots",
                command->boot_flags);
    print_flags("Host options", command->host_flags);
    print_flags("Memory and CPU options", command->resource_flags);
    exit(EXIT_SUCCESS);
}

/* Finds a flag by its letter or, if that is 0, by the name that was typed. */
static const struct flag *search_flags(const struct command *command, char letter,
                                       struct suggestion *suggestion)
{
    const struct flag *tables[] = {command->flags, command->boot_flags, command->host_flags,
                                   command->resource_flags};

    for (size_t i = 0; i < COUNT(tables); i++) {
        for (const struct flag *flag = tables[i]; flag && flag->name; flag++) {
            if (letter ? flag->letter == letter : !strcmp(flag->name, suggestion->typed))
                return flag;
            if (flag->help)
                suggestion_offer(suggestion, flag->name);
        }
    }
    return NULL;
}

static const struct flag *find_flag(const struct command *command, const char *name, char letter)
{
    struct suggestion suggestion = {.typed = name};
    const struct flag *flag = search_flags(command, letter, &suggestion);

    if (flag)
        return flag;
    if (command == &firecracker_command &&
        search_flags(&run_command, letter, &(struct suggestion){.typed = name}))
        usage_error(&run_command, "--%s needs its command first: vmm run --%s", name, name);
    suggestion_offer(&suggestion, "help");
    usage_error(command, "unknown option %s%s%s", letter ? "-" : "--", name,
                suggestion_text(&suggestion, "--"));
}

/* Applies a flag. Without an attached value it may take `next`; returns whether it did. */
static bool apply_flag(const struct command *command, const struct flag *flag, const char *attached,
                       const char *next, void *options)
{
    const char *text = attached ? attached : next;
    struct vmm_error err;

    if (!flag->value && attached)
        usage_error(command, "--%s takes no value", flag->name);
    if (flag->value && !text)
        usage_error(command, "--%s needs a value: %s", flag->name, flag->value);
    if (command->visit)
        command->visit(flag, flag->value ? text : NULL, options);
    else if (flag->parse(flag, flag->value ? text : NULL, (char *)options + flag->offset, &err))
        usage_error(command, "--%s: %s", flag->name, err.message);
    return flag->value && !attached;
}

static bool parse_long(const struct command *command, const char *word, const char *next,
                       void *options)
{
    const char *equals = strchr(word, '=');
    char name[80];

    snprintf(name, sizeof(name), "%.*s", (int)strcspn(word, "="), word);
    return apply_flag(command, find_flag(command, name, 0), equals ? equals + 1 : NULL, next,
                      options);
}

static bool parse_letters(const struct command *command, const char *word, const char *next,
                          void *options)
{
    for (const char *letter = word; *letter; letter++) {
        const struct flag *flag = find_flag(command, word, *letter);

        if (flag->value)
            return apply_flag(command, flag, letter[1] ? letter + 1 : NULL, next, options);
        apply_flag(command, flag, NULL, NULL, options);
    }
    return false;
}

struct arguments parse_arguments(const struct command *command, int argc, char **argv,
                                 void *options)
{
    struct arguments arguments = {0};
    bool only_operands = false;

    for (int i = 0; i < argc && !arguments.guest_command; i++) {
        const char *word = argv[i];

        if (only_operands || word[0] != '-' || !word[1]) {
            if (command == &firecracker_command)
                usage_error(NULL, "unexpected argument '%s'; a command comes before its options",
                            word);
            if (arguments.count == command->max_operands)
                usage_error(command, "unexpected argument '%s'%s", word,
                            command->guest_command ? "; put -- before a command" : "");
            arguments.operands[arguments.count++] = word;
        } else if (!strcmp(word, "--help") || !strcmp(word, "-h")) {
            print_help(command);
        } else if (!strcmp(word, "--version")) {
            print_version();
        } else if (word[1] != '-') {
            i += parse_letters(command, word + 1, argv[i + 1], options);
        } else if (word[2]) {
            i += parse_long(command, word + 2, argv[i + 1], options);
        } else if (!command->guest_command) {
            only_operands = true;
        } else if (i + 1 < argc) {
            arguments.guest_command = argv + i + 1;
        } else {
            usage_error(command, "a command must follow --");
        }
    }
    if (arguments.count < command->min_operands)
        usage_error(command, "too few arguments: vmm %s %s", command->name, command->usage);
    return arguments;
}

/* ---- The kinds of value ---- */

FLAG_PARSER(flag_set)
{
    *(bool *)field = true;
    return 0;
}

FLAG_PARSER(flag_text)
{
    *(const char **)field = text;
    return 0;
}

/* Reads a decimal number and moves past it. */
static bool take_number(const char **text, unsigned *number)
{
    char *end;

    if (!isdigit((unsigned char)**text))
        return false;

    unsigned long value = strtoul(*text, &end, 10);

    *text = end;
    *number = (unsigned)value;
    return value <= INT_MAX;
}

FLAG_PARSER(flag_number)
{
    const char *rest = text;

    if (!take_number(&rest, field) || *rest)
        return fail(err, -EINVAL, "'%s' is not a whole number from 0 to %d", text, INT_MAX);
    return 0;
}

FLAG_PARSER(flag_count)
{
    if (flag_number(flag, text, field, err) || !*(unsigned *)field)
        return fail(err, -EINVAL, "'%s' is not a whole number from 1 to %d", text, INT_MAX);
    return 0;
}

FLAG_PARSER(flag_choice)
{
    int index = choice_index(flag->value, text);

    if (index < 0)
        return fail(err, -EINVAL, "'%s' is not one of %s", text, flag->value);
    *(int *)field = index;
    return 0;
}

FLAG_PARSER(flag_word)
{
    *(const char **)field = text;
    return flag_choice(flag, text, &(int){0}, err);
}

FLAG_PARSER(flag_size)
{
    return vmm_parse_size(text, 0, field, err);
}

FLAG_PARSER(flag_duration)
{
    return vmm_parse_duration(text, field, err);
}

/* To the library a zero means "not set", which no one who types it means. */
FLAG_PARSER(flag_period)
{
    if (flag_duration(flag, text, field, err))
        return err->code;
    return *(uint64_t *)field ? 0 : fail(err, -EINVAL, "it must be at least 1ms");
}

FLAG_PARSER(flag_cpus)
{
    struct cpu_list *list = field;
    const char *rest = text;
    unsigned first, last;

    list->count = 0;
    while (take_number(&rest, &first)) {
        last = first;
        if (*rest == '-') {
            rest++;
            if (!take_number(&rest, &last) || last < first)
                break;
        }
        if (last - first >= COUNT(list->cpus) - list->count)
            return fail(err, -E2BIG, "a list may hold at most %zu CPUs", COUNT(list->cpus));
        for (unsigned cpu = first; cpu <= last; cpu++)
            list->cpus[list->count++] = cpu;
        if (!*rest)
            return 0;
        if (*rest++ != ',')
            break;
    }
    return fail(err, -EINVAL, "'%s' is not a list of CPUs such as 0,2-5", text);
}
