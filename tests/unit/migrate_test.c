/* Migrations between VMs of one process, so that ThreadSanitizer sees both sides. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "tests/unit/guest.h"

#define BUSY "memory,size=6M,hot=1M,pattern=random,rest=1ms"

static char folder[] = "/tmp/vmm-migrate-XXXXXX", key_file[64];
static const struct vmm_config *target_config;

struct move {
    struct guest target;
    char address[128];
    struct vmm_job *sending, *receiving;
};

static void boot(struct guest *guest)
{
    struct vmm_error error;

    guest_need_kvm();
    if (pager_probe(-1, &(struct pager_features){0}, &error))
        skip();
    guest_boot(guest, BUSY, 2);
    guest_expect(guest, "ready");
}

static void verify(struct guest *guest)
{
    guest_send(guest, "v");
    assert_non_null(strstr(guest_expect(guest, "verify"), " bad=0 "));
}

static void begin(struct guest *source, struct move *move, struct vmm_migrate options)
{
    struct vmm_receive receive = {.size = sizeof(receive),
                                  .address = "tcp:127.0.0.1:0",
                                  .key_file = options.key_file,
                                  .insecure = !options.key_file};
    struct vmm_error error;

    guest_create(&move->target, target_config);
    assert_ok(vmm_receive(move->target.vm, &receive, &move->receiving, &error));
    assert_ok(vmm_job_get_address(move->receiving, move->address, sizeof(move->address), &error));
    options.size = sizeof(options);
    options.address = move->address;
    options.insecure = receive.insecure;
    assert_ok(vmm_migrate(source->vm, &options, &move->sending, &error));
}

static struct vmm_job_status status_of(struct vmm_job *job)
{
    struct vmm_job_status status = {.size = sizeof(status)};

    assert_int_equal(vmm_job_get_status(job, &status, NULL), 0);
    return status;
}

/* Asks for progress all the while, as a monitor's client would. */
static int await_end(struct move *move, struct vmm_error *error)
{
    uint64_t deadline_ns = deadline_after_ms(GUEST_TIMEOUT_MS);
    int ret;

    while ((ret = vmm_job_wait(move->sending, 1, error)) == -EINPROGRESS) {
        assert_true(monotonic_ns() < deadline_ns);
        assert_true(status_of(move->receiving).done_bytes <= 32 * MIB);
        assert_true(status_of(move->sending).done_bytes <= 32 * MIB);
    }
    return ret;
}

static void release(struct move *move)
{
    vmm_job_free(move->sending);
    vmm_job_free(move->receiving);
}

/* The target takes the source's place. */
static void finish(struct guest *source, struct move *move)
{
    struct vmm_error error;
    enum vmm_exit reason;

    assert_ok(await_end(move, &error));
    assert_ok(vmm_job_wait(move->receiving, 0, &error));
    assert_ok(vmm_wait(source->vm, 0, &reason, &error));
    assert_int_equal(reason, VMM_EXIT_MIGRATED);
    release(move);
    guest_destroy(source);
    *source = move->target;
}

static struct machine *_Atomic flushing;
static atomic_uint early_flushes, late_flushes;

/* The linker takes these two before the C library's. Every disk seems to be on a file server. */
int fstatfs(UNUSED int fd, struct statfs *status)
{
    *status = (struct statfs){0};
    return 0;
}

int fdatasync(int fd)
{
    if (flushing && !late_flushes)
        *(machine_is_running(flushing) ? &early_flushes : &late_flushes) += 1;
    return (int)syscall(SYS_fdatasync, fd);
}

static void a_shared_disk_is_flushed_before_the_guest_stops(UNUSED void **state)
{
    char path[96];
    struct vmm_disk disk = {.size = sizeof(disk), .path = path};
    struct vmm_config config = {.disks = &disk, .disk_count = 1};
    struct vmm_boot plan = {.size = sizeof(plan), .builtin = BUSY, .memory_bytes = 32 * MIB};
    struct vmm_error error;
    struct guest guest;
    struct move move;

    snprintf(path, sizeof(path), "%s/disk", folder);
    guest_need_kvm();
    assert_int_equal(mknod(path, S_IFREG | 0600, 0) || truncate(path, MIB), 0);
    guest_create(&guest, target_config = &config);
    assert_ok(vmm_boot(guest.vm, &plan, &error));
    for (int mode = 0; mode < 3; mode++) {
        early_flushes = late_flushes = 0;
        flushing = guest.vm->machine;
        begin(&guest, &move, (struct vmm_migrate){.mode = mode});
        finish(&guest, &move);
        flushing = NULL;
        assert_true(early_flushes && late_flushes);
    }
    target_config = NULL;
    guest_destroy(&guest);
    unlink(path);
}

static void every_mode_moves_the_guest_and_leaks_no_descriptor(UNUSED void **state)
{
    int descriptors = count_entries("/proc/self/fd");
    struct guest guest;
    struct move move;

    boot(&guest);
    for (int i = 0; i < 6; i++) {
        begin(&guest, &move,
              (struct vmm_migrate){.mode = i % 3,
                                   .key_file = i % 2 ? key_file : NULL,
                                   .bandwidth_bytes = i == 0 ? 16 * MIB : 0});
        finish(&guest, &move);
    }
    verify(&guest);
    guest_destroy(&guest);
    assert_int_equal(count_entries("/proc/self/fd"), descriptors);
}

