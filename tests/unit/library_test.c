/* The public life-cycle calls, on real KVM with the built-in guest. */
#include <malloc.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/unit/guest.h"
#include "vmm/base/file.h"

#define BUSY "memory,size=4M,touch=line"

static uint64_t address_space_pages(void)
{
    char text[128];

    assert_int_equal(read_text_file("/proc/self/statm", text, sizeof(text)), 0);
    return strtoull(text, NULL, 10);
}

static void a_guest_prints_and_ends_and_events_say_so(UNUSED void **state)
{
    struct guest guest;
    struct vmm_error error;
    enum vmm_exit reason;
    struct pollfd events = {.events = POLLIN};

    guest_boot(&guest, "echo", 1);
    events.fd = vmm_event_fd(guest.vm);
    assert_int_equal(vmm_take_events(guest.vm), VMM_EVENT_STATE);
    assert_int_equal(poll(&events, 1, 0), 0);
    assert_int_equal(vmm_wait(guest.vm, 0, NULL, NULL), -ETIMEDOUT);
    assert_refused(vmm_boot(guest.vm, NULL, &error), "started already");

    guest_send(&guest, "ping\n\4");
    guest_expect(&guest, "ping");
    assert_int_equal(poll(&events, 1, GUEST_TIMEOUT_MS), 1);
    assert_ok(vmm_wait(guest.vm, 0, &reason, &error));
    assert_true(reason == VMM_EXIT_POWER_OFF || reason == VMM_EXIT_RESET);
    assert_refused(vmm_pause(guest.vm, &error), "has exited");
    guest_destroy(&guest);
}

static void *toggle(void *vm)
{
    int failures = 0;

    for (int i = 0; i < 100; i++)
        failures += vmm_pause(vm, NULL) || vmm_resume(vm, NULL);
    return failures ? vm : NULL;
}

static void racing_pauses_never_hang_or_harm_the_guest(UNUSED void **state)
{
    struct vmm_vcpu_stats before = {.size = sizeof(before)}, after = before;
    struct vmm_error error;
    struct guest guest;
    pthread_t other;
    void *failed;

    guest_boot(&guest, BUSY, 3);
    guest_expect(&guest, "ready");
    pthread_create(&other, NULL, toggle, guest.vm);
    assert_null(toggle(guest.vm));
    pthread_join(other, &failed);
    assert_null(failed);

    assert_ok(vmm_pause(guest.vm, &error));
    assert_int_equal(vmm_get_state(guest.vm), VMM_STATE_PAUSED);
    assert_ok(vmm_get_vcpu_stats(guest.vm, 0, &before, &error));
    guest_send(&guest, "v");
    usleep(50000);
    assert_ok(vmm_get_vcpu_stats(guest.vm, 0, &after, &error));
    assert_int_equal(after.exits, before.exits);

    assert_ok(vmm_resume(guest.vm, &error));
    assert_non_null(strstr(guest_expect(&guest, "verify"), " bad=0 "));
    guest_destroy(&guest);
}

static void one_vm_failing_leaves_the_program_and_its_neighbour_alone(UNUSED void **state)
{
    struct guest victim, neighbour;
    struct guest_memory *memory;
    struct vmm_error error;
    enum vmm_exit reason;

    guest_boot(&victim, BUSY, 1);
    guest_boot(&neighbour, BUSY, 1);
    guest_expect(&victim, "ready");
    memory = machine_memory(victim.vm->machine);
    assert_int_equal(mprotect(memory->layout.base + 2 * MIB, memory->size_bytes - 2 * MIB, 0), 0);
    assert_refused(vmm_wait(victim.vm, GUEST_TIMEOUT_MS, &reason, &error),
                   "memory that the host could not supply");
    assert_int_equal(reason, VMM_EXIT_FAILED);
    guest_destroy(&victim);

    guest_expect(&neighbour, "ready");
    guest_send(&neighbour, "v");
    assert_non_null(strstr(guest_expect(&neighbour, "verify"), " bad=0 "));
    guest_destroy(&neighbour);
}

static int bus_pipe[2];

static void note_sigbus(UNUSED int signal)
{
    (void)!write(bus_pipe[1], "", 1);
}

