/* Snapshots through the public calls, with the threads of a save, a restore and a guest racing. */
#include <fcntl.h>
#include <ftw.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/unit/guest.h"
#include "vmm/base/file.h"

#define BUSY "memory,size=8M,pattern=random,touch=line,rest=1ms"

static char folder[] = "/tmp/vmm-snapshot-XXXXXX";

/* Stops a save at one of its writes, until it is opened or the VM exits. */
static struct {
    atomic_int writes_to_go;
    struct vmm *vm;
    sem_t reached, opened;
} gate;

/* Replaces the C library's. */
ssize_t pwrite(int fd, const void *buffer, size_t length, off_t offset)
{
    if (gate.writes_to_go > 0 && --gate.writes_to_go == 0) {
        struct timespec soon;

        sem_post(&gate.reached);
        do {
            uint64_t soon_ns = deadline_after_ms(1);

            soon = (struct timespec){(time_t)(soon_ns / NS_PER_SEC), (long)(soon_ns % NS_PER_SEC)};
        } while (sem_clockwait(&gate.opened, CLOCK_MONOTONIC, &soon) &&
                 vmm_get_state(gate.vm) != VMM_STATE_EXITED);
    }
    return syscall(SYS_pwrite64, fd, buffer, length, offset);
}

static void need_paging(void)
{
    if (pager_probe(-1, &(struct pager_features){0}, NULL)) {
        print_message("no access to userfaultfd\n");
        skip();
    }
}

static void boot(struct guest *guest)
{
    need_paging();
    guest_boot(guest, BUSY, 2);
    guest_expect(guest, "ready");
}

static struct vmm_job *start(struct guest *guest, struct vmm_snapshot options)
{
    struct vmm_error error;
    struct vmm_job *job;

    options.size = sizeof(options);
    assert_ok(vmm_snapshot(guest->vm, &options, &job, &error));
    return job;
}

/* Returns with the save at the gate, so after its instant and before its end. */
static struct vmm_job *start_until_write(struct guest *guest, struct vmm_snapshot options,
                                         int write)
{
    struct vmm_job *job;

    gate.vm = guest->vm;
    gate.writes_to_go = write;
    job = start(guest, options);
    while (sem_trywait(&gate.reached))
        assert_int_equal(vmm_job_wait(job, 1, NULL), -EINPROGRESS);
    return job;
}

/* Asks for the job's progress all the while. */
static int finish(struct vmm_job *job, struct vmm_error *error)
{
    struct vmm_job_status status = {.size = sizeof(status)};
    int ret;

    while ((ret = vmm_job_wait(job, 1, error)) == -EINPROGRESS) {
        assert_int_equal(vmm_job_get_status(job, &status, NULL), 0);
        assert_true(status.done_bytes <= status.total_bytes);
    }
    vmm_job_free(job);
    return ret;
}

static void save(struct guest *guest, struct vmm_snapshot options)
{
    struct vmm_error error;

    assert_ok(finish(start(guest, options), &error));
}

static void restore(struct guest *guest, struct vmm_restore options)
{
    struct vmm_error error;

    options.size = sizeof(options);
    guest_create(guest, NULL);
    assert_ok(vmm_restore(guest->vm, &options, &error));
}

static void verify_and_destroy(struct guest *guest)
{
    guest_send(guest, "v");
    assert_non_null(strstr(guest_expect(guest, "verify"), " bad=0 "));
    guest_destroy(guest);
}

static void check(struct vmm_restore options)
{
    struct guest guest;

    restore(&guest, options);
    verify_and_destroy(&guest);
}

/* The save must be a live one, of a guest whose memory is still being loaded. */
static void save_amid_restore(struct guest *guest, struct vmm_snapshot options)
{
    struct vmm_job_status status = {.size = sizeof(status)};
    struct vmm_job *job = start_until_write(guest, options, 1);
    struct vmm_error error;

    assert_ok(vmm_job_get_status(job, &status, &error));
    assert_true(status.live);
    assert_true(pager_absent_pages(machine_memory(guest->vm->machine)->pager) > 0);
    sem_post(&gate.opened);
    assert_ok(finish(job, &error));
}

