#include "vmm/stress/guest.h"

#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "vmm/base/util.h"
#include "vmm/machine/guest.h"
#include "vmm/stress/stress.h"

/* Enough for the guest's own code, tables and stacks with any number of vCPUs. */
#define GUEST_OWN_BYTES (16 * MIB)

/* How long a guest that has ended gets for its last line to arrive. */
#define LAST_WORDS_MS 200

uint64_t stress_gpa_of(const struct memory_region *regions, uint64_t offset)
{
    while (offset - regions->offset >= regions->size_bytes)
        regions++;
    return regions->gpa + (offset - regions->offset);
}

int stress_guest_create(struct stress_guest *guest, const struct vmm_stress *options,
                        struct vmm_error *err)
{
    int ends[2];

    *guest = (struct stress_guest){.options = options, .console_fd = -1};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return error_errno(err, "cannot make the guest's console");
    guest->console_fd = ends[0];

    struct vmm_config config = {
        .size = sizeof(config),
        .console = &(struct vmm_console){ends[1], ends[1]},
        .backend = stress_backend(options),
        .faults = options->faults,
        .pin_cpus = options->pin_cpus,
        .pin_count = options->pin_count,
        .aging_period_ms = options->aging_period_ms,
        .kernel_aging = options->kernel_aging,
    };
    int result = machine_create(&config, &guest->machine, err);

    close_fd(&ends[1]);
    if (result)
        return result;
    struct pager_config *paging = machine_paging(guest->machine);
    if (options->backing == VMM_STRESS_ANON)
        paging->backing = PAGER_ANON;
    paging->queues = options->queues;
    paging->readers = options->readers;
    paging->no_prefetch = options->no_prefetch;
    return 0;
}

void stress_guest_destroy(struct stress_guest *guest)
{
    machine_destroy(guest->machine);
    close_fd(&guest->console_fd);
}

static int explain_exit(struct machine *machine, struct vmm_error *err)
{
    enum vmm_exit reason;
    int result = machine_wait(machine, DEADLINE_NEVER, &reason, err);

    return result ? result : error_set(err, EIO, "the guest ended before it had finished");
}

static int wait_for_output(struct stress_guest *guest, struct vmm_error *err)
{
    struct machine *machine = guest->machine;
    struct pollfd fds[] = {{guest->console_fd, POLLIN, 0}, {machine_event_fd(machine), POLLIN, 0}};

    for (;;) {
        /* The machine signals only when no event is pending, so take them before looking. */
        machine_take_events(machine);

        bool exited = machine_state(machine) == VMM_STATE_EXITED;
        int ready = poll(fds, ARRAY_SIZE(fds), exited ? LAST_WORDS_MS : -1);

        if (ready < 0 && errno != EINTR)
            return error_errno(err, "cannot wait for the guest");
        if (ready > 0 && fds[0].revents)
            return 0;
        if (ready == 0)
            return explain_exit(machine, err);
    }
}

static int read_line(struct stress_guest *guest, struct vmm_error *err)
{
    size_t length = 0;

    for (;;) {
        char byte;
        int result = wait_for_output(guest, err);

        if (result)
            return result;
        if (recv(guest->console_fd, &byte, 1, MSG_DONTWAIT) != 1)
            return error_errno(err, "cannot read the guest's console");
        if (byte == '\n')
            break;
        if (length + 1 < sizeof(guest->line))
            guest->line[length++] = byte;
    }
    guest->line[length] = '\0';
    return 0;
}

static bool begins_with(const char *line, const char *word)
{
    size_t length = strlen(word);

    return !strncmp(line, word, length) && line[length] == ' ';
}

static int expect(struct stress_guest *guest, const char *answer, struct vmm_error *err)
{
    do {
        int result = read_line(guest, err);

        if (result)
            return result;
        if (begins_with(guest->line, "error"))
            return error_set(err, EIO, "the guest reports an %s", guest->line);
    } while (!begins_with(guest->line, answer));
    return 0;
}

