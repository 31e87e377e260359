/* A CMOS clock that shows the host's UTC. It cannot be set, and raises no interrupts. */
#include "arch/x86/x86.h"

#define INDEX_BITS 0x7f /* the other one masks NMIs */

enum rtc_register {
    SECOND = 0x00,
    MINUTE = 0x02,
    HOUR = 0x04,
    WEEKDAY = 0x06,
    DAY = 0x07,
    MONTH = 0x08,
    YEAR = 0x09,
    STATUS_A = 0x0a,
    STATUS_B = 0x0b,
    STATUS_D = 0x0d,
    CENTURY = 0x32,
    REGISTERS
};

#define A_RUNNING    0x26
#define B_24_HOURS   0x02
#define D_BATTERY_OK 0x80

static uint8_t bcd(uint64_t value)
{
    return (uint8_t)(value / 10 % 10 << 4 | value % 10);
}

static uint64_t days_in(uint64_t year, unsigned month)
{
    static const uint8_t days[] = {31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31};
    bool leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);

    return days[month] + (month == 1 && leap);
}

/* Not gmtime_r(), which reads the environment and opens files on a sandboxed thread. */
static uint8_t read_register(unsigned index)
{
    uint64_t seconds = realtime_ns() / NS_PER_SEC, days = seconds / 86400, day = days, year = 1970;
    unsigned month = 0;

    while (day >= days_in(year, month)) {
        day -= days_in(year, month);
        month = (month + 1) % 12;
        year += month == 0;
    }
    const uint8_t registers[REGISTERS] = {
        [SECOND] = bcd(seconds % 60),
        [MINUTE] = bcd(seconds / 60 % 60),
        [HOUR] = bcd(seconds / 3600 % 24),
        [WEEKDAY] = bcd((days + 4) % 7 + 1), /* 1970 began on a Thursday */
        [DAY] = bcd(day + 1),
        [MONTH] = bcd(month + 1),
        [YEAR] = bcd(year % 100),
        [CENTURY] = bcd(year / 100),
        [STATUS_A] = A_RUNNING,
        [STATUS_B] = B_24_HOURS,
        [STATUS_D] = D_BATTERY_OK,
    };
    return index < REGISTERS ? registers[index] : 0;
}

static uint64_t rtc_read(void *opaque, uint64_t offset, unsigned size)
{
    struct arch_vm *arch = opaque;

    (void)size;
    return offset ? read_register(arch->rtc_index) : UINT8_MAX;
}

static void rtc_write(void *opaque, uint64_t offset, unsigned size, uint64_t value)
{
    struct arch_vm *arch = opaque;

    (void)size;
    if (!offset)
        arch->rtc_index = value & INDEX_BITS;
}

int rtc_init(struct vm *vm, struct vmm_error *err)
{
    const struct bus_handler handler = {rtc_read, rtc_write, vm->arch};

    return bus_add(&vm->bus, BUS_PORT, RTC_PORT, 2, &handler, err);
}