static void a_save_races_faults_and_prefetch(UNUSED void **state)
{
    struct guest guest;

    boot(&guest);
    save(&guest, (struct vmm_snapshot){.path = "base"});
    verify_and_destroy(&guest);
    check((struct vmm_restore){.path = "base"});
    assert_int_equal(access("base.prefetch", F_OK), 0);

    restore(&guest, (struct vmm_restore){.path = "base"});
    save_amid_restore(&guest, (struct vmm_snapshot){.path = "one", .base = "base"});
    save(&guest, (struct vmm_snapshot){.path = "two", .base = "one"});
    verify_and_destroy(&guest);
    restore(&guest, (struct vmm_restore){.path = "base"});
    save_amid_restore(&guest, (struct vmm_snapshot){.path = "full"});
    guest_destroy(&guest);
    check((struct vmm_restore){.path = "full"});
    for (enum vmm_load load = VMM_LOAD_LAZY; load <= VMM_LOAD_EAGER; load++)
        check((struct vmm_restore){.path = "two", .load = load});
}

static void a_cancelled_diff_loses_no_change(UNUSED void **state)
{
    char latest[16] = "link", next[16];
    struct vmm_error error;
    struct guest guest;

    boot(&guest);
    save(&guest, (struct vmm_snapshot){.path = "root"});
    save(&guest, (struct vmm_snapshot){.path = latest, .base = "root"});
    for (unsigned i = 0; i < 12; i++) {
        struct vmm_snapshot options = {.path = next, .base = latest, .pause = i & 1};
        /* Some are cancelled for certain after they have taken the log, and the rest wherever. */
        bool gated = i % 7 < 2;
        struct vmm_job *job;
        int ret;

        snprintf(next, sizeof(next), "link%u", i);
        job = gated ? start_until_write(&guest, options, 1) : start(&guest, options);
        usleep(gated ? 0 : 8u << i);
        vmm_job_cancel(job, NULL);
        if (gated)
            sem_post(&gate.opened);
        ret = finish(job, &error);
        assert_true(ret == -ECANCELED || (!ret && !gated));
        assert_int_equal(access(next, F_OK) == 0, ret == 0);
        assert_int_equal(vmm_get_state(guest.vm), VMM_STATE_RUNNING);
        if (!ret)
            memcpy(latest, next, sizeof(latest));
        /* From here on only the log of the cancelled jobs knows what the guest wrote. */
        if (i == 6) {
            guest_send(&guest, "pph");
            guest_expect(&guest, "held");
        }
    }
    save(&guest, (struct vmm_snapshot){.path = "last", .base = latest});
    verify_and_destroy(&guest);
    check((struct vmm_restore){.path = "last"});
}

static void a_vm_can_be_destroyed_at_any_point_of_a_save(UNUSED void **state)
{
    struct vmm_error error;
    struct guest guest;

    boot(&guest);
    save(&guest, (struct vmm_snapshot){.path = "only"});
    guest_destroy(&guest);
    for (unsigned i = 0; i < 10; i++) {
        struct vmm_snapshot options = {.path = "only", .pause = i & 1};
        bool gated = i >= 8;
        struct vmm_job *job;

        restore(&guest, (struct vmm_restore){.path = "only"});
        job = gated ? start_until_write(&guest, options, 1) : start(&guest, options);
        usleep(gated ? 0 : 500u << i);
        guest_destroy(&guest);
        /* Where many threads write, the others may finish, and then the snapshot is kept. */
        if (finish(job, &error))
            assert_non_null(strstr(error.message, "exited"));
        assert_ok(vmm_verify("only", NULL, &error));
    }
    check((struct vmm_restore){.path = "only"});
}

struct storage {
    int fd;
    atomic_bool broken, lying;
};

static int serve(void *opaque, uint64_t offset, void *buffer, size_t length)
{
    struct storage *storage = opaque;

    return storage->broken ? -EIO
                           : pread_exact(storage->fd, buffer, length, offset + storage->lying);
}

