#include <stdarg.h>

#include "guest/workload/runtime.h"

#define UART_DATA       0
#define UART_IER        1
#define UART_MCR        4
#define UART_LSR        5
#define IER_RECEIVED    0x01
#define MCR_DTR_RTS_IRQ 0x0b
#define LSR_DATA_READY  0x01
#define LSR_THR_EMPTY   0x20

static bool line_lock;

void console_put(uint8_t byte)
{
    while (!(platform_uart_read(UART_LSR) & LSR_THR_EMPTY))
        continue;
    platform_uart_write(UART_DATA, byte);
}

/* The FIFO stays off, because turning it on would drop input that has already arrived. */
void console_enable_input(void)
{
    platform_uart_write(UART_MCR, MCR_DTR_RTS_IRQ);
    platform_uart_write(UART_IER, IER_RECEIVED);
}

int console_poll(void)
{
    return platform_uart_read(UART_LSR) & LSR_DATA_READY ? platform_uart_read(UART_DATA) : NO_KEY;
}

int console_wait(uint64_t deadline)
{
    for (;;) {
        int key = console_poll();
        if (key != NO_KEY || platform_cycles() >= deadline)
            return key;
        platform_sleep(deadline);
    }
}

static void put_number(uint64_t value, unsigned radix)
{
    uint8_t digits[20];
    unsigned count = 0;

    do {
        digits[count++] = (uint8_t) "0123456789abcdef"[value % radix];
        value /= radix;
    } while (value);
    while (count)
        console_put(digits[--count]);
}

void print(const char *format, ...)
{
    va_list args;

    while (__atomic_exchange_n(&line_lock, true, __ATOMIC_ACQUIRE))
        continue;
    va_start(args, format);
    for (; *format; format++) {
        if (*format != '%') {
            console_put((uint8_t)*format);
        } else if (*++format == 's') {
            for (const char *text = va_arg(args, const char *); *text; text++)
                console_put((uint8_t)*text);
        } else {
            put_number(va_arg(args, uint64_t), *++format == 'x' ? 16 : 10);
        }
    }
    va_end(args);
    __atomic_store_n(&line_lock, false, __ATOMIC_RELEASE);
}

void fail(const char *text)
{
    print("error %s\n", text);
    platform_power_off();
}

void guest_exception(uint64_t cause, uint64_t address)
{
    /* The exception may have interrupted print(). */
    __atomic_store_n(&line_lock, false, __ATOMIC_RELEASE);
    print("error exception cause=0x%lx address=0x%lx\n", cause, address);
    platform_power_off();
}
