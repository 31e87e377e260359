/* Copying memory while the guest runs, and deciding when to stop. */
#include <stdlib.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"
#include "vmm/migrate/outgoing.h"

/* The guest is stopped at once for a remainder that would take no longer than this. */
#define BRIEF_STOP_NS (2 * NS_PER_MS)
/* A pure precopy that gains no more ground settles for this, and in the end for anything. */
#define LONG_STOP_NS (300 * NS_PER_MS)
#define MAX_ROUNDS   30

/* An automatic migration looks this often at whether its first round is being undone. */
#define REVIEW_MS 250
/* It does not judge by less than this part of memory. */
#define REVIEW_PART 8

struct round {
    uint64_t elapsed_ns, sent_pages;
    bool cut_short;
};

static int review(struct outgoing *out, struct round *round, struct vmm_error *err)
{
    uint64_t position = push_position(out->push);
    int ret;

    if (position < out->memory->layout.pages / REVIEW_PART)
        return 0;
    ret = dirty_sync(&out->memory->dirty, err);
    round->cut_short = bitmap_count(out->pending, 0, position) > round->sent_pages / 2;
    if (round->cut_short)
        push_cut_short(out->push);
    return ret;
}

static int run_round(struct outgoing *out, enum push_order order, bool reviewed,
                     struct round *round, struct vmm_error *err)
{
    uint64_t start_ns = monotonic_ns(), start_bytes = out->side.session.bytes;
    uint64_t review_ns = reviewed ? deadline_after_ms(REVIEW_MS) : DEADLINE_NEVER;
    struct message message;
    int ret = 0;

    *round = (struct round){0};
    push_begin(out->push, order);
    do {
        ret = dial_receive(out, push_idle_fd(out->push), review_ns, &message, err);
        if (!ret && message.type != MESSAGE_NONE)
            ret = wire_unexpected(&message, err);
        round->sent_pages =
            (out->side.session.bytes - start_bytes) / out->memory->layout.page_bytes;
        if (!ret && monotonic_ns() >= review_ns) {
            ret = review(out, round, err);
            review_ns = round->cut_short ? DEADLINE_NEVER : deadline_after_ms(REVIEW_MS);
        }
    } while (!ret && !push_idle(out->push));
    round->elapsed_ns = monotonic_ns() - start_ns;
    return ret;
}

static double estimate_ns(const struct outgoing *out, const struct round *round, uint64_t pages)
{
    double page_ns = (double)round->elapsed_ns / (double)max_u64(round->sent_pages, 1);
    double paced_ns = out->bandwidth_bytes ? (double)out->memory->layout.page_bytes * NS_PER_SEC /
                                                 (double)out->bandwidth_bytes
                                           : 0;

    return (double)pages * (page_ns > paced_ns ? page_ns : paced_ns);
}

static int declare_stale(struct outgoing *out, const uint64_t *set, const uint64_t *known,
                         struct vmm_error *err)
{
    struct message message = {.type = MESSAGE_STALE};
    int ret = wire_pack_bitmap(set, known, out->side.disks.end, &message, err);

    if (!ret)
        ret = session_send(&out->side.session, &message, err);
    free((void *)message.blob);
    return ret;
}

/*
 * The target drops most of its stale pages now, so that this adds nothing to the downtime. It knows
 * of the first `implied`. The list is made from a copy, since disks add to `pending` at any time.
 */
static int prepare_postcopy(struct outgoing *out, uint64_t implied, struct vmm_error *err)
{
    uint64_t pages = out->side.disks.end, *stale = out->declared_stale = bitmap_new(pages);
    struct message message;
    int ret;

    if (!stale)
        return error_no_memory(err);
    out->postcopy = true;
    bitmap_or(stale, out->pending, pages);
    bitmap_clear(stale, 0, implied);
    ret = declare_stale(out, stale, NULL, err);
    bitmap_set(stale, 0, implied);
    return ret ? ret : dial_expect(out, MESSAGE_MARK, &message, err);
}

int precopy_skip(struct outgoing *out, struct vmm_error *err)
{
    int ret = machine_flush(out->side.machine, err);

    return ret || !out->side.disks.count ? ret
                                         : prepare_postcopy(out, out->memory->layout.pages, err);
}

/* An automatic one goes on only while each round halves the rest, which bounds their sum. */
int precopy_run(struct outgoing *out, struct vmm_error *err)
{
    bool automatic = out->mode == VMM_MIGRATE_AUTO;
    uint64_t pages = out->side.disks.end;

    job_set_phase(out->side.job, "precopy");
    for (uint64_t before = bitmap_count(out->pending, 0, pages);;) {
        bool cold = automatic && out->memory->heat.known;
        struct round round;
        int ret;

        out->rounds++;
        ret = run_round(out, cold ? PUSH_COLD : PUSH_ALL, automatic && !cold && out->rounds == 1,
                        &round, err);
        if (!ret)
            ret = machine_flush(out->side.machine, err);
        if (!ret)
            ret = dirty_sync(&out->memory->dirty, err);
        if (ret)
            return ret;

        uint64_t left = bitmap_count(out->pending, 0, pages);
        double stop_ns = estimate_ns(out, &round, left);
        bool gaining = left <= before / 2 && !round.cut_short;

        if (stop_ns <= BRIEF_STOP_NS || (!gaining && !automatic && stop_ns <= LONG_STOP_NS))
            return 0;
        if (!gaining && automatic)
            return prepare_postcopy(out, 0, err);
        if (out->rounds == MAX_ROUNDS) {
            log_warning(machine_log(out->side.machine),
                        "the guest writes faster than the link carries, so it is stopped for about "
                        "%.1f s; --mode auto would avoid that",
                        stop_ns / NS_PER_SEC);
            return 0;
        }
        before = left;
    }
}

int precopy_finish(struct outgoing *out, struct vmm_error *err)
{
    struct round round;
    int ret = dirty_sync(&out->memory->dirty, err);

    if (ret)
        return ret;
    return out->postcopy ? declare_stale(out, out->pending, out->declared_stale, err)
                         : run_round(out, PUSH_ALL, false, &round, err);
}