static void an_embedder_serves_pages_and_is_checked(UNUSED void **state)
{
    struct storage storage = {0};
    struct vmm_restore options = {.size = sizeof(options),
                                  .path = "state",
                                  .page_source = serve,
                                  .page_source_opaque = &storage};
    struct vmm_error error;
    struct guest guest;

    boot(&guest);
    save(&guest, (struct vmm_snapshot){.path = "state", .memory_path = "flat"});
    save(&guest,
         (struct vmm_snapshot){.path = "state", .memory_path = "flat", .memory_diff = true});
    guest_destroy(&guest);
    assert_int_equal(vmm_verify("state", NULL, NULL), -ENOMEDIUM);
    assert_ok(vmm_verify("state", "flat", &error));
    storage.fd = open("flat", O_RDONLY | O_CLOEXEC);
    check(options);
    check(options);

    storage.lying = true;
    options.load = VMM_LOAD_EAGER;
    guest_create(&guest, NULL);
    assert_refused(vmm_restore(guest.vm, &options, &error), "checksum");
    guest_destroy(&guest);

    storage.lying = false;
    options.load = VMM_LOAD_LAZY;
    options.paused = options.no_prefetch = true;
    restore(&guest, options);
    storage.broken = true;
    vmm_resume(guest.vm, NULL);
    assert_refused(vmm_wait(guest.vm, GUEST_TIMEOUT_MS, NULL, &error), "page source failed");
    guest_destroy(&guest);
    close(storage.fd);
}

static int enter_folder(UNUSED void **state)
{
    if (sem_init(&gate.reached, 0, 0) || sem_init(&gate.opened, 0, 0))
        return -1;
    return mkdtemp(folder) ? chdir(folder) : -1;
}

static int remove_entry(const char *path, UNUSED const struct stat *status, UNUSED int kind,
                        UNUSED struct FTW *walk)
{
    return remove(path);
}

static int remove_folder(UNUSED void **state)
{
    return nftw(folder, remove_entry, 2, FTW_DEPTH | FTW_PHYS);
}

static void see_to_its_end(struct vmm_job *job)
{
    struct vmm_error error;

    assert_ok(vmm_job_wait(job, GUEST_TIMEOUT_MS, &error));
    vmm_job_free(job);
}

static void check_memory(struct guest *guest)
{
    guest_send(guest, "v");
    assert_non_null(strstr(guest_expect(guest, "verify"), " bad=0 "));
}

static void a_fork_a_rollback_and_a_migration_race_a_guest_with_a_disk(UNUSED void **state)
{
    struct vmm_disk disk = {.size = sizeof(disk), .path = "base.img", .cow = true};
    struct vmm_boot options = {.size = sizeof(options), .builtin = BUSY, .memory_bytes = 16 * MIB};
    struct vmm_migrate migrate = {sizeof(migrate), "unix:move", .mode = VMM_MIGRATE_POSTCOPY};
    struct vmm_config config = {.size = sizeof(config), .disk_folder = "."};
    int ends[2], fd = open(disk.path, O_WRONLY | O_CREAT, 0600);
    struct guest parent, child, target;
    struct vmm_job *job, *arrival;
    struct vmm_error error;

    need_paging();
    for (uint64_t at = 0; at < 8 * MIB; at += 64 * KIB)
        assert_int_equal(pwrite_all(fd, BUSY, sizeof(BUSY), at), 0);
    close(fd);
    guest_create(&child, &config);
    guest_create(&target, &config);
    config.disks = &disk;
    config.disk_count = 1;
    guest_create(&parent, &config);
    assert_ok(vmm_boot(parent.vm, &options, &error));
    guest_expect(&parent, "ready");

    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    assert_ok(
        vmm_fork(parent.vm, &(struct vmm_fork){sizeof(struct vmm_fork), ends, 1}, &job, &error));
    assert_ok(vmm_start_child(child.vm, ends[1], &error));
    close(ends[0]);
    close(ends[1]);
    see_to_its_end(job);
    guest_destroy(&parent);
    for (int i = 0; i < 4; i++) {
        assert_ok((i % 2 ? vmm_rollback : vmm_checkpoint)(child.vm, NULL, &job, &error));
        see_to_its_end(job);
    }
    assert_ok(vmm_receive(target.vm,
                          &(struct vmm_receive){sizeof(struct vmm_receive), .address = "unix:move"},
                          &arrival, &error));
    assert_ok(vmm_migrate(child.vm, &migrate, &job, &error));
    see_to_its_end(job);
    see_to_its_end(arrival);
    check_memory(&target);
    guest_destroy(&child);
    guest_destroy(&target);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_save_races_faults_and_prefetch),
        cmocka_unit_test(a_cancelled_diff_loses_no_change),
        cmocka_unit_test(a_vm_can_be_destroyed_at_any_point_of_a_save),
        cmocka_unit_test(an_embedder_serves_pages_and_is_checked),
        cmocka_unit_test(a_fork_a_rollback_and_a_migration_race_a_guest_with_a_disk),
    };

    return cmocka_run_group_tests(tests, enter_folder, remove_folder);
}
