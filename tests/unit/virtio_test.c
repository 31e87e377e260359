/* The transport and the queue against hostile drivers; the entropy source, balloon and limiter. */
#include <linux/virtio_balloon.h>

#include "tests/unit/mock_fixture.h"

#define NEXT     VRING_DESC_F_NEXT
#define WRITE    VRING_DESC_F_WRITE
#define INDIRECT VRING_DESC_F_INDIRECT
#define HEAP     MOCK_HEAP_GPA
#define PAGE     (64 * KIB) /* a whole page on any host */

static void assert_gives_entropy(void)
{
    struct mock_buffer buffers[] = {{.length = 16}, {.length = 16}};

    mock_add(&mock, 0, buffers, 2);
    assert_int_equal(mock_take(&mock, 0, WAIT_MS), 32);
    assert_memory_not_equal(buffers[0].host, buffers[1].host, 16);
}

static void a_bad_chain_stops_the_device_until_a_reset(UNUSED void **state)
{
    /* Descriptor 0 is the head, and there is an indirect table at HEAP. */
    static const struct {
        const char *fault;
        struct vring_desc table[2], indirect;
    } cases[] = {
        {"loops", {{HEAP, 1, NEXT, 1}, {HEAP, 1, NEXT, 0}}, {0}},
        {"loops", {{0, 0, NEXT, 0}}, {0}},
        {"loops", {{HEAP, 16, INDIRECT, 0}}, {HEAP, 1, NEXT, 0}},
        {"out of range", {{HEAP, 1, NEXT, MOCK_QUEUE_SIZE}}, {0}},
        {"out of range", {{HEAP, 16, INDIRECT, 0}}, {HEAP, 1, NEXT, 1}},
        {"out of range", {{HEAP, 0, INDIRECT, 0}}, {0}},
        {"outside", {{MOCK_MEMORY_BYTES - 1, 2, WRITE, 0}}, {0}},
        {"outside", {{HEAP, 1, NEXT, 1}, {UINT64_MAX, 2, WRITE, 0}}, {0}},
        {"outside", {{MOCK_MEMORY_BYTES, 16, INDIRECT, 0}}, {0}},
        {"4 GiB", {{HEAP, 1, NEXT, 1}, {0, UINT32_MAX, WRITE, 0}}, {0}},
        {"follows", {{HEAP, 1, WRITE | NEXT, 1}, {HEAP, 1, 0, 0}}, {0}},
        {"malformed", {{HEAP, 17, INDIRECT, 0}}, {0}},
        {"malformed", {{HEAP, 16, INDIRECT | NEXT, 1}}, {0}},
        {"nested", {{HEAP, 16, INDIRECT, 0}}, {HEAP, 16, INDIRECT, 0}},
    };

    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        if (i)
            assert_int_equal(end_mock(NULL), 0);
        start_mock(VMM_DEVICE_RNG);
        memcpy(mock.queues[0].ring.desc, cases[i].table, sizeof(cases[i].table));
        memcpy(mock.ram + HEAP, &cases[i].indirect, sizeof(cases[i].indirect));
        mock_offer(&mock, 0, 0);
        assert_needs_reset(cases[i].fault);

        assert_ok(mock_migrate(&mock, &error));
        mock_write(&mock, VIRTIO_MMIO_STATUS, VIRTIO_CONFIG_S_DRIVER_OK);
        mock_add(&mock, 0, &(struct mock_buffer){.length = 1}, 1);
        assert_int_equal(mock_take(&mock, 0, 0), -1);
        mock_drive(&mock, 0);
        assert_gives_entropy();
    }
}

static void a_bad_ring_stops_the_device(UNUSED void **state)
{
    static const struct {
        const char *fault;
        uint32_t offset, value;
    } cases[] = {
        {"size", VIRTIO_MMIO_QUEUE_NUM, 0},
        {"size", VIRTIO_MMIO_QUEUE_NUM, 3},
        {"size", VIRTIO_MMIO_QUEUE_NUM, 512},
        {"misaligned", VIRTIO_MMIO_QUEUE_AVAIL_LOW, 1},
        {"outside", VIRTIO_MMIO_QUEUE_USED_LOW, MOCK_MEMORY_BYTES - 4},
        {"outside", VIRTIO_MMIO_QUEUE_DESC_HIGH, UINT32_MAX},
    };

    start_mock(VMM_DEVICE_RNG);
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        mock_write(&mock, VIRTIO_MMIO_QUEUE_SEL, 0);
        mock_write(&mock, cases[i].offset, cases[i].value); /* ignored while it is ready */
        assert_gives_entropy();
        mock_write(&mock, VIRTIO_MMIO_QUEUE_READY, 0);
        mock_write(&mock, cases[i].offset, cases[i].value);
        mock_write(&mock, VIRTIO_MMIO_QUEUE_READY, 1);
        assert_needs_reset(cases[i].fault);
        mock_drive(&mock, 0);
    }
}