static void recovering_again_and_again_loses_no_page(UNUSED void **state)
{
    struct guest guest;
    struct move move;

    boot(&guest);
    begin(&guest, &move,
          (struct vmm_migrate){.mode = VMM_MIGRATE_POSTCOPY, .bandwidth_bytes = 4 * MIB});
    /* A recovery cuts short the one under way, so on a slow host they must come further apart. */
    for (int gap_ms = 20; status_of(move.sending).reconnects < 8 &&
                          vmm_job_wait(move.sending, gap_ms, NULL) == -EINPROGRESS;
         gap_ms += gap_ms / 8 + 1)
        vmm_job_recover(move.sending, move.address, NULL);
    vmm_job_wait(move.sending, GUEST_TIMEOUT_MS, NULL);
    assert_true(status_of(move.sending).reconnects > 1);
    finish(&guest, &move);
    verify(&guest);
    guest_destroy(&guest);
}

/* Each side's cancel comes later after it has won and sooner after it has lost, until both have. */
static void a_cancel_on_either_side_races_the_commit_and_one_guest_runs(UNUSED void **state)
{
    struct vmm_error error;
    struct guest guest;
    struct move move;
    struct {
        useconds_t delay_us;
        bool won, lost;
    } sides[2] = {0};

    boot(&guest);
    for (int i = 0; i < 16 || !(sides[0].won && sides[0].lost && sides[1].won && sides[1].lost);
         i++) {
        __auto_type side = &sides[i % 2];

        assert_true(i < 200);
        begin(&guest, &move, (struct vmm_migrate){.mode = i % 3});
        usleep(side->delay_us);
        if (vmm_job_cancel(i % 2 ? move.sending : move.receiving, NULL)) {
            side->lost = true;
            side->delay_us /= 2;
            finish(&guest, &move);
            continue;
        }
        side->won = true;
        side->delay_us = side->lost ? side->delay_us * 3 / 2 + 100 : side->delay_us * 4 + 1000;
        assert_true(await_end(&move, &error) < 0);
        assert_int_equal(vmm_get_state(guest.vm), VMM_STATE_RUNNING);
        assert_int_not_equal(vmm_get_state(move.target.vm), VMM_STATE_RUNNING);
        release(&move);
        guest_destroy(&move.target);
    }
    verify(&guest);
    guest_destroy(&guest);
}

static void destroying_one_side_in_postcopy_ends_the_other_with_the_reason(UNUSED void **state)
{
    struct vmm_error error;
    struct guest source;
    struct move move;

    for (int i = 0; i < 2; i++) {
        struct guest *victim = i ? &source : &move.target, *survivor = i ? &move.target : &source;

        boot(&source);
        begin(&source, &move,
              (struct vmm_migrate){.mode = VMM_MIGRATE_POSTCOPY, .bandwidth_bytes = 64 * KIB});
        while (strcmp(status_of(move.receiving).phase, "postcopy") != 0)
            assert_int_equal(vmm_job_wait(move.sending, 1, NULL), -EINPROGRESS);
        guest_destroy(victim);
        assert_refused(vmm_wait(survivor->vm, GUEST_TIMEOUT_MS, NULL, &error), "VM was stopped");
        guest_destroy(survivor);
        release(&move);
    }
}

static void bad_options_are_refused_and_leave_the_vm_usable(UNUSED void **state)
{
    struct vmm_receive receive = {.size = sizeof(receive), .address = "tcp:127.0.0.1:0"};
    struct vmm_migrate send = {.size = sizeof(send), .address = "unix:none"};
    struct vmm_error error;
    struct guest guest;

    guest_need_kvm();
    guest_create(&guest, NULL);
    assert_refused(vmm_migrate(guest.vm, &send, NULL, &error), "not been started");
    assert_refused(vmm_receive(guest.vm, NULL, NULL, &error), "give an address");
    assert_refused(vmm_receive(guest.vm, &receive, NULL, &error), "TCP needs a key");
    receive.insecure = true;
    receive.link_timeout_ms = 1;
    assert_refused(vmm_receive(guest.vm, &receive, NULL, &error), "link timeout");
    receive.link_timeout_ms = 0;
    assert_ok(vmm_receive(guest.vm, &receive, NULL, &error));
    assert_refused(vmm_receive(guest.vm, &receive, NULL, &error), "started already");
    guest_destroy(&guest);
}

static int make_key(UNUSED void **state)
{
    if (!mkdtemp(folder))
        return -1;
    snprintf(key_file, sizeof(key_file), "%s/key", folder);
    return vmm_keygen(key_file, NULL);
}

static int remove_key(UNUSED void **state)
{
    return unlink(key_file) || rmdir(folder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_shared_disk_is_flushed_before_the_guest_stops),
        cmocka_unit_test(every_mode_moves_the_guest_and_leaks_no_descriptor),
        cmocka_unit_test(recovering_again_and_again_loses_no_page),
        cmocka_unit_test(a_cancel_on_either_side_races_the_commit_and_one_guest_runs),
        cmocka_unit_test(destroying_one_side_in_postcopy_ends_the_other_with_the_reason),
        cmocka_unit_test(bad_options_are_refused_and_leave_the_vm_usable),
    };

    return cmocka_run_group_tests(tests, make_key, remove_key);
}
