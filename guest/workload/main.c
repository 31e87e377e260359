#include "guest/workload/memory.h"
#include "guest/workload/runtime.h"
#include "guest/workload/spec.h"

#define END_OF_TRANSMISSION 0x04

static struct spec spec;

static void echo(void)
{
    for (uint64_t count = 0; !spec.echo_bytes || count < spec.echo_bytes; count++) {
        int key = console_wait(NO_DEADLINE);
        if (key == END_OF_TRANSMISSION && !spec.echo_bytes)
            return;
        console_put((uint8_t)key);
    }
}

static void sleep_job(unsigned cpu)
{
    uint64_t deadline = platform_cycles() + ns_to_cycles(spec.tick_ns);

    (void)cpu;
    while (platform_cycles() < deadline)
        platform_sleep(deadline);
}

/* A tick needs every CPU's own timer to fire, so a timer lost in a migration ends the ticks. */
static void idle(void)
{
    uint64_t start = platform_cycles();

    for (uint64_t ticks = 0;;) {
        uint64_t deadline = NO_DEADLINE;
        if (spec.tick_ns) {
            deadline = platform_cycles() + ns_to_cycles(spec.tick_ns);
            cpus_dispatch(sleep_job);
        }
        for (int key; (key = console_wait(deadline)) != NO_KEY;) {
            if (key == 'q')
                return;
            if (key == 'c')
                print("count ticks=%lu\n", ticks);
        }
        cpus_join();
        print("tick n=%lu ms=%lu\n", ++ticks, cycles_to_ns(platform_cycles() - start) / NS_PER_MS);
    }
}

static void start_machine(void)
{
    platform_init();
    console_enable_input();
    cpus_start((unsigned)spec.cpus);
}

void guest_main(uint64_t boot_info_gpa)
{
    struct spec_error error;

    if (!spec_parse(platform_discover(boot_info_gpa), &spec, &error))
        fail(error.text);
    /* With one CPU, hello needs no set-up at all, which makes it a measure of the monitor. */
    if (spec.workload != SPEC_HELLO || spec.cpus > 1)
        start_machine();

    switch (spec.workload) {
    case SPEC_HELLO:
        print("hello cpus=%lu\n", spec.cpus);
        break;
    case SPEC_IDLE:
        print("ready cpus=%lu\n", spec.cpus);
        idle();
        break;
    case SPEC_ECHO:
        print("ready cpus=%lu\n", spec.cpus);
        echo();
        break;
    case SPEC_MEMORY:
        memory_workload(&spec);
        break;
    }
    if (spec.reset)
        platform_reset();
    platform_power_off();
}
