/* A mock for each cmocka test, which must end with none of the guest's memory held. */
#pragma once

#include "tests/unit/mock.h"
#include "tests/unit/unit.h"

#define WAIT_MS 30000

static struct mock mock;
static struct vmm_error error;

static inline void start_mock(enum vmm_device_kind kind)
{
    mock_init(&mock, kind);
    assert_ok(mock_create(&mock, &error));
    mock_drive(&mock, 0);
}

static inline int end_mock(UNUSED void **state)
{
    bool released = mock_all_released(&mock);

    mock_free(&mock);
    return released ? 0 : -1;
}

static inline void assert_needs_reset(const char *words)
{
    assert_true(mock_settle(&mock));
    assert_true(mock_read(&mock, VIRTIO_MMIO_STATUS) & VIRTIO_CONFIG_S_NEEDS_RESET);
    assert_true(mock_read(&mock, VIRTIO_MMIO_INTERRUPT_STATUS) & VIRTIO_MMIO_INT_CONFIG);
    if (!strstr(mock.last_log, words))
        fail_msg("the log says \"%s\", not \"%s\"", mock.last_log, words);
}

#define mock_test(test) cmocka_unit_test_teardown(test, end_mock)
