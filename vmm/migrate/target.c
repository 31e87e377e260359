/* The target's state machine. It starts the guest on COMMIT and on nothing else. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"
#include "vmm/migrate/incoming.h"
#include "vmm/migrate/peer.h"

#define TICK_MS 100

/* What the monitor needs under a memory limit, besides the guest's pages. */
#define OWN_BYTES       (5 * MIB)
#define BULK_LINK_BYTES (3 * MIB)

static struct pager *pager_of(const struct incoming *in)
{
    return machine_memory(in->side.machine)->pager;
}

bool target_has_all(struct incoming *in)
{
    return in->stage >= ARRIVAL_READY && !intake_absent_pages(in->intake, NULL);
}

struct message target_report(struct incoming *in, enum message_type type)
{
    struct message message = {.type = type, .report.downtime_ns = in->downtime_ns};
    struct histogram latency_ns = {0};
    struct pager_stats stats;

    if (type == MESSAGE_RUNNING || !in->intake)
        return message;
    pager_get_stats(pager_of(in), &stats, &latency_ns);
    message.report.faults = stats.faults;
    message.report.fault_p50_ns = histogram_percentile(&latency_ns, 50);
    message.report.fault_p99_ns = histogram_percentile(&latency_ns, 99);
    return message;
}

void target_hang_up(struct incoming *in)
{
    session_close(&in->side.session);
    if (in->intake)
        intake_disconnect(in->intake);
    session_mend(&in->side.session);
    in->commit_heard = false;
}

static void set_phase(struct incoming *in, const char *phase)
{
    if (in->stage < ARRIVAL_COMPLETE)
        job_set_phase(in->side.job, phase);
}

static int reply(struct incoming *in, struct message message)
{
    struct vmm_error ignored; /* a failure breaks the session, which the next step deals with */

    session_send(&in->side.session, &message, &ignored);
    return 0;
}

/* ---- New connections ---- */

static int admit(struct incoming *in, const struct greeting *hello, struct vmm_error *err)
{
    struct side *side = &in->side;
    int ret = side_check_greeting(hello, true, err);

    if (ret)
        return ret;
    if (in->stage == ARRIVAL_LISTENING)
        return hello->role == LINK_CONTROL && !hello->epoch
                   ? 0
                   : error_set(err, ENOENT, "it knows nothing of this migration");
    if (memcmp(hello->id, side->id, WIRE_ID_BYTES) != 0)
        return error_set(err, EBUSY, "it is taken by another migration");
    if (hello->role == LINK_CONTROL
            ? hello->epoch > side->epoch && in->stage >= ARRIVAL_READY
            : hello->epoch == side->epoch && side->session.control && in->intake &&
                  intake_expects(in->intake, hello->role, hello->index))
        return 0;
    return error_set(err, ESTALE, "it does not expect this connection");
}

static void meet_source(struct incoming *in, struct link *link, const struct greeting *hello)
{
    struct side *side = &in->side;
    const struct keeper *keeper = machine_keeper(side->machine);
    uint32_t ours = side->wished_timeout_ms, theirs = hello->timeout_ms;
    uint64_t agreed = ours && theirs ? min_u64(ours, theirs) : max_u64(ours, theirs);

    side->session.timeout_ms = agreed ? (int)agreed : SESSION_DEFAULT_TIMEOUT_MS;
    memcpy(side->id, hello->id, WIRE_ID_BYTES);
    side->features =
        WIRE_FEATURE_NAME | WIRE_FEATURE_DISKS | (keeper && keeper->ages ? WIRE_FEATURE_HEAT : 0);
    if (in->take_memory && machine_can_share(side->machine) && link_is_to_own_user(link))
        side->features |= WIRE_FEATURE_SHARE;
    side->features &= hello->features;
    close_fd(&side->peer_fd);
    side->peer_fd = peer_watch(link, &hello->process);
    side->start_ns = monotonic_ns();
    in->stage = ARRIVAL_GREETED;
}

static void take_control(struct incoming *in, struct link *link, const struct greeting *hello)
{
    if (in->stage == ARRIVAL_LISTENING) {
        meet_source(in, link, hello);
        return;
    }
    /* The source has given the old connections up, whether or not we have noticed. */
    target_hang_up(in);
    in->side.epoch = hello->epoch;
    in->side.reconnects++;
}

static int open_control(struct incoming *in, struct link *link, struct vmm_error *err)
{
    struct side *side = &in->side;
    int fd = -1, ret = 0;

    if (in->stage == ARRIVAL_GREETED) {
        if (side->features & WIRE_FEATURE_SHARE)
            ret = link_receive_fd(link, &fd, err);
        machine_adopt_memory(side->machine, fd);
    }
    if (ret)
        session_break(&side->session, err);
    return session_open(&side->session, link, err);
}