static void a_foreign_sigbus_reaches_the_program(UNUSED void **state)
{
    struct sigaction action = {.sa_handler = note_sigbus}, previous;
    struct vmm_vcpu_stats vcpu = {.size = sizeof(vcpu)};
    struct vmm_error error;
    struct guest guest;

#ifdef __SANITIZE_THREAD__
    print_message("ThreadSanitizer holds signals back\n");
    skip();
#endif
    guest_boot(&guest, "idle", 1);
    assert_int_equal(pipe(bus_pipe), 0);
    sigaction(SIGBUS, &action, &previous);
    assert_ok(vmm_get_vcpu_stats(guest.vm, 0, &vcpu, &error));
    tgkill(getpid(), vcpu.thread_id, SIGBUS);
    assert_int_equal(poll(&(struct pollfd){bus_pipe[0], POLLIN, 0}, 1, GUEST_TIMEOUT_MS), 1);
    assert_int_equal(vmm_get_state(guest.vm), VMM_STATE_RUNNING);
    sigaction(SIGBUS, &previous, NULL);
    guest_destroy(&guest);
}

/* Ends the VM at a different stage each time: empty, failed, paused, running, or by itself. */
static void cycle(int round)
{
    struct vmm_config config = {.size = sizeof(config), .sandbox = SANDBOXED};
    struct vmm_boot boot = {.size = sizeof(boot), .builtin = "hello", .memory_bytes = 8 * MIB};
    struct vmm_error error;
    struct vmm *vm;

    boot.paused = round % 5 == 2;
    boot.rng = boot.vsock = round % 10 == 3;
    assert_ok(vmm_create(&config, &vm, &error));
    if (round % 5 == 1) {
        boot.builtin = NULL;
        boot.kernel = FIXTURES "/../../LICENSE";
        assert_refused(vmm_boot(vm, &boot, &error), "LICENSE");
    } else if (round % 5) {
        assert_ok(vmm_boot(vm, &boot, &error));
    }
    if (round % 5 == 4)
        assert_ok(vmm_wait(vm, GUEST_TIMEOUT_MS, NULL, &error));
    vmm_destroy(vm);
}

static void creating_and_destroying_leaks_nothing(UNUSED void **state)
{
    const char *wanted = getenv("VMM_TEST_CYCLES");
    long cycles = wanted ? strtol(wanted, NULL, 10) : 50;
    uint64_t heap_bytes, pages, deadline_ns;
    int fds, threads;

    guest_need_kvm();
    /* The C library keeps thread stacks and arenas for reuse. */
    for (int round = 0; round < 20; round++)
        cycle(round);
    fds = count_entries("/proc/self/fd");
    threads = count_entries("/proc/self/task");
    heap_bytes = mallinfo2().uordblks;
    pages = address_space_pages();

    for (int round = 0; round < cycles; round++)
        cycle(round);
    assert_int_equal(count_entries("/proc/self/fd"), fds);
    /* A joined thread stays listed for a moment. */
    deadline_ns = deadline_after_ms(GUEST_TIMEOUT_MS);
    while (count_entries("/proc/self/task") > threads)
        assert_true(monotonic_ns() < deadline_ns);
#ifndef __SANITIZE_THREAD__
    /* malloc's thread cache counts as used, unless it is turned off. */
    assert_in_range(mallinfo2().uordblks, 0,
                    heap_bytes + (getenv("GLIBC_TUNABLES") ? 2 : 64) * KIB);
    assert_in_range(address_space_pages(), 0, pages + 64);
#else
    (void)heap_bytes, (void)pages;
#endif
}

static void an_impossible_machine_is_refused_by_name(UNUSED void **state)
{
    static const struct {
        struct vmm_boot boot;
        const char *words;
    } cases[] = {
        {{.builtin = "hello", .cpus = 256}, "1 to 255 vCPUs"},
        {{.builtin = "hello", .cpus = 3, .smt = true}, "even number"},
        {{.builtin = "hello", .memory_bytes = 64 * MIB + 1}, "whole number of MiB"},
        {{.builtin = "hello", .kernel = "vmlinux"}, "takes no kernel"},
        {{.kernel = "/nonexistent"}, "No such file"},
        {{.kernel = "/dev/zero"}, "too large"},
        {{.kernel = "/"}, "directory"},
        {{0}, "give a kernel"},
    };
    struct vmm_error error;
    struct vmm *vm;

    guest_need_kvm();
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        struct vmm_boot boot = cases[i].boot;

        boot.size = sizeof(boot);
        assert_ok(vmm_create(NULL, &vm, &error));
        assert_refused(vmm_boot(vm, &boot, &error), cases[i].words);
        vmm_destroy(vm);
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_guest_prints_and_ends_and_events_say_so),
        cmocka_unit_test(racing_pauses_never_hang_or_harm_the_guest),
        cmocka_unit_test(one_vm_failing_leaves_the_program_and_its_neighbour_alone),
        cmocka_unit_test(a_foreign_sigbus_reaches_the_program),
        cmocka_unit_test(creating_and_destroying_leaks_nothing),
        cmocka_unit_test(an_impossible_machine_is_refused_by_name),
    };

    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
