/*
 * vmm top. It draws over its own last table and sets no terminal mode, so it has none to
 * restore.
 */
#include "vmm/cli/client.h"
#include "vmm/cli/output.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#define DEFAULT_INTERVAL_MS 1000
#define FIRST_INTERVAL_MS   250
#define ROW                 "%-*s %-11s %8s %8s %8s %8s %8s %8s %5s %6s"

struct top_options {
    uint64_t interval_ms;
    unsigned count;
    bool json;
};

struct sample {
    json_t *vms;
    uint64_t time_ms;
};

/* Of one VM, or of all that have names if that is NULL. */
static int take_sample(const char *vm, struct sample *sample, struct vmm_error *err)
{
    json_t *stats;

    if (!vm)
        sample->vms = client_list(err);
    else if (!client_call(vm, "GET", "/stats", NULL, &stats, err))
        sample->vms = json_pack("[o*]", stats);
    else
        sample->vms = NULL;
    sample->time_ms = now_ms();
    return sample->vms ? 0 : err->code;
}

static uint64_t vcpu_sum(const json_t *vm, const char *key)
{
    const json_t *vcpus = json_object_get(vm, "vcpus");
    uint64_t sum = 0;

    for (size_t i = 0; i < json_array_size(vcpus); i++)
        sum += get_number(json_array_get(vcpus, i), key);
    return sum;
}

/* A VM that was not there before, or was another process, has no rates yet. */
static json_t *make_row(const json_t *vm, const json_t *before, double seconds)
{
    static const char *const copied[] = {"name",         "state",          "pid",
                                         "memory_bytes", "resident_bytes", "working_set_bytes",
                                         "evicted_bytes"};
    static const struct {
        const char *name, *key;
        uint64_t (*count)(const json_t *vm, const char *key);
        double scale;
    } rates[] = {
        {"faults_per_sec", "faults", get_number, 1},
        {"exits_per_sec", "exits", vcpu_sum, 1},
        {"cpu_percent", "run_ns", vcpu_sum, 1e-7},
        {"steal_percent", "steal_ns", vcpu_sum, 1e-7},
    };
    bool known = get_number(vm, "pid") && get_number(vm, "pid") == get_number(before, "pid");
    json_t *row = json_object();

    for (size_t i = 0; i < COUNT(copied); i++) {
        json_t *value = json_object_get(vm, copied[i]);

        put_json(row, copied[i], value ? json_incref(value) : json_null());
    }
    for (size_t i = 0; i < COUNT(rates); i++) {
        uint64_t now = rates[i].count(vm, rates[i].key),
                 then = rates[i].count(before, rates[i].key);
        double rate = now > then ? (double)(now - then) * rates[i].scale / seconds : 0;

        put_json(row, rates[i].name, known ? json_real(rate) : json_null());
    }
    return row;
}

static json_t *make_rows(const struct sample *now, const struct sample *before)
{
    double seconds = (double)(now->time_ms - before->time_ms) / 1000;
    json_t *rows = json_array();

    for (size_t i = 0; i < json_array_size(now->vms); i++) {
        const json_t *vm = json_array_get(now->vms, i);

        json_array_append_new(
            rows, make_row(vm, find_entry(before->vms, "name", get_text(vm, "name")), seconds));
    }
    return rows;
}

static struct size_text rate_in(const json_t *row, const char *key)
{
    const json_t *value = json_object_get(row, key);
    struct size_text text = {"-"};

    if (json_is_real(value))
        snprintf(text.text, sizeof(text.text), "%.0f", json_real_value(value));
    return text;
}

/* On a screen, a line that wrapped or a table that scrolled could not be drawn over. */
static void print_table(const json_t *rows, bool screen)
{
    size_t count = json_array_size(rows), shown = count;
    int width = name_width(rows);
    struct winsize window = {0};
    char line[256];

    if (screen)
        ioctl(STDOUT_FILENO, TIOCGWINSZ, &window);
    if (window.ws_row > 3 && count + 2 > window.ws_row)
        shown = window.ws_row - 3U;

    int room = window.ws_col ? window.ws_col : (int)sizeof(line);

    snprintf(line, sizeof(line), ROW, width, "NAME", "STATE", "MEMORY", "RESIDENT", "WORKING",
             "EVICTED", "FAULTS/s", "EXITS/s", "CPU%", "STEAL%");
    printf("%s%.*s\n", screen ? "\033[H\033[J" : "", room, line);
    for (size_t i = 0; i < shown; i++) {
        const json_t *row = json_array_get(rows, i);

        snprintf(line, sizeof(line), ROW, width, text_in(row, "name"), text_in(row, "state"),
                 size_in(row, "memory_bytes").text, size_in(row, "resident_bytes").text,
                 size_in(row, "working_set_bytes").text, size_in(row, "evicted_bytes").text,
                 rate_in(row, "faults_per_sec").text, rate_in(row, "exits_per_sec").text,
                 rate_in(row, "cpu_percent").text, rate_in(row, "steal_percent").text);
        printf("%.*s\n", room, line);
    }
    if (shown < count)
        printf("and %zu more\n", count - shown);
}

static void sleep_ms(uint64_t ms)
{
    struct timespec rest = {.tv_sec = (time_t)(ms / 1000), .tv_nsec = (long)(ms % 1000) * 1000000};

    while (nanosleep(&rest, &rest) && errno == EINTR)
        continue;
}

#define OPTION(member) offsetof(struct top_options, member)

static const struct flag top_flags[] = {
    {"interval", "DURATION", flag_period, OPTION(interval_ms), "between tables (default 1s)", 0},
    {"count", "N", flag_count, OPTION(count), "stop after this many tables", 0},
    {"json", NULL, flag_set, OPTION(json), "print each table as a JSON object", 0},
    {0},
};

static int top(int argc, char **argv)
{
    struct top_options options = {.interval_ms = DEFAULT_INTERVAL_MS};
    struct sample before, now;
    struct vmm_error err;

    const char *vm = parse_arguments(&top_command, argc, argv, &options).operands[0];
    bool screen = is_screen() && !options.json && options.count != 1;
    unsigned count = options.count || screen ? options.count : 1;
    int result = take_sample(vm, &before, &err);

    for (unsigned i = 0; !result && (!count || i < count) && !fflush(stdout); i++) {
        sleep_ms(screen && !i ? FIRST_INTERVAL_MS : options.interval_ms);
        result = take_sample(vm, &now, &err);
        if (result)
            break;

        json_t *table = json_pack("{so}", "vms", make_rows(&now, &before));

        if (options.json)
            print_json(table);
        else
            print_table(json_object_get(table, "vms"), screen);
        json_decref(table);
        json_decref(before.vms);
        before = now;
    }
    json_decref(before.vms);
    return result ? report_error(&err) : EXIT_SUCCESS;
}

const struct command top_command = {
    .name = "top",
    .usage = "[VM] [OPTIONS]",
    .summary = "Watch the memory and CPU use of your VMs",
    .details = "On a terminal it runs until Ctrl-C; elsewhere, and with --json, it prints once.",
    .flags = top_flags,
    .max_operands = 1,
    .run = top,
};