static void take_link(struct incoming *in, struct link *link, const struct greeting *hello)
{
    struct side *side = &in->side;
    struct vmm_error error;
    struct message answer;
    int ret = admit(in, hello, &error);

    if (ret) {
        log_limited(machine_log(side->machine), &side->complaints,
                    "this target refused a source: %s", error.message);
        answer = wire_abort(error.message);
        wire_send(link, &answer, NULL);
        link_close(&link);
        return;
    }
    if (hello->role == LINK_CONTROL)
        take_control(in, link, hello);
    answer = side_greeting(side, MESSAGE_WELCOME);
    session_adopt(&side->session, link);
    /* If this fails, so does the link's next use. */
    wire_send(link, &answer, NULL);
    ret = hello->role == LINK_CONTROL
              ? open_control(in, link, &error)
              : intake_add(in->intake, hello->role, hello->index, link, &error);
    if (ret)
        session_break(&side->session, &error);
}

/* ---- Messages ---- */

static int check_offer(struct incoming *in, const struct offer *offer, struct vmm_error *err)
{
    struct keeper *keeper = machine_keeper(in->side.machine);
    uint64_t limit_bytes = keeper ? keeper->limit_bytes : 0;
    uint64_t own_bytes = OWN_BYTES + offer->bulk_links * BULK_LINK_BYTES;

    if (limit_bytes &&
        !range_within(keeper->can_shed(keeper) ? 0 : offer->used_bytes, own_bytes, limit_bytes))
        return error_set(err, ENOMEM,
                         "the guest uses %" PRIu64 " MiB and the monitor needs %" PRIu64
                         " more, but the target's memory limit is %" PRIu64
                         " MiB; raise --memory-limit, or add --reclaim-after",
                         div_round_up(offer->used_bytes, MIB), own_bytes / MIB, limit_bytes / MIB);
    if (offer->mode != VMM_MIGRATE_AUTO)
        return 0;

    /* Better now than after the precopy. */
    int ret = machine_check_paging(in->side.machine, err);

    if (ret)
        error_prefix(err, "only --mode precopy can work here");
    return ret;
}

static int send_sums(struct incoming *in, struct vmm_error *err)
{
    struct message sums;
    int ret = disks_sum(&in->side.disks, &in->side.session, side_seed(&in->side), &sums, err);

    if (!ret)
        reply(in, sums);
    free((void *)sums.blob);
    return ret;
}

static int on_offer(struct incoming *in, const struct message *message, struct vmm_error *err)
{
    const struct offer *offer = &message->offer;
    struct side *side = &in->side;
    struct keeper *keeper = machine_keeper(side->machine);
    struct intake *intake = NULL;
    struct state *shape = NULL;
    int ret = check_offer(in, offer, err);

    in->stage = ARRIVAL_PREPARING;
    side->session.fast = offer->fast;
    set_phase(in, offer->mode == VMM_MIGRATE_POSTCOPY ? "preparing" : "precopy");
    if (!ret)
        ret = state_parse(message->blob, message->blob_bytes, &shape, err);
    if (!ret)
        ret = machine_assemble(side->machine, shape, err);
    if (!ret)
        ret = side_code_name(side, shape, err);
    if (!ret)
        ret = state_check_all_read(shape, err);
    state_free(shape);
    if (!ret)
        ret = machine_list_disks(side->machine, DISKS_ARRIVING, &side->disks, err);
    if (!ret && !side->disks.count != !(side->features & WIRE_FEATURE_DISKS))
        ret = error_set(err, EPROTO, "the source's offer and greeting disagree about its disks");
    if (!ret && keeper && keeper->ages)
        ret = keeper->prepare(keeper, err);
    if (!ret)
        ret = intake_create(
            &(struct intake_config){&side->session, machine_memory(side->machine), keeper,
                                    offer->bulk_links, offer->mode != VMM_MIGRATE_PRECOPY,
                                    side->features & WIRE_FEATURE_HEAT,
                                    side->features & WIRE_FEATURE_SHARE, &side->disks},
            &intake, err);
    in->intake = intake;
    if (!ret && offer->mode == VMM_MIGRATE_POSTCOPY)
        ret = intake_mark_stale(intake, NULL, err);
    if (ret)
        return ret;
    reply(in, (struct message){.type = MESSAGE_ACCEPT, .acceptance = intake_acceptance(intake)});
    return side->disks.count ? send_sums(in, err) : 0;
}

