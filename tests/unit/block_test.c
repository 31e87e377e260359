/* The disk, on io_uring and on plain system calls. */
#include <fcntl.h>
#include <linux/virtio_blk.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/unit/mock_fixture.h"

#define SECTOR  512
#define SECTORS (MIB / SECTOR)
#define OK      VIRTIO_BLK_S_OK
#define IOERR   VIRTIO_BLK_S_IOERR

static bool plain;
static uint8_t pattern[16 * KIB], *data_in;

static void start_disk(bool read_only)
{
    mock_init(&mock, VMM_DEVICE_DISK);
    mock.disk.no_io_uring = plain;
    mock.disk.read_only = read_only;
    assert_ok(mock_create(&mock, &error));
    mock_drive(&mock, 0);
}

/* Returns where the status will be. The header is split, as the specification allows. */
static uint8_t *submit(uint32_t type, uint64_t sector, const void *data, uint32_t length)
{
    struct virtio_blk_outhdr header = {.type = type, .sector = sector};
    struct mock_buffer buffers[] = {
        {&header, 3, NULL}, {(char *)&header + 3, 13, NULL}, {data, length, NULL}, {.length = 1}};

    mock_add(&mock, 0, buffers, ARRAY_SIZE(buffers));
    data_in = buffers[2].host;
    return buffers[3].host;
}

static uint8_t request(uint32_t type, uint64_t sector, const void *data, uint32_t length)
{
    uint8_t *status = submit(type, sector, data, length);

    assert_int_equal(mock_take(&mock, 0, WAIT_MS), data ? 1 : length + 1);
    return *status;
}

static uint8_t clear(uint32_t type, uint64_t sector, uint32_t sectors, uint32_t flags)
{
    struct virtio_blk_discard_write_zeroes range = {sector, sectors, flags};

    return request(type, 0, &range, sizeof(range));
}

static struct stat image_status(void)
{
    struct stat status;

    assert_int_equal(stat(mock.path, &status), 0);
    return status;
}

static struct {
    struct page_source source;
    atomic_bool stalls;
    atomic_uint fetches;
    uint8_t contents[MOCK_MEMORY_BYTES];
} far;

static int fetch_from_far(UNUSED struct page_source *source, struct page_fetch *fetch,
                          UNUSED struct vmm_error *err)
{
    far.fetches++;
    while (far.stalls)
        usleep(200);
    memcpy(fetch->data, far.contents + fetch->first * host_page_bytes(),
           fetch->count * host_page_bytes());
    return 0;
}

/* Through a move, so that the rings are absent too, and then the buffers. */
static void an_absent_page_holds_up_only_its_queue(UNUSED void **state)
{
    struct state *shape, *saved;
    uint8_t *status;

    mock_init(&mock, VMM_DEVICE_DISK);
    mock.env.paged = true;
    mock.disk.no_io_uring = plain;
    assert_ok(mock_create(&mock, &error));
    mock_drive(&mock, 0);
    status = submit(VIRTIO_BLK_T_OUT, 128, pattern, sizeof(pattern));
    mock_save(&mock, &shape, &saved);

    memcpy(far.contents, mock.ram, sizeof(far.contents));
    far.source = (struct page_source){.fetch = fetch_from_far, .block_pages = 1};
    far.stalls = true;
    far.fetches = 0;
    assert_ok(pager_attach(mock.env.memory->pager, &far.source, NULL, &error));
    assert_ok(mock_load(&mock, shape, saved, &error));
    while (!far.fetches)
        usleep(200);
    assert_true(mock_settle(&mock));
    assert_ok(devices_pause(mock.devices, deadline_after_ms(WAIT_MS), &error));
    devices_resume(mock.devices);

    far.stalls = false;
    assert_int_equal(mock_take(&mock, 0, WAIT_MS), 1);
    assert_int_equal(*status, OK);
    assert_true(far.fetches >= 2); /* the ring, and then the data */
    assert_int_equal(request(VIRTIO_BLK_T_IN, 128, NULL, sizeof(pattern)), OK);
    assert_memory_equal(data_in, pattern, sizeof(pattern));
}

