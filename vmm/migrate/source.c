/*
 * The source's state machine. Until machine_hand_over() every failure gives the guest back; after
 * it there is no way back, and a broken link is dialled again until the target has every page.
 */
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"
#include "vmm/migrate/migrate.h"
#include "vmm/migrate/outgoing.h"
#include "vmm/migrate/peer.h"

#define DEFAULT_BULK_LINKS 4

/* What sending takes under a memory limit: threads, buffers and sockets. */
#define OWN_BYTES (4 * MIB)

/* Beyond the link timeout, for reaching a target that is in doubt. */
#define RECALL_GRACE_MS 2000

/* ---- Up to the commit point ---- */

static int send_state(struct outgoing *out, struct message *message, struct state *state,
                      struct vmm_error *err)
{
    int ret = state_encode(state, &message->blob, &message->blob_bytes, err);

    return ret ? ret : session_send(&out->side.session, message, err);
}

static uint64_t count_used_bytes(struct guest_memory *memory)
{
    const struct pager_layout *layout = &memory->layout;
    uint64_t used = 0;

    for (uint64_t page = 0, count; page < layout->pages; page += count) {
        enum page_kind kind;

        count = pager_classify(memory->pager, page, layout->pages - page, &kind);
        used += kind == PAGE_ZERO ? 0 : count;
    }
    return used * layout->page_bytes;
}

static bool shares_memory(const struct outgoing *out)
{
    return out->side.features & WIRE_FEATURE_SHARE;
}

static int make_offer(struct outgoing *out, struct vmm_error *err)
{
    /* It is then a precopy that has nothing to copy. */
    if (shares_memory(out)) {
        out->mode = VMM_MIGRATE_PRECOPY;
        out->postcopy = false;
    }
    /* Each connection for pages costs both sides a buffer. */
    if (shares_memory(out) || out->target_limit_bytes ||
        machine_config(out->side.machine)->memory_limit_bytes)
        out->bulk_links = 1;

    struct message message = {
        .type = MESSAGE_OFFER,
        .offer = {.mode = out->mode, .bulk_links = out->bulk_links, .fast = out->side.session.fast},
    };
    struct state *shape = state_new();
    int ret = shape ? machine_save_shape(out->side.machine, &out->side.disks, shape, err)
                    : error_no_memory(err);

    if (out->target_limit_bytes)
        message.offer.used_bytes = count_used_bytes(out->memory);
    if (!ret)
        ret = side_code_name(&out->side, shape, err);
    if (!ret)
        ret = send_state(out, &message, shape, err);
    state_free(shape);
    if (!ret)
        ret = dial_expect(out, MESSAGE_ACCEPT, &message, err);
    out->acceptance = message.acceptance;
    return ret;
}

/* The watches come first, so that no write falls between. */
static int find_pending_blocks(struct outgoing *out, struct vmm_error *err)
{
    struct side *side = &out->side;
    struct message sums;
    int ret = dial_expect(out, MESSAGE_SUMS, &sums, err);

    for (unsigned i = 0; i < side->disks.count; i++) {
        out->watches[i].changed = out->pending + side->disks.list[i].first / 64;
        disk_watch(side->disks.list[i].disk, &out->watches[i]);
    }
    return ret ? ret
               : disks_compare(&side->disks, &side->session, side_seed(side), &sums, out->pending,
                               err);
}

static int start_pending(struct outgoing *out, struct vmm_error *err)
{
    uint64_t pages = out->memory->layout.pages;
    bool rounds = !out->postcopy && !shares_memory(out);
    int ret = rounds
                  ? dirty_open_wide(&out->memory->dirty, &out->dirty, out->side.disks.end + 1, err)
                  : 0;

    if (ret)
        return ret;

    uint64_t *pending = rounds ? out->dirty.pages : bitmap_new(out->side.disks.end + 1);

    if (!pending)
        return error_no_memory(err);
    bitmap_set(pending, 0, shares_memory(out) ? 0 : pages);
    out->pending = pending;
    return out->side.disks.count ? find_pending_blocks(out, err) : 0;
}

static int stop_and_send(struct outgoing *out, struct state *state, struct vmm_error *err)
{
    struct machine *machine = out->side.machine;
    struct message message = {.type = MESSAGE_STATE};
    int ret;

    job_set_phase(out->side.job, "switchover");
    out->frozen_ns = monotonic_ns();
    ret = machine_freeze(machine, err);
    out->frozen = !ret;
    if (!ret)
        ret = machine_save(machine, state, err);
    if (!ret && (out->dirty.pages || out->side.disks.count))
        ret = precopy_finish(out, err);
    if (!ret)
        ret = machine_release(machine, err);
    if (ret)
        return ret;
    push_allow_demands(out->push);
    out->state_sent = true;
    ret = send_state(out, &message, state, err);
    return ret ? ret : dial_expect(out, MESSAGE_READY, &message, err);
}