static int on_stale(struct incoming *in, const struct message *message, struct vmm_error *err)
{
    int ret = intake_mark_stale(in->intake, message, err);

    /* The source waits for the first, with its guest still running. */
    return ret || in->stale_lists++ ? ret : reply(in, (struct message){.type = MESSAGE_MARK});
}

static int on_state(struct incoming *in, const struct message *message, struct vmm_error *err)
{
    struct state *state = NULL;
    int ret = intake_seal(in->intake, err);

    if (!ret)
        ret = state_parse(message->blob, message->blob_bytes, &state, err);
    if (!ret)
        ret = machine_load(in->side.machine, state, WAKE_MIGRATED, err);
    state_free(state);
    if (!ret)
        ret = side_bind(&in->side, err);
    if (ret)
        return ret;
    /* What the guest writes here would be lost with a disk that never became whole. */
    machine_linger(in->side.machine, in->side.disks.count);
    in->stage = ARRIVAL_READY;
    in->ready_ns = monotonic_ns();
    return reply(in, (struct message){.type = MESSAGE_READY});
}

static void start_guest(struct incoming *in, const struct commit *commit)
{
    struct machine *machine = in->side.machine;
    struct vmm_error error;

    in->stage = ARRIVAL_RUNNING;
    intake_commit(in->intake);
    /* Each side has timed its own part. Both count READY's journey, so this errs long. */
    in->downtime_ns = commit->downtime_ns + (monotonic_ns() - in->ready_ns);
    if (machine_start(machine, commit->paused, &error) && !in->side.stopping)
        log_error(machine_log(machine),
                  "the guest has arrived, but is paused until 'vmm resume': %s", error.message);
}

static int send_want(struct incoming *in, struct vmm_error *err)
{
    uint64_t pages = in->side.disks.end, *absent = bitmap_new(pages);
    struct message want = {.type = MESSAGE_WANT};
    int ret = absent ? 0 : error_no_memory(err);

    if (!ret) {
        intake_absent_pages(in->intake, absent);
        ret = wire_pack_bitmap(absent, NULL, pages, &want, err);
    }
    if (!ret)
        reply(in, want);
    free((void *)want.blob);
    free(absent);
    return ret;
}

static int on_commit(struct incoming *in, const struct message *message, struct vmm_error *err)
{
    in->commit_heard = true;
    if (in->stage == ARRIVAL_COMPLETE)
        return reply(in, target_report(in, MESSAGE_DONE));
    if (in->stage == ARRIVAL_READY)
        start_guest(in, &message->commit);
    reply(in, target_report(in, MESSAGE_RUNNING));
    set_phase(in, "postcopy");
    session_start_measuring(&in->side.session);
    return in->side.epoch && !target_has_all(in) ? send_want(in, err) : 0;
}

static int on_abort(struct incoming *in, const struct message *message, struct vmm_error *err)
{
    in->source_left = true;
    if (in->stage == ARRIVAL_RUNNING)
        return error_set(err, EOWNERDEAD,
                         "the guest is lost, as the source has ended with part of its memory: %s",
                         message->reason);
    return error_set(err, ECONNABORTED, "the source gave the migration up: %s", message->reason);
}

static int on_message(struct incoming *in, const struct message *message, struct vmm_error *err)
{
    enum message_type type = message->type;

    if (type == MESSAGE_NONE)
        return 0;
    if (type == MESSAGE_OFFER && in->stage == ARRIVAL_GREETED)
        return on_offer(in, message, err);
    if (type == MESSAGE_STALE && in->stage == ARRIVAL_PREPARING)
        return on_stale(in, message, err);
    if (type == MESSAGE_STATE && in->stage == ARRIVAL_PREPARING)
        return on_state(in, message, err);
    if (type == MESSAGE_COMMIT && in->stage >= ARRIVAL_READY && !in->commit_heard)
        return on_commit(in, message, err);
    if ((type == MESSAGE_BYE || type == MESSAGE_ABORT) && in->stage == ARRIVAL_COMPLETE) {
        if (in->resumed_in_doubt && type == MESSAGE_ABORT)
            log_error(machine_log(in->side.machine),
                      "the guest was resumed here, but the source has kept it; stop one of them");
        in->stage = ARRIVAL_OVER;
        return 0;
    }
    if (type == MESSAGE_ABORT && in->stage != ARRIVAL_GREETED)
        return on_abort(in, message, err);
    if (type == MESSAGE_ABORT)
        error_write(err, -ECONNABORTED, "%s", message->reason);
    else
        wire_unexpected(message, err);
    session_break(&in->side.session, err);
    return 0;
}

/* ---- Without a link ---- */

