/* A PL031 real-time clock, without its alarm. It follows the host's clock. */
#include "arch/arm64/arm64.h"

#define RTC_DATA    0x000
#define RTC_LOAD    0x008
#define RTC_CONTROL 0x00c
#define RTC_IDS     0xfe0
#define RTC_STARTED 1

static uint32_t host_seconds(void)
{
    return (uint32_t)(realtime_ns() / NS_PER_SEC);
}

static uint64_t rtc_read(void *opaque, uint64_t offset, unsigned size)
{
    static const uint8_t ids[] = {0x31, 0x10, 0x14, 0x00, 0x0d, 0xf0, 0x05, 0xb1};
    struct arch_vm *arch = opaque;

    (void)size;
    if (offset >= RTC_IDS)
        return ids[(offset - RTC_IDS) / sizeof(uint32_t)];
    if (offset == RTC_DATA)
        return (uint32_t)(host_seconds() + arch->rtc_offset_s);
    return offset == RTC_CONTROL ? RTC_STARTED : 0;
}

static void rtc_write(void *opaque, uint64_t offset, unsigned size, uint64_t value)
{
    struct arch_vm *arch = opaque;

    (void)size;
    if (offset == RTC_LOAD)
        arch->rtc_offset_s = (uint32_t)value - host_seconds();
}

int rtc_init(struct vm *vm, struct vmm_error *err)
{
    const struct bus_handler handler = {rtc_read, rtc_write, vm->arch};

    return bus_add(&vm->bus, BUS_MMIO, RTC_GPA, DEVICE_BYTES, &handler, err);
}

int rtc_transfer(struct vm *vm, struct state *state, struct vmm_error *err)
{
    uint32_t offset_s = vm->arch->rtc_offset_s;

    codec_u32(state_begin(state, "RTC_", 0, 1), &offset_s);
    vm->arch->rtc_offset_s = offset_s;
    return state_end(state, err);
}
