/*
 * One guest runs over the same resident memory twice, so that the two rates differ only by the
 * aging passes. The guest times each half. KVM's lock is traced afterwards, since that has a cost.
 */
#include "vmm/stress/stress.h"

#include "vmm/base/util.h"
#include "vmm/stress/guest.h"
#include "vmm/stress/locks.h"

#define POLL_MS 20

/* How long a pass may take before the ager counts as broken. */
#define PASS_TIMEOUT_MS         60000
#define PASS_TIMEOUT_MS_PER_GIB 10000

static int wait_for_pass(struct stress_guest *guest, const struct stress_ager *ager,
                         uint64_t number, struct aging_passes *passes, struct vmm_error *err)
{
    const struct vmm_stress *options = guest->options;
    uint64_t timeout_ms = options->aging_period_ms + PASS_TIMEOUT_MS +
                          stress_span_bytes(options) / GIB * PASS_TIMEOUT_MS_PER_GIB;
    uint64_t deadline_ns = deadline_after_ms((int64_t)timeout_ms);
    int result = 0;

    while (!result && (*passes = ager->passes(ager->ager)).count < number) {
        if (monotonic_ns() >= deadline_ns)
            return error_set(err, ETIMEDOUT, "no aging pass finished in %u s; see vmm doctor",
                             (unsigned)(timeout_ms / 1000));
        result = stress_guest_wait(guest, POLL_MS, err);
    }
    return result;
}

/* Resets the guest's statistics, and lets it run for the duration. */
static int run_half(struct stress_guest *guest, struct vmm_error *err)
{
    int result = stress_guest_ask(guest, 's', "stats", err);

    if (!result)
        result = stress_guest_tell(guest, 'g', err);
    return result ? result : stress_guest_wait(guest, guest->options->duration_ms, err);
}

static int hold_and_ask_stats(struct stress_guest *guest, struct vmm_error *err)
{
    int result = stress_guest_ask(guest, 'h', "held", err);

    return result ? result : stress_guest_ask(guest, 's', "stats", err);
}

static int measure_alone(struct stress_guest *guest, struct vmm_stress_result *out,
                         struct vmm_error *err)
{
    int result = stress_guest_ask(guest, 'p', "pass", err);

    if (!result)
        result = run_half(guest, err);
    if (!result)
        result = hold_and_ask_stats(guest, err);
    out->baseline_pages_per_sec = stress_guest_value(guest, "per_sec");
    return result;
}

static int measure_aged(struct stress_guest *guest, const struct stress_ager *ager,
                        struct vmm_stress_result *out, struct vmm_error *err)
{
    struct aging_passes before = {0};
    struct aging_passes after = {0};

    /* The first pass also sets things up, so it is left out. */
    ager->hold(ager->ager, false);
    int result = stress_guest_tell(guest, 'g', err);
    if (!result)
        result = wait_for_pass(guest, ager, 1, &before, err);
    if (!result)
        result = run_half(guest, err);
    if (!result)
        result = wait_for_pass(guest, ager, before.count + 1, &after, err);
    if (!result)
        result = hold_and_ask_stats(guest, err);
    ager->hold(ager->ager, true);
    if (result)
        return result;

    out->pages = stress_guest_value(guest, "pages");
    out->elapsed_ns = stress_guest_value(guest, "us") * NS_PER_US;
    out->stall_p50_ns = stress_guest_value(guest, "p50_ns");
    out->stall_p99_ns = stress_guest_value(guest, "p99_ns");
    out->aging_passes = after.count - before.count;
    out->aging_pass_ns = (after.total_ns - before.total_ns) / max_u64(out->aging_passes, 1);
    return 0;
}

static int64_t scale(int64_t count, uint64_t times, uint64_t over)
{
    return count < 0 ? -1 : (int64_t)((double)count * (double)times / (double)over + 0.5);
}

static int measure_lock(struct stress_guest *guest, const struct stress_ager *ager,
                        struct vmm_stress_result *out, struct vmm_error *err)
{
    struct aging_passes before = ager->passes(ager->ager), after = before;
    struct lock_trace *trace = lock_trace_start(guest->machine, before.thread_id);
    uint64_t start_ns = monotonic_ns(), end_ns = start_ns + guest->options->duration_ms * NS_PER_MS;

    out->mmu_lock_takes = out->mmu_lock_waits = out->mmu_lock_wait_ns = -1;
    if (!trace)
        return 0;
    ager->hold(ager->ager, false);

    int result = stress_guest_tell(guest, 'g', err);

    while (!result && monotonic_ns() < end_ns) {
        result = stress_guest_wait(guest, POLL_MS, err);
        lock_trace_poll(trace);
    }
    if (!result)
        result = wait_for_pass(guest, ager, before.count + 1, &after, err);
    ager->hold(ager->ager, true);

    uint64_t elapsed_ns = monotonic_ns() - start_ns;
    struct lock_counts counts = lock_trace_end(trace);

    out->mmu_lock_takes = scale(counts.takes, 1, max_u64(after.count - before.count, 1));
    out->mmu_lock_waits = scale(counts.waits, NS_PER_SEC, elapsed_ns);
    out->mmu_lock_wait_ns = scale(counts.wait_ns, NS_PER_SEC, elapsed_ns);
    return result ? result : stress_guest_ask(guest, 'h', "held", err);
}

int stress_aging(struct stress_guest *guest, const struct stress_ager *ager,
                 struct vmm_stress_result *result, struct vmm_error *err)
{
    *result = (struct vmm_stress_result){0};
    ager->hold(ager->ager, true);

    int status = stress_guest_boot(guest, true, err);
    if (!status)
        status = measure_alone(guest, result, err);
    if (!status)
        status = measure_aged(guest, ager, result, err);
    if (!status)
        status = measure_lock(guest, ager, result, err);
    return status ? status : stress_guest_finish(guest, result, err);
}
