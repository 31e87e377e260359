#include "vmm/migrate/side.h"

#include <string.h>

#include "vmm/base/util.h"
#include "vmm/migrate/peer.h"

static int check_options(struct side *side, const struct side_options *options,
                         struct vmm_error *err)
{
    int ret = address_parse(options->address, &side->address, err);

    if (ret)
        return ret;
    if (options->key_file && options->insecure)
        return error_set(err, EINVAL, "give either a key or 'insecure', not both");
    if (side->address.tcp && !options->key_file && !options->insecure)
        return error_set(err, EINVAL,
                         "TCP needs a key from 'vmm keygen' (--key), or --insecure on both sides");
    if (options->link_timeout_ms && (options->link_timeout_ms < WIRE_MIN_TIMEOUT_MS ||
                                     options->link_timeout_ms > WIRE_MAX_TIMEOUT_MS))
        return error_set(err, EINVAL, "the link timeout must be from %d ms to 1 hour",
                         WIRE_MIN_TIMEOUT_MS);
    return 0;
}

int side_init(struct side *side, struct machine *machine, const struct side_options *options,
              struct vmm_error *err)
{
    int ret = session_init(&side->session, machine_spawner(machine), err);

    side->machine = machine;
    side->peer_fd = -1;
    side->process = peer_identify_self();
    side->wished_timeout_ms = (uint32_t)options->link_timeout_ms;
    if (!ret)
        ret = check_options(side, options, err);
    if (!ret && options->key_file)
        ret = tls_key_load(options->key_file, &side->key, err);
    return ret;
}

void side_destroy(struct side *side)
{
    session_destroy(&side->session);
    tls_key_free(side->key);
    close_fd(&side->peer_fd);
}

struct message side_greeting(const struct side *side, enum message_type type)
{
    struct message message = {
        .type = type,
        .greeting =
            {
                .version = WIRE_VERSION,
                .features = side->features,
                .page_bytes = (uint32_t)host_page_bytes(),
                .epoch = side->epoch,
                .timeout_ms = type == MESSAGE_HELLO ? side->wished_timeout_ms
                                                    : (uint32_t)side->session.timeout_ms,
                .process = side->process,
                .memory_limit_bytes = machine_config(side->machine)->memory_limit_bytes,
            },
    };

    memcpy(message.greeting.id, side->id, WIRE_ID_BYTES);
    return message;
}

int side_check_greeting(const struct greeting *greeting, bool from_source, struct vmm_error *err)
{
    const char *theirs = from_source ? "source" : "target";
    const char *ours = from_source ? "target" : "source";

    if (greeting->version != WIRE_VERSION)
        return error_set(err, EPROTONOSUPPORT,
                         "the %s speaks version %u of the protocol and the %s version %u; upgrade "
                         "the older one",
                         theirs, greeting->version, ours, WIRE_VERSION);
    if (greeting->page_bytes != host_page_bytes())
        return error_set(err, ENOTSUP, "the %s's page size is %u KiB and the %s's is %zu KiB",
                         theirs, greeting->page_bytes >> 10, ours, host_page_bytes() >> 10);
    return 0;
}

static enum decision decide(struct side *side, enum decision decision)
{
    enum decision before = DECISION_OPEN;

    return atomic_compare_exchange_strong(&side->decision, &before, decision) ? decision : before;
}

int side_bind(struct side *side, struct vmm_error *err)
{
    decide(side, DECISION_BOUND);
    return side_check(side, err);
}

int side_cancel(struct side *side, struct vmm_error *err)
{
    if (decide(side, DECISION_CANCELLED) == DECISION_BOUND)
        return error_set(err, EBUSY,
                         "the migration has reached its commit point, and can only go forward");
    session_interrupt(&side->session);
    return 0;
}

void side_stop(struct side *side)
{
    side->stopping = true;
    session_interrupt(&side->session);
}

int side_check(struct side *side, struct vmm_error *err)
{
    struct vmm_error cause;
    enum vmm_exit reason;

    if (side->decision == DECISION_CANCELLED)
        return error_set(err, ECANCELED, "the migration was cancelled");
    if (!side->stopping)
        return 0;
    if (machine_wait(side->machine, 0, &reason, &cause))
        return error_set(err, EIO, "%s", cause.message);
    return error_set(err, EINTR, "the %s during the migration",
                     reason == VMM_EXIT_STOPPED ? "VM was stopped" : "guest ended");
}

void side_status(struct side *side, const struct report *report, struct vmm_job_status *status)
{
    uint64_t start_ns = side->start_ns, end_ns = side->end_ns;

    status->total_us = start_ns ? ((end_ns ? end_ns : monotonic_ns()) - start_ns) / NS_PER_US : 0;
    status->bytes = side->session.bytes;
    status->disk_bytes = side->session.disk_bytes;
    status->reconnects = side->reconnects;
    status->downtime_us = report->downtime_ns / NS_PER_US;
    status->faults = report->faults;
    status->fault_p50_us = report->fault_p50_ns / NS_PER_US;
    status->fault_p99_us = report->fault_p99_ns / NS_PER_US;
}

uint64_t side_seed(const struct side *side)
{
    uint64_t seed;

    memcpy(&seed, side->id, sizeof(seed));
    return seed;
}

int side_code_name(struct side *side, struct state *shape, struct vmm_error *err)
{
    if (!(side->features & WIRE_FEATURE_NAME))
        return 0;
    codec_string(state_begin(shape, "NAME", 0, 1), side->name, sizeof(side->name));
    return state_end(shape, err);
}
