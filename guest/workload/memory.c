/*
 * CPU 0 works like the others and also runs the console. To carry out a command it stops all the
 * CPUs between two touches, and afterwards they go on from there.
 */
#include "guest/workload/memory.h"

#include "guest/workload/runtime.h"
#include "guest/workload/slice.h"
#include "guest/workload/stalls.h"

#define POLL_INTERVAL_NS (10 * NS_PER_MS)
#define MAX_PAGES        (1ULL << 32)

struct worker {
    struct slice slice;
    uint64_t touch_limit;
    uint64_t pass_start;
    uint64_t pass_cycles;
    struct stalls stalls;
};

struct totals {
    uint64_t touches;
    uint64_t bad_pages;
    uint64_t passes; /* that every CPU has finished */
};

static const struct spec *spec;
static struct worker *workers[SPEC_MAX_CPUS];
static uint64_t total_pages;
static bool stopping;
static bool free_running; /* as opposed to a single pass on command, which nothing interrupts */

/* CPU 0's own state. Times are in cycles. */
static struct {
    _Alignas(128) int command;
    uint64_t next_poll;
    uint64_t next_progress;
    uint64_t run_cycles;
    uint64_t touches_at_reset;
    struct stalls stalls;
} control;

static uint64_t cycles_to_us(uint64_t cycles)
{
    return cycles_to_ns(cycles) / NS_PER_US;
}

/* A monitor may set the counter back a little when it restores the guest. */
static uint64_t elapsed(uint64_t from, uint64_t to)
{
    return to > from ? to - from : 0;
}

static bool is_stopping(void)
{
    return __atomic_load_n(&stopping, __ATOMIC_ACQUIRE);
}

static struct totals add_up(void)
{
    struct totals totals = {.passes = UINT64_MAX};

    for (unsigned cpu = 0; cpu < spec->cpus; cpu++) {
        const struct slice *slice = &workers[cpu]->slice;
        uint64_t touches = __atomic_load_n(&slice->touches, __ATOMIC_RELAXED);

        totals.touches += touches;
        totals.bad_pages += __atomic_load_n(&slice->bad_pages, __ATOMIC_RELAXED);
        totals.passes = min_u64(totals.passes, touches / slice->walk.slots);
    }
    return totals;
}

static void print_count(const char *name)
{
    struct totals totals = add_up();

    print("%s pages=%lu bad=%lu passes=%lu pass_us=%lu\n", name, totals.touches, totals.bad_pages,
          totals.passes, cycles_to_us(workers[0]->pass_cycles));
}

static bool is_command(int key)
{
    return key == 'v' || key == 'p' || key == 's' || key == 'h' || key == 'q';
}

/* Looks after the console while the CPUs run. Returns whether it spent time printing. */
static bool serve_console(void)
{
    bool printed = false;

    while (!is_stopping()) {
        int key = console_poll();
        if (key == NO_KEY)
            break;
        if (key == 'c') {
            print_count("count");
            printed = true;
        } else if (is_command(key)) {
            control.command = key;
            __atomic_store_n(&stopping, true, __ATOMIC_SEQ_CST);
            if (spec->rest_ns)
                platform_wake_others();
        }
    }
    if (platform_cycles() >= control.next_progress) {
        print_count("progress");
        printed = true;
        control.next_progress = platform_cycles() + ns_to_cycles(spec->progress_ns);
    }
    control.next_poll =
        min_u64(platform_cycles() + ns_to_cycles(POLL_INTERVAL_NS), control.next_progress);
    return printed;
}

static void rest(unsigned cpu)
{
    uint64_t deadline = platform_cycles() + ns_to_cycles(spec->rest_ns);

    for (;;) {
        if (cpu == 0)
            serve_console();
        if (is_stopping() || platform_cycles() >= deadline)
            return;
        platform_sleep(cpu == 0 ? min_u64(deadline, control.next_progress) : deadline);
    }
}

/* A stall is the time from the end of one touch to the end of the next. */
static void touch_job(unsigned cpu)
{
    struct worker *worker = workers[cpu];
    struct slice *slice = &worker->slice;
    uint64_t floor = ns_to_cycles(spec->floor_ns);
    bool polls = cpu == 0 && free_running;
    uint64_t last = platform_cycles();

    while (slice->touches < worker->touch_limit && !is_stopping()) {
        if (slice->position == 0)
            worker->pass_start = last;
        slice_touch(slice);

        uint64_t now = platform_cycles();
        if (elapsed(last, now) >= floor)
            stalls_record(&worker->stalls, elapsed(last, now));
        last = now;
        if (slice->position == 0) {
            worker->pass_cycles = elapsed(worker->pass_start, now);
            if (spec->rest_ns && free_running && slice->touches < worker->touch_limit) {
                rest(cpu);
                last = platform_cycles();
            }
        }
        if (polls && now >= control.next_poll && serve_console())
            last = platform_cycles();
    }
}

static void fill_job(unsigned cpu)
{
    slice_fill(&workers[cpu]->slice);
}

