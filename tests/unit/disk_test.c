/* Disks against a model in memory, with a guest's requests and a job's at the same time. */
#include "tests/unit/unit.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "devices/block/disk.h"
#include "vmm/base/bitmap.h"
#include "vmm/base/file.h"

#define DISK_BYTES (5 * MIB + 3 * SECTOR_BYTES)
#define ROOM_BYTES (6 * MIB)
#define REQUESTS   400

static struct vmm_error error;
static struct device_env env;
static struct device_spec spec;
static struct disk *disk;
static char folder[] = "/var/tmp/disk-test-XXXXXX";
static uint8_t model[ROOM_BYTES], instant[ROOM_BYTES], captured[ROOM_BYTES], buffer[ROOM_BYTES];
static unsigned seed;

static uint64_t blocks(void)
{
    return div_round_up(DISK_BYTES, host_page_bytes());
}

static void fill(uint8_t *data, size_t length)
{
    for (size_t at = 0; at < length; at += SECTOR_BYTES)
        memset(data + at, rand_r(&seed) % 4 ? rand_r(&seed) : 0, SECTOR_BYTES);
}

static void perform(enum io_kind kind, uint64_t offset, uint64_t length)
{
    for (uint64_t done = 0; done < length;) {
        struct iovec parts[] = {{buffer + done, SECTOR_BYTES},
                                {buffer + done + SECTOR_BYTES, length - done - SECTOR_BYTES}};
        struct io_operation op = {kind,
                                  .flags = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                                  .offset = offset + done,
                                  .length = length - done,
                                  .iov = parts,
                                  .iov_count = 2};

        disk_queue(disk, &op);
        assert_true(disk_submit(disk));
        while (!disk_take(disk))
            disk_wait(disk, 10);
        assert_true(op.result > 0 || (!op.result && kind > IO_WRITE));
        done += op.result ? (uint64_t)op.result : length;
    }
}

static void be_a_guest(void)
{
    for (int i = 0; i < REQUESTS; i++) {
        enum io_kind kind = rand_r(&seed) % 4;
        uint64_t offset = (uint64_t)rand_r(&seed) % (DISK_BYTES / SECTOR_BYTES) * SECTOR_BYTES;
        uint64_t length =
            min_u64((1 + (uint64_t)rand_r(&seed) % (i % 16 ? 40 : 5000)) * SECTOR_BYTES,
                    DISK_BYTES - offset);

        fill(buffer, length);
        if (kind == IO_WRITE)
            memcpy(model + offset, buffer, length);
        if (kind == IO_ALLOCATE)
            memset(model + offset, 0, length);
        perform(kind, offset, length);
        if (kind == IO_READ)
            assert_memory_equal(buffer, model + offset, length);
    }
}

static int capture(UNUSED struct page_sink *sink, uint64_t first, uint64_t count,
                   const uint8_t *data, UNUSED struct vmm_error *err)
{
    uint8_t *to = memset(captured + first * host_page_bytes(), 0, count * host_page_bytes());

    if (data)
        memcpy(to, data, count * host_page_bytes());
    return 0;
}

static void *be_a_job(void *watch)
{
    static uint8_t room[DISK_MAX_BYTES];

    for (uint64_t block = blocks(); block-- > 0; usleep(20))
        if (disk_pay(disk, watch, block, 1, room, NULL))
            abort();
    return NULL;
}

static void exercise(void)
{
    struct page_sink sink = {capture};
    struct disk_watch watch = {bitmap_new(blocks()), bitmap_new(blocks()), &sink, .first = 0};
    size_t size = host_page_bytes();
    pthread_t job;

    assert_ok(disk_claim(disk, &error));
    be_a_guest();
    memcpy(instant, model, ROOM_BYTES);
    memset(captured, 0xff, ROOM_BYTES);
    bitmap_set(watch.owed, 0, blocks());
    assert_ok(disk_start_thread(disk, &error));
    disk_watch(disk, &watch);
    assert_int_equal(pthread_create(&job, NULL, be_a_job, &watch), 0);
    be_a_guest();
    pthread_join(job, NULL);
    assert_ok(disk_unwatch(disk, &watch, &error));
    assert_memory_equal(captured, instant, DISK_BYTES);
    for (uint64_t i = 0; i < blocks(); i++)
        assert_true(bitmap_test(watch.changed, i) ||
                    !memcmp(model + i * size, instant + i * size, size));
    free(watch.changed);
    free(watch.owed);
}

static void write_base(void)
{
    int fd = open("base", O_WRONLY | O_CREAT | O_TRUNC, 0600);

    memset(model, 0, ROOM_BYTES);
    fill(model + MIB, DISK_BYTES - MIB);
    assert_int_equal(pwrite_all(fd, model + MIB, DISK_BYTES - MIB, MIB), 0);
    close(fd);
    spec = (struct device_spec){.path = "base", .capacity_bytes = DISK_BYTES};
}

static void reopen_and_compare(void)
{
    disk_close(disk);
    spec.arriving = false;
    assert_ok(disk_open(&spec, spec.path, &env, &disk, &error));
    perform(IO_READ, 0, DISK_BYTES);
    assert_memory_equal(buffer, model, DISK_BYTES);
    disk_close(disk);
}

/* NOLINTBEGIN(cert-env33-c): the commands are constant */
static void a_raw_disk_and_a_cow_layer(UNUSED void **state)
{
    for (int cow = 0; cow < 2; cow++) {
        write_base();
        spec.cow = cow;
        assert_ok(disk_open(&spec, spec.path, &env, &disk, &error));
        exercise();
        disk_close(disk);
    }
}

static void qcow2_images(UNUSED void **state)
{
    static const char *const commands[] = {
        "true",
        "qemu-img create -qf qcow2 -b base -F raw -o compat=0.10 top",
        "qemu-img create -qf qcow2 -b base -F raw -o cluster_size=512 top",
        "qemu-img convert -c -O qcow2 -B base -F raw base top",
    };

    for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
        write_base();
        assert_int_equal(system(commands[i]), 0);
        strcpy(spec.overlay, "top");
        assert_ok(disk_open(&spec, spec.path, &env, &disk, &error));
        exercise();
        reopen_and_compare();
        assert_int_equal(system("qemu-img check -q top && rm top"), 0);
    }
}

static void a_disk_that_is_filled_while_it_is_used(UNUSED void **state)
{
    struct volume *source = NULL;

    write_base();
    spec = (struct device_spec){.capacity_bytes = DISK_BYTES, .arriving = true};
    assert_ok(disk_open(&spec, spec.path, &env, &disk, &error));
    assert_ok(volume_open("base", VMM_DISK_RAW, true, &source, &error));
    assert_ok(disk_fill_from(disk, source, &error));
    exercise();
    assert_int_equal(access(spec.path, F_OK), -1);
    assert_ok(disk_start_filling(disk, &error));
    be_a_guest();
    reopen_and_compare();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_raw_disk_and_a_cow_layer),
        cmocka_unit_test(qcow2_images),
        cmocka_unit_test(a_disk_that_is_filled_while_it_is_used),
    };

    env.disk_folder = mkdtemp(folder);
    if (!env.disk_folder || chdir(folder))
        return 1;

    int failed = cmocka_run_group_tests(tests, NULL, NULL);

    return system("rm -f base top ./*.raw") || rmdir(folder) || failed;
}
/* NOLINTEND(cert-env33-c) */