static void impossible_indices_cannot_flood_the_log(UNUSED void **state)
{
    start_mock(VMM_DEVICE_RNG);
    for (int i = 0; i < 200; i++) {
        mock.queues[0].ring.avail->idx = MOCK_QUEUE_SIZE + 1 + i;
        assert_needs_reset("index is impossible");
        mock_drive(&mock, 0);
    }
    assert_in_range(mock.log_lines, 1, 40);
}

static void a_legacy_driver_is_refused(UNUSED void **state)
{
    start_mock(VMM_DEVICE_RNG);
    mock_drive(&mock, FEATURE(VIRTIO_F_VERSION_1));
    assert_false(mock_read(&mock, VIRTIO_MMIO_STATUS) & VIRTIO_CONFIG_S_FEATURES_OK);
    mock_add(&mock, 0, &(struct mock_buffer){.length = 1}, 1);
    assert_int_equal(mock_take(&mock, 0, 0), -1);
}

static void interrupts_follow_the_event_index_and_survive_a_save(UNUSED void **state)
{
    start_mock(VMM_DEVICE_RNG);
    int irq_fd = mock.slots[SLOT_VIRTIO].irq_fd;

    for (int i = 0; i < UINT16_MAX + 10; i += MOCK_QUEUE_SIZE) {
        for (int j = 0; j < MOCK_QUEUE_SIZE; j++)
            mock_add(&mock, 0, &(struct mock_buffer){.length = 0}, 1);
        assert_true(mock_settle(&mock));
        mock.queues[0].seen_used += MOCK_QUEUE_SIZE - 1;
        assert_int_equal(mock_take(&mock, 0, 0), 0);
        assert_int_equal(event_drain(irq_fd), 1);
    }
    assert_ok(mock_migrate(&mock, &error));
    assert_int_equal(event_drain(irq_fd), 1);
    assert_int_equal(mock_read(&mock, VIRTIO_MMIO_INTERRUPT_STATUS), VIRTIO_MMIO_INT_VRING);

    /* An acknowledgement must not cancel a later interrupt. */
    mock_write(&mock, VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_INT_VRING);
    assert_gives_entropy();
    assert_int_equal(mock_read(&mock, VIRTIO_MMIO_INTERRUPT_STATUS), VIRTIO_MMIO_INT_VRING);
    mock_write(&mock, VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_INT_VRING);
    vring_used_event(&mock.queues[0].ring) += 5;
    assert_gives_entropy();
    assert_int_equal(mock_read(&mock, VIRTIO_MMIO_INTERRUPT_STATUS), 0);
}

static void keep_resetting(void *opaque)
{
    for (int i = 0; i < 300; i++) {
        mock_write(opaque, VIRTIO_MMIO_STATUS, i % 2 ? 0 : UINT8_MAX);
        mock_write(opaque, VIRTIO_MMIO_QUEUE_READY, i % 3);
        mock_write(opaque, VIRTIO_MMIO_CONFIG + offsetof(struct virtio_balloon_config, actual), i);
        mock_write(opaque, VIRTIO_MMIO_QUEUE_NOTIFY, 0);
        mock_write(opaque, VIRTIO_MMIO_INTERRUPT_ACK,
                   mock_read(opaque, VIRTIO_MMIO_INTERRUPT_STATUS));
    }
}

static void vcpus_may_race_each_other_and_the_host(UNUSED void **state)
{
    struct thread vcpus[2] = {0};
    struct vmm_balloon_stats stats;

    start_mock(VMM_DEVICE_BALLOON);
    assert_ok(loop_start(mock.env.loop, NULL, &error));
    for (int i = 0; i < 2; i++)
        assert_ok(
            thread_start(&vcpus[i], NULL, THREAD_VCPU, "vcpu", keep_resetting, &mock, &error));
    for (uint64_t target = 0; target <= MIB; target += 16 * KIB) {
        assert_ok(devices_set_balloon(mock.devices, &target, &target, &error));
        assert_ok(devices_pause(mock.devices, DEADLINE_NEVER, &error));
        devices_resume(mock.devices);
        assert_ok(devices_get_balloon(mock.devices, &stats, &error));
        assert_int_equal(stats.target_bytes, target);
    }
    for (int i = 0; i < 2; i++)
        thread_join(&vcpus[i]);
    loop_stop(mock.env.loop);
}