static void verify_job(unsigned cpu)
{
    slice_verify(&workers[cpu]->slice);
}

/* Returns the command that interrupted the run, or NO_KEY when all the passes are done. */
static int run_freely(void)
{
    uint64_t start = platform_cycles();

    for (unsigned cpu = 0; cpu < spec->cpus; cpu++) {
        struct worker *worker = workers[cpu];
        if (!spec->passes ||
            __builtin_mul_overflow(spec->passes, worker->slice.walk.slots, &worker->touch_limit))
            worker->touch_limit = UINT64_MAX;
    }
    control.command = NO_KEY;
    control.next_poll = start;
    free_running = true;
    cpus_dispatch(touch_job);
    touch_job(0);
    while (cpus_busy()) {
        serve_console();
        platform_sleep(control.next_progress);
    }
    free_running = false;
    __atomic_store_n(&stopping, false, __ATOMIC_RELAXED);
    control.run_cycles += elapsed(start, platform_cycles());
    return control.command;
}

static void run_one_pass(void)
{
    uint64_t pages = 0;

    /* A CPU that was stopped in the middle of a pass only finishes that one. */
    for (unsigned cpu = 0; cpu < spec->cpus; cpu++) {
        struct worker *worker = workers[cpu];
        worker->touch_limit = worker->slice.touches + worker->slice.walk.slots;
        worker->touch_limit -= worker->slice.position;
        pages += worker->touch_limit - worker->slice.touches;
    }
    uint64_t start = platform_cycles();
    cpus_run(touch_job);
    uint64_t cycles = elapsed(start, platform_cycles());

    control.run_cycles += cycles;
    print("pass pages=%lu bad=%lu us=%lu\n", pages, add_up().bad_pages, cycles_to_us(cycles));
}

static void verify(void)
{
    uint64_t start = platform_cycles();

    cpus_run(verify_job);
    print("verify pages=%lu bad=%lu us=%lu\n", total_pages, add_up().bad_pages,
          cycles_to_us(elapsed(start, platform_cycles())));
}

static void print_stats(void)
{
    struct stalls *stalls = &control.stalls;
    struct totals totals = add_up();
    uint64_t pages = totals.touches - control.touches_at_reset;
    uint64_t us = cycles_to_us(control.run_cycles);

    memset(stalls, 0, sizeof(*stalls));
    for (unsigned cpu = 0; cpu < spec->cpus; cpu++)
        stalls_drain(stalls, &workers[cpu]->stalls);
    print("stats pages=%lu bad=%lu us=%lu per_sec=%lu stalls=%lu p50_ns=%lu p99_ns=%lu "
          "p999_ns=%lu max_ns=%lu\n",
          pages, totals.bad_pages, us, us ? pages * 1000000 / us : 0, stalls->count,
          cycles_to_ns(stalls_percentile(stalls, 500)),
          cycles_to_ns(stalls_percentile(stalls, 990)),
          cycles_to_ns(stalls_percentile(stalls, 999)), cycles_to_ns(stalls->max));
    control.touches_at_reset = totals.touches;
    control.run_cycles = 0;
}

static void set_up(void)
{
    for (unsigned cpu = 0; cpu < spec->cpus; cpu++)
        workers[cpu] = ram_alloc(sizeof(struct worker));

    uint64_t free_bytes = ram_claim(spec->base_gpa);
    uint64_t size_bytes = spec->size_bytes ? spec->size_bytes : free_bytes;
    if (size_bytes > free_bytes || spec->hot_bytes > size_bytes || !size_bytes) {
        print("error only %luM of RAM is free; lower size or hot, or add memory\n",
              free_bytes >> 20);
        platform_power_off();
    }
    total_pages = size_bytes / spec->page_bytes;
    if (total_pages >= MAX_PAGES)
        fail("too many pages; lower size or raise page");
    for (unsigned cpu = 0; cpu < spec->cpus; cpu++)
        slice_init(&workers[cpu]->slice, spec, total_pages, cpu);
    if (spec->fill)
        cpus_run(fill_job);
    print("ready cpus=%lu pages=%lu base=0x%lx\n", spec->cpus, total_pages, ram_arena_gpa(0));
    control.next_progress =
        spec->progress_ns ? platform_cycles() + ns_to_cycles(spec->progress_ns) : NO_DEADLINE;
}

void memory_workload(const struct spec *options)
{
    bool held = options->wait;

    spec = options;
    set_up();
    for (;;) {
        switch (held ? console_wait(NO_DEADLINE) : run_freely()) {
        case 'c':
            print_count("count");
            break;
        case 'g':
            held = false;
            break;
        case 'h':
            held = true;
            print_count("held");
            break;
        case 'p':
            run_one_pass();
            break;
        case 's':
            print_stats();
            break;
        case 'v':
            verify();
            break;
        case NO_KEY:
            print_stats();
            verify();
            __attribute__((fallthrough));
        case 'q':
            print_count("done");
            return;
        default:
            break;
        }
    }
}