static void data_goes_to_the_image_and_back(UNUSED void **state)
{
    start_disk(false);
    assert_int_equal(mock_read(&mock, VIRTIO_MMIO_CONFIG), SECTORS);
    assert_int_equal(request(VIRTIO_BLK_T_GET_ID, 0, NULL, VIRTIO_BLK_ID_BYTES), OK);
    assert_string_equal((char *)data_in, "disk0");
    assert_int_equal(request(VIRTIO_BLK_T_OUT, 128, pattern, sizeof(pattern)), OK);
    assert_int_equal(request(VIRTIO_BLK_T_FLUSH, 0, NULL, 0), OK);
    assert_int_equal(request(VIRTIO_BLK_T_IN, 128, NULL, sizeof(pattern)), OK);
    assert_memory_equal(data_in, pattern, sizeof(pattern));

    assert_int_equal(clear(VIRTIO_BLK_T_WRITE_ZEROES, 128, 1, 1), OK);
    assert_int_equal(request(VIRTIO_BLK_T_IN, 128, NULL, 2 * SECTOR), OK);
    assert_true(is_all_zero(data_in, SECTOR));
    assert_memory_equal(data_in + SECTOR, pattern + SECTOR, SECTOR);
    assert_int_equal(clear(VIRTIO_BLK_T_DISCARD, 0, SECTORS, 0), OK);
    assert_int_equal(image_status().st_blocks, 0);

    mock_drive(&mock, FEATURE(VIRTIO_BLK_F_FLUSH));
    assert_int_equal(request(VIRTIO_BLK_T_OUT, 0, pattern, SECTOR), OK);
}

static void nothing_outside_the_disk_can_be_reached(UNUSED void **state)
{
    start_disk(false);
    assert_int_equal(request(VIRTIO_BLK_T_OUT, SECTORS - 1, pattern, 2 * SECTOR), IOERR);
    assert_int_equal(request(VIRTIO_BLK_T_OUT, UINT64_MAX, pattern, SECTOR), IOERR);
    assert_int_equal(request(VIRTIO_BLK_T_OUT, UINT64_C(1) << 55, pattern, SECTOR), IOERR);
    assert_int_equal(request(VIRTIO_BLK_T_OUT, 0, pattern, SECTOR - 1), IOERR);
    assert_int_equal(request(VIRTIO_BLK_T_IN, SECTORS, NULL, SECTOR), IOERR);
    assert_int_equal(clear(VIRTIO_BLK_T_WRITE_ZEROES, 1, SECTORS, 0), IOERR);
    assert_int_equal(clear(VIRTIO_BLK_T_DISCARD, 0, 1, 1), VIRTIO_BLK_S_UNSUPP);
    assert_int_equal(request(99, 0, NULL, 0), VIRTIO_BLK_S_UNSUPP);
    assert_int_equal(image_status().st_size, MIB);
    assert_int_equal(image_status().st_blocks, 0);
    mock_add(&mock, 0, &(struct mock_buffer){pattern, 16, NULL}, 1);
    assert_needs_reset("status");
}

static void a_read_only_disk_refuses_changes(UNUSED void **state)
{
    start_disk(true);
    assert_int_equal(request(VIRTIO_BLK_T_OUT, 0, pattern, SECTOR), IOERR);
    assert_int_equal(clear(VIRTIO_BLK_T_DISCARD, 0, 8, 0), IOERR);
    assert_int_equal(request(VIRTIO_BLK_T_IN, 0, NULL, SECTOR), OK);
}

static void a_transfer_that_ends_early_is_an_error(UNUSED void **state)
{
    struct rlimit before;
    uint8_t status;

    start_disk(false);
    assert_int_equal(truncate(mock.path, 4 * KIB), 0);
    assert_int_equal(request(VIRTIO_BLK_T_IN, 0, NULL, 8 * KIB), IOERR);
    assert_non_null(strstr(mock.last_log, "cannot read the image"));

    getrlimit(RLIMIT_FSIZE, &before);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){8 * KIB, before.rlim_max});
    status = request(VIRTIO_BLK_T_OUT, 0, pattern, sizeof(pattern));
    setrlimit(RLIMIT_FSIZE, &before);
    assert_int_equal(status, IOERR);
    assert_non_null(strstr(mock.last_log, "cannot write the image: File too large"));
}

