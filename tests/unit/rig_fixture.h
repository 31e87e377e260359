/* A rig for each cmocka test, which must end with none of the guest's memory held. */
#pragma once

#include "tests/unit/rig.h"
#include "tests/unit/unit.h"

#define WAIT_MS 30000

static struct rig rig;
static struct vmm_error error;

static inline void start_rig(enum vmm_device_kind kind)
{
    rig_init(&rig, kind);
    assert_ok(rig_create(&rig, &error));
    rig_drive(&rig, 0);
}

static inline int end_rig(UNUSED void **state)
{
    bool released = rig_all_released(&rig);

    rig_free(&rig);
    return released ? 0 : -1;
}

static inline void assert_needs_reset(const char *words)
{
    assert_true(rig_settle(&rig));
    assert_true(rig_read(&rig, VIRTIO_MMIO_STATUS) & VIRTIO_CONFIG_S_NEEDS_RESET);
    assert_true(rig_read(&rig, VIRTIO_MMIO_INTERRUPT_STATUS) & VIRTIO_MMIO_INT_CONFIG);
    if (!strstr(rig.last_log, words))
        fail_msg("the log says \"%s\", not \"%s\"", rig.last_log, words);
}

#define rig_test(test) cmocka_unit_test_teardown(test, end_rig)