static int reach_commit(struct outgoing *out, struct commit *commit, struct vmm_error *err)
{
    struct machine *machine = out->side.machine;
    struct state *state = state_new();
    int ret = state ? keeper_make_room(machine_keeper(machine), OWN_BYTES, true, err)
                    : error_no_memory(err);

    if (!ret)
        ret = dial_control(out, err);
    if (!ret && out->side.disks.count && !(out->side.features & WIRE_FEATURE_DISKS))
        ret = error_set(err, ENOTSUP, "the target's vmm is too old to take disks; upgrade it");
    if (!ret)
        ret = make_offer(out, err);
    if (!ret)
        ret = start_pending(out, err);
    if (!ret)
        ret = dial_workers(out, err);
    if (!ret)
        ret = out->dirty.pages || (!out->postcopy && out->side.disks.count)
                  ? precopy_run(out, err)
                  : precopy_skip(out, err);
    if (!ret)
        ret = stop_and_send(out, state, err);
    state_free(state);
    if (!ret)
        ret = side_bind(&out->side, err);
    if (ret)
        return ret;
    commit->downtime_ns = monotonic_ns() - out->frozen_ns;
    return machine_hand_over(machine, &commit->paused, err);
}

/* ---- Giving the guest back ---- */

/* It fails while the target still has the disks, and the guest then shows as paused. */
static int take_guest_back(struct outgoing *out, struct vmm_error *err)
{
    struct machine *machine = out->side.machine;

    if (!out->frozen)
        return out->was_running ? machine_resume(machine, err) : 0;
    out->frozen = false;

    bool running = machine_state(machine) == VMM_STATE_RUNNING;
    int ret = machine_thaw(machine, err);

    out->was_running = ret && running;
    return out->was_running ? ret : 0;
}

static bool target_may_be_in_doubt(const struct outgoing *out)
{
    return out->state_sent && !out->target_left && !peer_has_ended(out->side.peer_fd);
}

/* A target that has said READY waits to hear the decision, and may hold the disks until then. */
static int recall(struct outgoing *out, const struct message *farewell, int thawed,
                  struct vmm_error *err)
{
    struct side *side = &out->side;
    uint64_t deadline_ns = deadline_after_ms(side->session.timeout_ms + RECALL_GRACE_MS);
    struct vmm_error ignored;
    struct message reply;

    for (unsigned attempt = 0;
         (thawed || target_may_be_in_doubt(out)) && !side->stopping && monotonic_ns() < deadline_ns;
         attempt++) {
        dial_rest(out, attempt);
        if (target_may_be_in_doubt(out) && !dial_control(out, &ignored) &&
            session_part(&side->session, farewell))
            out->target_left = session_hear_abort(&side->session, &reply);
        dial_hang_up(out);
        if (thawed)
            thawed = take_guest_back(out, err);
    }
    if (target_may_be_in_doubt(out))
        log_warning(machine_log(side->machine),
                    "could not tell the target that the guest stays here; if it is still waiting, "
                    "stop it");
    return thawed;
}

static int give_up(struct outgoing *out, struct vmm_error *err)
{
    struct side *side = &out->side;
    struct session *session = &side->session;
    bool own_wish = side_check(side, err), refused = out->target_left;
    bool link_broke = !own_wish && !refused && session->broken;
    struct message farewell = wire_abort(err->message), reply;
    struct vmm_error cause = *err, stuck;
    int thawed = take_guest_back(out, &stuck);

    if (!refused) {
        session_part(session, &farewell);
        out->target_left = session_hear_abort(session, &reply);
        /* It may have closed the other connections before its reason got here. */
        refused = link_broke && out->target_left && reply.reason[0];
        if (refused)
            error_write(&cause, -EREMOTEIO, "%s", reply.reason);
    }
    dial_hang_up(out);
    thawed = recall(out, &farewell, thawed, &stuck);

    const char *context = refused ? "the target gave the migration up: " : "";

    if (link_broke && !refused)
        context = "the link broke before the commit point: ";
    if (thawed && !side->stopping)
        return error_set(err, cause.code, "%s%s; the guest is paused here until 'vmm resume' (%s)",
                         context, cause.message, stuck.message);
    return error_set(err, cause.code, "%s%s%s", context, cause.message,
                     *context ? "; the guest stays here" : "");
}

/* ---- After the commit point ---- */

static int take_want(struct outgoing *out, const struct message *want, struct vmm_error *err)
{
    uint64_t pages = out->side.disks.end;

    bitmap_clear(out->pending, 0, pages);
    return wire_unpack_bitmap(want, out->pending, pages, err);
}

