/* GET /stats again, in Prometheus's text format. */
#include "vmm/api/metrics.h"
#include "vmm/api/schema.h"
#include "vmm/api/support.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NS_PER_SECOND UINT64_C(1000000000)

/*
 * A name that ends in _total is a counter. Rows of one name are adjacent, and the first has
 * help.
 */
static const struct metric {
    const char *part; /* of the statistics: an object or a list of them; NULL for the top */
    const char *key, *name, *label, *help;
} metrics[] = {
    {NULL, "memory_bytes", "memory_bytes", NULL, "Guest memory"},
    {NULL, "resident_bytes", "resident_bytes", NULL, "Guest memory in host RAM"},
    {NULL, "huge_bytes", "huge_bytes", NULL, "Guest memory in huge pages"},
    {NULL, "working_set_bytes", "working_set_bytes", NULL, "Guest memory in recent use"},
    {NULL, "evicted_bytes", "evicted_bytes", NULL, "Guest memory that has been evicted"},
    {NULL, "absent_bytes", "absent_bytes", NULL, "Guest memory still with a source or a snapshot"},
    {NULL, "cold_store_bytes", "cold_store_bytes", NULL, "Size of the cold store"},
    {NULL, "faults", "faults_total", NULL, "Page faults that the pager served"},
    {NULL, "refaults", "refaults_total", NULL, "Faults on evicted pages"},
    {NULL, "aging_passes", "aging_passes_total", NULL, "Aging passes"},
    {"vcpus", "io_exits", "vcpu_exits_total", "reason=\"io\"", "Exits to the monitor"},
    {"vcpus", "mmio_exits", "vcpu_exits_total", "reason=\"mmio\"", NULL},
    {"vcpus", "memory_fault_exits", "vcpu_exits_total", "reason=\"memory_fault\"", NULL},
    {"vcpus", "signal_exits", "vcpu_exits_total", "reason=\"signal\"", NULL},
    {"vcpus", "other_exits", "vcpu_exits_total", "reason=\"other\"", NULL},
    {"vcpus", "run_ns", "vcpu_run_seconds_total", NULL, "Time on a host CPU"},
    {"vcpus", "steal_ns", "vcpu_steal_seconds_total", NULL, "Time waiting for a host CPU"},
    {"devices", "read_bytes", "device_read_bytes_total", NULL, "Bytes that the guest received"},
    {"devices", "written_bytes", "device_written_bytes_total", NULL, "Bytes that the guest sent"},
    {"devices", "operations", "device_operations_total", NULL, "Requests or packets"},
    {"devices", "errors", "device_errors_total", NULL, "Requests that failed"},
    {"migration", "done_bytes", "migration_done_bytes", NULL, "Memory that has been migrated"},
    {"migration", "bytes", "migration_link_bytes", NULL, "Bytes that the migration has moved"},
    {"migration", "reconnects", "migration_reconnects", NULL, "Times that its link was mended"},
};

/* Texts in a report are printable, so there is no newline to escape. */
static void print_label(FILE *out, const char *before, const char *name, const char *text)
{
    if (!text)
        return;
    fprintf(out, "%s%s=\"", before, name);
    for (; *text; text++)
        fprintf(out, *text == '"' || *text == '\\' ? "\\%c" : "%c", *text);
    fputc('"', out);
}

static void begin_sample(FILE *out, const char *name, const json_t *stats, const json_t *item)
{
    fprintf(out, "vmm_%s", name);
    print_label(out, "{", "vm", get_text(stats, "name"));
    print_label(out, ",", "kind", get_text(item, "kind"));
    print_label(out, ",", "id", get_text(item, "id"));
    if (json_object_get(item, "index"))
        fprintf(out, ",vcpu=\"%" PRIu64 "\"", get_number(item, "index"));
}

static void print_sample(FILE *out, const struct metric *metric, const json_t *stats,
                         const json_t *item)
{
    uint64_t value = get_number(item, metric->key);

    if (!json_is_integer(json_object_get(item, metric->key)))
        return;
    begin_sample(out, metric->name, stats, item);
    if (metric->label)
        fprintf(out, ",%s", metric->label);
    if (strstr(metric->name, "_seconds"))
        fprintf(out, "} %" PRIu64 ".%09" PRIu64 "\n", value / NS_PER_SECOND, value % NS_PER_SECOND);
    else
        fprintf(out, "} %" PRIu64 "\n", value);
}

static void print_heading(FILE *out, const char *name, const char *type, const char *help)
{
    fprintf(out, "# HELP vmm_%s %s.\n# TYPE vmm_%s %s\n", name, help, name, type);
}

static void print_kvm(FILE *out, const json_t *stats)
{
    const json_t *vcpus = json_object_get(stats, "vcpus");
    const char *name;
    json_t *value;

    print_heading(out, "vcpu_kvm", "untyped", "KVM's own statistics");
    for (size_t i = 0; i < json_array_size(vcpus); i++) {
        json_t *vcpu = json_array_get(vcpus, i), *kvm = json_object_get(vcpu, "kvm");

        json_object_foreach (kvm, name, value) {
            begin_sample(out, "vcpu_kvm", stats, vcpu);
            print_label(out, ",", "name", name);
            fprintf(out, "} %" JSON_INTEGER_FORMAT "\n", json_integer_value(value));
        }
    }
}

char *metrics_text(const json_t *stats)
{
    char *text = NULL;
    size_t length;
    FILE *out = open_memstream(&text, &length);

    if (!out)
        return NULL;
    print_heading(out, "state", "gauge", "1 for the state that the VM is in");
    for (enum vmm_state state = VMM_STATE_EMPTY; state <= VMM_STATE_EXITED; state++) {
        begin_sample(out, "state", stats, NULL);
        print_label(out, ",", "state", vmm_state_name(state));
        fprintf(out, "} %d\n", text_is(stats, "state", vmm_state_name(state)));
    }
    for (const struct metric *metric = metrics; metric < metrics + COUNT(metrics); metric++) {
        const json_t *part = metric->part ? json_object_get(stats, metric->part) : stats;

        if (metric->help)
            print_heading(out, metric->name, strstr(metric->name, "_total") ? "counter" : "gauge",
                          metric->help);
        print_sample(out, metric, stats, part);
        for (size_t i = 0; i < json_array_size(part); i++)
            print_sample(out, metric, stats, json_array_get(part, i));
    }
    print_kvm(out, stats);
    if (!fclose(out))
        return text;
    free(text);
    return NULL;
}