static void requests_finish_once_wherever_a_save_falls(UNUSED void **state)
{
    start_disk(false);
    for (unsigned round = 0; round < 100; round++) {
        uint8_t *statuses[8];

        for (unsigned i = 0; i < 8; i++) {
            statuses[i] = submit(VIRTIO_BLK_T_OUT, i, pattern + round + i * SECTOR, SECTOR);
            if (i == round % 10)
                loop_run_once(mock.env.loop, 0);
        }
        assert_ok(mock_migrate(&mock, &error));
        for (unsigned i = 0; i < 8; i++)
            assert_int_equal(mock_take(&mock, 0, WAIT_MS), 1);
        for (unsigned i = 0; i < 8; i++)
            assert_int_equal(*statuses[i], OK);
        assert_int_equal(request(VIRTIO_BLK_T_IN, 0, NULL, 8 * SECTOR), OK);
        assert_memory_equal(data_in, pattern + round, 8 * SECTOR);
    }
    submit(VIRTIO_BLK_T_FLUSH, 0, NULL, 0);
    loop_run_once(mock.env.loop, 0);
    mock_drive(&mock, 0);
    assert_int_equal(mock_take(&mock, 0, 20), -1);
}

static void the_lock_has_one_owner_at_a_time(UNUSED void **state)
{
    struct mock other;

    start_disk(false);
    mock_init(&other, VMM_DEVICE_DISK);
    other.disk.path = mock.path;
    other.disk.read_only = true;
    assert_refused(mock_create(&other, &error), "is locked");
    assert_ok(devices_set_disk_path(mock.devices, "disk0", mock.path, &error));
    assert_refused(devices_claim(other.devices, &error), "is locked");
    assert_ok(devices_release(mock.devices, &error));
    assert_ok(devices_claim(other.devices, &error));
    assert_refused(devices_claim(mock.devices, &error), "is locked");
    mock_free(&other);
    assert_ok(devices_claim(mock.devices, &error));
}

static void a_target_must_have_the_same_disk(UNUSED void **state)
{
    start_disk(false);
    mock.disk.read_only = true;
    assert_refused(mock_migrate(&mock, &error), "cannot be read-only");
    mock.disk.id = "other";
    assert_refused(mock_migrate(&mock, &error), "no disk 'other'");
    mock.config.disk_count = 0;
    assert_refused(mock_migrate(&mock, &error), "give --disk or --same-paths");
    mock.config.same_paths = true;
    assert_int_equal(truncate(mock.path, 2 * MIB), 0);
    assert_refused(mock_migrate(&mock, &error), "has 2097152");

    assert_ok(devices_set_disk_path(mock.devices, "disk0", mock.path, &error));
    assert_ok(mock_migrate(&mock, &error));
    assert_int_equal(mock_read(&mock, VIRTIO_MMIO_INTERRUPT_STATUS), VIRTIO_MMIO_INT_CONFIG);
    assert_int_equal(request(VIRTIO_BLK_T_IN, SECTORS, NULL, SECTOR), OK);
}

static void a_limit_holds_requests_back_until_it_is_lifted(UNUSED void **state)
{
    struct vmm_rate_limit limit = {.operations = {.capacity = 1, .refill_ms = 3600000}};

    start_disk(false);
    assert_ok(devices_set_limits(mock.devices, VMM_DEVICE_DISK, "disk0", &limit, NULL, &error));
    assert_int_equal(request(VIRTIO_BLK_T_IN, 0, NULL, SECTOR), OK);
    submit(VIRTIO_BLK_T_IN, 0, NULL, SECTOR);
    assert_int_equal(mock_take(&mock, 0, 20), -1);
    limit.operations.refill_ms = 10;
    assert_ok(devices_set_limits(mock.devices, VMM_DEVICE_DISK, "disk0", &limit, NULL, &error));
    assert_int_equal(mock_take(&mock, 0, WAIT_MS), SECTOR + 1);
    assert_int_equal(request(VIRTIO_BLK_T_IN, 0, NULL, SECTOR), OK);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        mock_test(data_goes_to_the_image_and_back),
        mock_test(an_absent_page_holds_up_only_its_queue),
        mock_test(nothing_outside_the_disk_can_be_reached),
        mock_test(a_read_only_disk_refuses_changes),
        mock_test(a_transfer_that_ends_early_is_an_error),
        mock_test(requests_finish_once_wherever_a_save_falls),
        mock_test(the_lock_has_one_owner_at_a_time),
        mock_test(a_target_must_have_the_same_disk),
        mock_test(a_limit_holds_requests_back_until_it_is_lifted),
    };
    int failed;

    signal(SIGXFSZ, SIG_IGN);
    for (size_t i = 0; i < sizeof(pattern); i++)
        pattern[i] = i % 251 + 1;
    failed = cmocka_run_group_tests_name("io_uring", tests, NULL, NULL);
    plain = true;
    return failed + cmocka_run_group_tests_name("plain", tests, NULL, NULL);
}