/* Returns 0 once the target has everything. */
static int serve_target(struct outgoing *out, const struct commit *commit, struct vmm_error *err)
{
    struct message message = {.type = MESSAGE_COMMIT, .commit = *commit};
    int ret = session_send(&out->side.session, &message, err);
    enum message_type cue = out->side.epoch ? MESSAGE_WANT : MESSAGE_RUNNING;
    bool pushing = !out->postcopy;

    job_set_phase(out->side.job, out->postcopy ? "postcopy" : "switchover");
    while (!ret && message.type != MESSAGE_DONE) {
        ret = dial_receive(out, -1, DEADLINE_NEVER, &message, err);
        if (ret || message.type == MESSAGE_NONE)
            continue;
        if (message.type == MESSAGE_RUNNING || message.type == MESSAGE_PROGRESS ||
            message.type == MESSAGE_DONE) {
            pthread_mutex_lock(&out->lock);
            out->report = message.report;
            pthread_mutex_unlock(&out->lock);
        } else if (message.type == cue && !pushing) {
            ret = take_want(out, &message, err);
        } else {
            ret = wire_unexpected(&message, err);
        }
        /* Not sooner, or it would compete with starting the guest. */
        if (!ret && message.type == cue && !pushing) {
            push_begin(out->push, PUSH_HOT_FIRST);
            pushing = true;
        }
    }
    return ret;
}

static int reconnect(struct outgoing *out, struct vmm_error *err)
{
    struct side *side = &out->side;
    int told = 0;

    job_set_phase(side->job, "reconnecting");
    for (unsigned attempt = side->reconnects != 0;; attempt++) {
        dial_hang_up(out);
        dial_rest(out, attempt);
        if (side_check(side, err))
            return err->code;
        if (peer_has_ended(side->peer_fd))
            return error_set(err, EOWNERDEAD,
                             "the target's process ended after it had taken the guest over, so "
                             "the guest is lost");
        if (!dial_control(out, err) && !dial_workers(out, err))
            break;
        if (told != err->code && err->code != -EINTR)
            log_limited(machine_log(side->machine), &side->complaints, "still reconnecting: %s",
                        err->message);
        told = err->code;
    }
    side->reconnects++;
    log_info(machine_log(side->machine), "reconnected to %s", side->address.text);
    return 0;
}

static int see_through(struct outgoing *out, const struct commit *commit, struct vmm_error *err)
{
    struct side *side = &out->side;

    while (serve_target(out, commit, err)) {
        if (out->target_left) {
            error_prefix(err, "the guest has ended on the target");
            return err->code;
        }
        if (side_check(side, err))
            return err->code;
        if (!peer_has_ended(side->peer_fd))
            log_limited(machine_log(side->machine), &side->complaints,
                        "the link to the target broke (%s); reconnecting. The guest will not run "
                        "here again, and is lost if either side ends now",
                        err->message);
        if (reconnect(out, err))
            return err->code;
    }
    return 0;
}

static int run_migration(struct vmm_job *job, void *context, struct vmm_error *err)
{
    struct outgoing *out = context;
    struct side *side = &out->side;
    struct message reply;
    struct commit commit;
    int ret;

    side->job = job;
    job_set_phase(job, "connecting");
    if (reach_commit(out, &commit, err))
        return give_up(out, err);
    ret = see_through(out, &commit, err);
    side->end_ns = monotonic_ns();

    struct message farewell =
        ret ? wire_abort(err->message) : (struct message){.type = MESSAGE_BYE};

    /* Waiting for the target to hang up means that its address is free when the job ends. */
    if (!out->target_left && session_part(&side->session, &farewell))
        session_hear_abort(&side->session, &reply);
    dial_hang_up(out);
    if (ret)
        return machine_fail(side->machine, err);
    bitmap_clear(out->pending, 0, side->disks.end);
    for (unsigned i = 0; i < side->disks.count; i++)
        disk_abandon(side->disks.list[i].disk);
    job_set_phase(job, "done");
    machine_exit(side->machine, VMM_EXIT_MIGRATED, NULL);
    return 0;
}

/* ---- The job ---- */

static int cancel_migration(void *context, struct vmm_error *err)
{
    return side_cancel(&((struct outgoing *)context)->side, err);
}

static void abort_migration(void *context)
{
    side_stop(&((struct outgoing *)context)->side);
}

static void describe_migration(void *context, struct vmm_job_status *status)
{
    struct outgoing *out = context;
    const struct disk_set *disks = &out->side.disks;
    const uint64_t *pending = out->pending;

    pthread_mutex_lock(&out->lock);
    side_status(&out->side, &out->report, status);
    pthread_mutex_unlock(&out->lock);
    status->total_bytes = disks->pages * host_page_bytes();
    status->done_bytes =
        pending ? status->total_bytes - bitmap_count(pending, 0, disks->end) * host_page_bytes()
                : 0;
    status->rounds = out->rounds;
}

