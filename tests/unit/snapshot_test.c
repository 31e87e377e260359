/* Snapshots through the public calls, with the threads of a save, a restore and a guest racing. */
#include <fcntl.h>
#include <ftw.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/unit/guest.h"
#include "vmm/base/file.h"

#define BUSY "memory,size=8M,pattern=random,touch=line,rest=1ms"

static char folder[] = "/tmp/vmm-snapshot-XXXXXX";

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

static void a_save_races_faults_and_prefetch(UNUSED void **state)
{
    struct guest guest;

    boot(&guest);
    save(&guest, (struct vmm_snapshot){.path = "base"});
    verify_and_destroy(&guest);
    check((struct vmm_restore){.path = "base"});
    assert_int_equal(access("base.prefetch", F_OK), 0);

    restore(&guest, (struct vmm_restore){.path = "base"});
    save(&guest, (struct vmm_snapshot){.path = "one", .base = "base"});
    save(&guest, (struct vmm_snapshot){.path = "two", .base = "one"});
    verify_and_destroy(&guest);
    restore(&guest, (struct vmm_restore){.path = "base"});
    save(&guest, (struct vmm_snapshot){.path = "full"});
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
        struct vmm_job *job;
        int ret;

        snprintf(next, sizeof(next), "link%u", i);
        job = start(&guest, (struct vmm_snapshot){.path = next, .base = latest, .pause = i & 1});
        usleep(8u << i);
        vmm_job_cancel(job, NULL);
        ret = finish(job, &error);
        assert_true(ret == 0 || ret == -ECANCELED);
        assert_int_equal(access(next, F_OK) == 0, ret == 0);
        assert_int_equal(vmm_get_state(guest.vm), VMM_STATE_RUNNING);
        if (!ret)
            memcpy(latest, next, sizeof(latest));
        /* From here on only the log of the cancelled jobs knows what the guest wrote. */
        if (i == 6) {
            guest_send(&guest, "h");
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
    for (unsigned i = 0; i < 8; i++) {
        struct vmm_job *job;

        restore(&guest, (struct vmm_restore){.path = "only"});
        job = start(&guest, (struct vmm_snapshot){.path = "only", .pause = i & 1});
        usleep(500u << i);
        guest_destroy(&guest);
        finish(job, &error);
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

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_save_races_faults_and_prefetch),
        cmocka_unit_test(a_cancelled_diff_loses_no_change),
        cmocka_unit_test(a_vm_can_be_destroyed_at_any_point_of_a_save),
        cmocka_unit_test(an_embedder_serves_pages_and_is_checked),
    };

    return cmocka_run_group_tests(tests, enter_folder, remove_folder);
}