static void enter_doubt(struct incoming *in, const char *cause)
{
    struct machine *machine = in->side.machine;
    bool whole = target_has_all(in);

    /* If the source has kept the guest, it needs the disks back. */
    machine_release(machine, NULL);
    if (whole)
        machine_await_resume(machine);
    set_phase(in, "in_doubt");
    log_limited(machine_log(machine), &in->side.complaints,
                "the link broke at the commit point (%s), and only the source knows whose the "
                "guest is. It stays paused here until the source reconnects%s",
                cause,
                whole
                    ? "; if the source is gone for good and has not run it since, use 'vmm resume'"
                    : "; without the source it is lost");
}

static int on_break(struct incoming *in, struct vmm_error *err)
{
    struct side *side = &in->side;
    struct vmm_error cause = *err;
    struct message last;

    /* The caller has a last word to say on the old connection. */
    if (side_check(side, err))
        return err->code;
    if (in->stage == ARRIVAL_PREPARING) {
        if (cause.code == -ECONNRESET && session_hear_abort(&side->session, &last))
            return on_abort(in, &last, err);
        return error_set(err, cause.code, "the link broke before the commit point: %s",
                         cause.message);
    }
    target_hang_up(in);
    if (in->stage == ARRIVAL_GREETED) {
        in->stage = ARRIVAL_LISTENING;
        side->start_ns = 0;
        log_limited(machine_log(side->machine), &side->complaints,
                    "lost a source before its offer: %s", cause.message);
    } else if (in->stage == ARRIVAL_READY) {
        enter_doubt(in, cause.message);
    } else if (in->stage == ARRIVAL_RUNNING) {
        set_phase(in, "reconnecting");
        if (!peer_has_ended(side->peer_fd))
            log_limited(machine_log(side->machine), &side->complaints,
                        "the link to the source broke (%s); waiting for it to reconnect. The guest "
                        "stalls on pages that it lacks, and is lost if the source has ended",
                        cause.message);
    }
    return 0;
}

static int check_without_link(struct incoming *in, struct vmm_error *err)
{
    struct side *side = &in->side;

    if (in->stage == ARRIVAL_READY && machine_state(side->machine) == VMM_STATE_RUNNING) {
        in->stage = ARRIVAL_RUNNING;
        in->resumed_in_doubt = true;
        return 0;
    }
    if (in->stage < ARRIVAL_READY || !peer_has_ended(side->peer_fd))
        return 0;
    close_fd(&side->peer_fd);
    if (in->stage == ARRIVAL_COMPLETE)
        in->stage = ARRIVAL_OVER;
    if (target_has_all(in))
        return 0;
    return error_set(err, EOWNERDEAD,
                     "the guest is lost: the source's process ended before it had sent %" PRIu64
                     " KiB of memory%s",
                     intake_absent_pages(in->intake, NULL) * host_page_bytes() / KIB,
                     side->disks.count ? " and disk" : "");
}

/* ---- One step ---- */

static void report_progress(struct incoming *in)
{
    if (in->stage != ARRIVAL_RUNNING || !in->commit_heard || monotonic_ns() < in->next_report_ns)
        return;
    if (in->next_report_ns)
        reply(in, target_report(in, MESSAGE_PROGRESS));
    in->next_report_ns = deadline_after_ms(TICK_MS);
}

/* A fault that brings the last page tells nobody, so the end is looked for often. */
static uint64_t next_look_ns(struct incoming *in)
{
    bool ending = in->stage == ARRIVAL_RUNNING && intake_pushed(in->intake);

    return deadline_after_ms(ending ? 1 : TICK_MS);
}

int target_step(struct incoming *in, uint64_t deadline_ns, struct vmm_error *err)
{
    struct session *session = &in->side.session;
    struct pollfd fds[1 + LISTENER_MAX_FDS + 2];
    size_t count = 1 + listener_watch(in->listener, fds + 1);
    struct message message;
    struct link *link;
    int ret = 0;

    fds[0] = (struct pollfd){.fd = in->intake ? intake_event_fd(in->intake) : -1, .events = POLLIN};
    deadline_ns = min_u64(deadline_ns, next_look_ns(in));
    if (!session->control) {
        fds[count] = (struct pollfd){.fd = session->wake_fd, .events = POLLIN};
        poll(fds, count + 1, deadline_poll_ms(deadline_ns));
        ret = check_without_link(in, err);
    } else if (session_receive(session, fds, count, deadline_ns, &message, err)) {
        ret = on_break(in, err);
    } else {
        ret = on_message(in, &message, err);
    }
    if (fds[0].revents)
        event_drain(fds[0].fd);
    while (!ret && (link = listener_take(in->listener, fds + 1, &message)))
        take_link(in, link, &message.greeting);
    if (!ret)
        report_progress(in);
    return ret;
}