static void the_balloon_frees_exactly_the_pages_it_is_given(UNUSED void **state)
{
    uint32_t pfns[PAGE >> VIRTIO_BALLOON_PFN_SHIFT];
    uint64_t too_much = MOCK_MEMORY_BYTES + 1;

    start_mock(VMM_DEVICE_BALLOON);
    memset(mock.ram + MIB, 1, 5 * PAGE);
    for (size_t i = 0; i < ARRAY_SIZE(pfns); i++)
        pfns[i] = ((MIB + 2 * PAGE) >> VIRTIO_BALLOON_PFN_SHIFT) - 1 - i;
    mock_add(&mock, 0, &(struct mock_buffer){pfns, sizeof(pfns), NULL}, 1);
    assert_int_equal(mock_take(&mock, 0, WAIT_MS), 0);
    mock.queues[3].ring.desc[0] = (struct vring_desc){MIB + 3 * PAGE, PAGE, WRITE, 0};
    mock_offer(&mock, 3, 0);
    assert_int_equal(mock_take(&mock, 3, WAIT_MS), 0);
    for (size_t i = 0; i < 5 * PAGE; i += KIB)
        assert_int_equal(mock.ram[MIB + i], i / PAGE % 2 == 0);

    assert_refused(devices_set_balloon(mock.devices, &too_much, NULL, &error), "larger");
    pfns[0] = UINT32_MAX;
    mock_add(&mock, 0, &(struct mock_buffer){pfns, sizeof(pfns), NULL}, 1);
    assert_needs_reset("outside");
}

static void statistics_keep_coming_after_a_save(UNUSED void **state)
{
    struct vmm_balloon_stats stats;

    mock_init(&mock, VMM_DEVICE_BALLOON);
    mock.balloon.stats_interval_ms = 20;
    assert_ok(mock_create(&mock, &error));
    mock_drive(&mock, 0);
    for (uint64_t round = 1; round < 5; round++) {
        struct virtio_balloon_stat report[] = {{VIRTIO_BALLOON_S_MEMFREE, round}, {999, 1}};

        mock_add(&mock, 2, &(struct mock_buffer){report, sizeof(report), NULL}, 1);
        assert_true(mock_settle(&mock));
        if (round % 2)
            assert_ok(mock_migrate(&mock, &error));
        assert_ok(devices_get_balloon(mock.devices, &stats, &error));
        assert_int_equal(stats.valid, 1 << VIRTIO_BALLOON_S_MEMFREE);
        assert_int_equal(stats.guest[VIRTIO_BALLOON_S_MEMFREE], round);
        assert_int_equal(mock_take(&mock, 2, WAIT_MS), 0);
    }
}

static void a_limit_holds_on_average_after_its_burst(UNUSED void **state)
{
    struct vmm_rate_limit limit = {.bytes = {.capacity = 1000, .burst = 5000, .refill_ms = 1000}};
    uint64_t start_ns = 100 * NS_PER_SEC, now_ns = start_ns;
    struct limiter limiter;

    limiter_set(&limiter, &limit);
    for (int i = 0; i < 8; i++) {
        limiter_charge(&limiter, 2000, now_ns);
        now_ns = max_u64(now_ns, limiter_ready_ns(&limiter));
    }
    assert_in_range((now_ns - start_ns) / NS_PER_MS, 10000, 10001);

    limit = (struct vmm_rate_limit){.operations = {.capacity = 1, .refill_ms = UINT64_MAX}};
    limiter_set(&limiter, &limit);
    assert_true(limiter_ready_ns(&limiter) <= now_ns);
    limiter_charge(&limiter, UINT64_MAX, now_ns);
    assert_true(limiter_ready_ns(&limiter) > now_ns + 1000000 * NS_PER_SEC);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        mock_test(a_bad_chain_stops_the_device_until_a_reset),
        mock_test(a_bad_ring_stops_the_device),
        mock_test(impossible_indices_cannot_flood_the_log),
        mock_test(a_legacy_driver_is_refused),
        mock_test(interrupts_follow_the_event_index_and_survive_a_save),
        mock_test(vcpus_may_race_each_other_and_the_host),
        mock_test(the_balloon_frees_exactly_the_pages_it_is_given),
        mock_test(statistics_keep_coming_after_a_save),
        cmocka_unit_test(a_limit_holds_on_average_after_its_burst),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