int stress_guest_tell(struct stress_guest *guest, char command, struct vmm_error *err)
{
    if (send(guest->console_fd, &command, 1, MSG_NOSIGNAL) != 1)
        return error_errno(err, "cannot write to the guest's console");
    return 0;
}

int stress_guest_ask(struct stress_guest *guest, char command, const char *answer,
                     struct vmm_error *err)
{
    int result = stress_guest_tell(guest, command, err);

    return result ? result : expect(guest, answer, err);
}

uint64_t stress_guest_value(const struct stress_guest *guest, const char *key)
{
    size_t length = strlen(key);

    for (const char *word = strchr(guest->line, ' '); word; word = strchr(word + 1, ' ')) {
        if (!strncmp(word + 1, key, length) && word[1 + length] == '=')
            return strtoull(word + 2 + length, NULL, 0);
    }
    return 0;
}

int stress_guest_wait(struct stress_guest *guest, uint64_t duration_ms, struct vmm_error *err)
{
    enum vmm_exit reason;

    machine_wait(guest->machine, deadline_after_ms((int64_t)duration_ms), &reason, NULL);
    return machine_state(guest->machine) == VMM_STATE_EXITED ? explain_exit(guest->machine, err)
                                                             : 0;
}

int stress_guest_boot(struct stress_guest *guest, bool fill, struct vmm_error *err)
{
    const struct vmm_stress *options = guest->options;
    uint64_t page_bytes = host_page_bytes();
    uint64_t huge_bytes = page_bytes * (page_bytes / sizeof(uint64_t));
    uint64_t span_bytes = stress_span_bytes(options);
    struct memory_region regions[MEMORY_MAX_REGIONS];
    char workload[256];

    /* Above 8 GiB, the guest's page tables may take another 4 KiB for each. */
    guest->start_offset = align_up(GUEST_OWN_BYTES + span_bytes / (8 * GIB) * 32 * KIB, huge_bytes);
    struct vmm_boot boot = {
        .size = sizeof(boot),
        .builtin = workload,
        .cpus = options->vcpus,
        .memory_bytes = guest->start_offset + align_up(span_bytes, huge_bytes),
    };
    /* A handler can share a vCPU's core only if its queue covers just that vCPU's range. */
    if (options->pin_count && !options->overlap && options->queues == options->vcpus &&
        options->vcpus > 1 && options->bytes_per_vcpu % huge_bytes == 0) {
        machine_paging(guest->machine)->stripe_bytes = options->bytes_per_vcpu;
        machine_paging(guest->machine)->stripe_origin_bytes = guest->start_offset;
    }
    guest_ops.memory_layout(boot.memory_bytes, regions);
    (void)snprintf(workload, sizeof(workload),
                   "memory,fill=%d,wait=1,touch=line,base=%" PRIu64 ",size=%" PRIu64
                   ",page=%" PRIu64 ",stride=%" PRIu64 ",overlap=%d,pattern=%s",
                   fill, stress_gpa_of(regions, guest->start_offset), span_bytes, page_bytes,
                   options->stride_bytes, options->overlap,
                   options->random ? "random" : "sequential");

    int result = machine_reserve(guest->machine, false, err);
    if (!result)
        result = machine_boot(guest->machine, &boot, err);
    if (!result)
        result = machine_start(guest->machine, false, err);
    return result ? result : expect(guest, "ready", err);
}

int stress_guest_finish(struct stress_guest *guest, struct vmm_stress_result *result,
                        struct vmm_error *err)
{
    int status = stress_guest_ask(guest, 'v', "verify", err);

    result->size = sizeof(*result);
    result->vcpus = guest->options->vcpus;
    result->queues = guest->options->queues;
    result->readers = guest->options->readers;
    result->page_bytes = host_page_bytes();
    result->bad_pages = stress_guest_value(guest, "bad");
    return status;
}