static void destroy_migration(void *context)
{
    struct outgoing *out = context;

    for (unsigned i = 0; i < out->side.disks.count; i++)
        disk_unwatch(out->side.disks.list[i].disk, &out->watches[i], NULL);
    disk_set_release(&out->side.disks);
    if (out->dirty.pages)
        dirty_close(&out->memory->dirty, &out->dirty);
    else
        free(out->pending);
    free(out->declared_stale);
    side_destroy(&out->side);
    free(out);
}

static const struct job_ops outgoing_ops = {
    .name = "migration",
    .run = run_migration,
    .cancel = cancel_migration,
    .abort = abort_migration,
    .status = describe_migration,
    .destroy = destroy_migration,
};

static unsigned count_bulk_links(void)
{
    cpu_set_t cpus;

    return sched_getaffinity(0, sizeof(cpus), &cpus)
               ? DEFAULT_BULK_LINKS
               : (unsigned)min_u64((uint64_t)CPU_COUNT(&cpus), DEFAULT_BULK_LINKS);
}

static int prepare(struct outgoing *out, struct machine *machine, const struct vmm_migrate *options,
                   struct vmm_error *err)
{
    struct side *side = &out->side;
    struct side_options common = {options->address, options->key_file, options->insecure,
                                  options->link_timeout_ms};
    int ret = side_init(side, machine, &common, err);

    if (ret)
        return ret;
    if ((unsigned)options->mode > VMM_MIGRATE_PRECOPY)
        return error_set(err, EINVAL, "there is no such mode of migration");
    if (options->bandwidth_bytes && options->bandwidth_bytes < host_page_bytes())
        return error_set(err, EINVAL, "the bandwidth must be at least a page (%zu KiB) a second",
                         host_page_bytes() >> 10);
    if (options->name &&
        snprintf(side->name, sizeof(side->name), "%s", options->name) > VMM_MAX_NAME)
        return error_set(err, EINVAL, "a VM's name can have %d bytes at most", VMM_MAX_NAME);
    ret = random_bytes(side->id, sizeof(side->id));
    if (ret)
        return error_code(err, ret, "cannot make a migration id");
    if (side->wished_timeout_ms)
        side->session.timeout_ms = (int)side->wished_timeout_ms;
    if (options->flags & ~(uint64_t)VMM_WITH_DISKS)
        return error_set(err, EINVAL, "the migration has flags that this version does not know");
    ret =
        machine_list_disks(machine, options->flags ? DISKS_ALL : DISKS_PRIVATE, &side->disks, err);
    if (ret)
        return ret;
    out->memory = machine_memory(machine);
    side->features = (out->memory->heat.known ? WIRE_FEATURE_HEAT : 0) |
                     (*side->name ? WIRE_FEATURE_NAME : 0) |
                     (side->disks.count ? WIRE_FEATURE_DISKS : 0);
    if (machine_can_share(machine) && !pager_absent_pages(out->memory->pager))
        side->features |= WIRE_FEATURE_SHARE;
    out->mode = options->mode;
    out->insecure = options->insecure;
    out->postcopy = options->mode == VMM_MIGRATE_POSTCOPY;
    out->bandwidth_bytes = options->bandwidth_bytes;
    out->bulk_links = count_bulk_links();
    return 0;
}

int migrate_send(struct machine *machine, const struct vmm_migrate *options, struct vmm_job **job,
                 struct vmm_error *err)
{
    struct outgoing *out;
    int ret = machine_require_live(machine, err);

    if (ret)
        return ret;
    out = calloc(1, sizeof(*out));
    if (!out)
        return error_no_memory(err);
    pthread_mutex_init(&out->lock, NULL);
    out->side.start_ns = monotonic_ns();
    ret = prepare(out, machine, options, err);
    if (!ret)
        ret = job_start(machine, &outgoing_ops, out, job, err);
    if (ret)
        destroy_migration(out);
    return ret;
}

static int redirect(void *context, void *argument, struct vmm_error *err)
{
    struct outgoing *out = context;
    const struct address *address = argument;

    if (out->side.decision != DECISION_BOUND)
        return error_set(err, EINVAL,
                         "the migration has not reached its commit point; cancel it and start "
                         "another");
    if (address->tcp && !out->side.key && !out->insecure)
        return error_set(err, EINVAL,
                         "this migration has neither a key nor --insecure, so it cannot go on over "
                         "TCP; give a Unix socket");
    pthread_mutex_lock(&out->lock);
    out->new_address = *address;
    out->has_new_address = true;
    pthread_mutex_unlock(&out->lock);
    session_interrupt(&out->side.session);
    return 0;
}

int migrate_recover(struct vmm_job *job, const char *text, struct vmm_error *err)
{
    struct address address;
    int ret = address_parse(text, &address, err);

    return ret ? ret : job_visit(job, &outgoing_ops, redirect, &address, err);
}
