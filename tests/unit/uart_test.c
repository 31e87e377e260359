/* The serial port's input, as different drivers come to it. "ab" has been typed already. */
#include <fcntl.h>
#include <linux/serial_reg.h>
#include <unistd.h>

#include "devices/uart.h"
#include "tests/unit/unit.h"
#include "vmm/base/util.h"

static struct bus_handler port;
static struct device_slot slot;
static struct device_env env;
static struct uart *uart;

static int attach(struct device_env *unused UNUSED, enum slot_kind kind UNUSED,
                  const struct bus_handler *handler, const struct device_slot **out,
                  struct vmm_error *err UNUSED)
{
    port = *handler;
    *out = &slot;
    return 0;
}

static int set_up(void **state UNUSED)
{
    int typed[2];

    env.attach = attach;
    slot.irq_fd = event_create();
    assert_int_equal(pipe2(typed, O_CLOEXEC), 0);
    assert_int_equal(write(typed[1], "ab", 2), 2);
    assert_int_equal(loop_create(&env.loop, NULL), 0);
    assert_int_equal(uart_create(&env, &(struct vmm_console){typed[0], -1}, &uart, NULL), 0);
    uart_set_running(uart, true);
    close(typed[0]);
    close(typed[1]);
    return 0;
}

static int tear_down(void **state UNUSED)
{
    uart_destroy(uart);
    loop_destroy(env.loop);
    return close(slot.irq_fd);
}

static uint64_t in(uint64_t offset)
{
    return port.read(port.opaque, offset, 1);
}

static void out(uint64_t offset, uint8_t value)
{
    port.write(port.opaque, offset, 1, value);
}

static void read_it_all(void)
{
    for (const char *byte = "ab"; *byte; byte++) {
        out(UART_TX, '.');
        assert_true(in(UART_LSR)&UART_LSR_DR);
        assert_int_equal(in(UART_RX), *byte);
    }
    assert_false(in(UART_LSR)&UART_LSR_DR);
}

static void one_look_between_outputs_finds_input(void **state UNUSED)
{
    read_it_all();
}

static void nothing_is_lost_to_the_probes_of_linux(void **state UNUSED)
{
    in(UART_LSR); /* an early console's */
    out(UART_FCR, UART_FCR_ENABLE_FIFO | UART_FCR_CLEAR_RCVR);
    in(UART_RX);
    for (int i = 0; i < 2; i++) {
        in(UART_LSR);
        in(UART_RX);
        in(UART_IIR);
        in(UART_MSR);
    }
    out(UART_IER, UART_IER_RDI);
    assert_int_equal(in(UART_IIR)&UART_IIR_ID, UART_IIR_RDI);
    read_it_all();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(one_look_between_outputs_finds_input, set_up, tear_down),
        cmocka_unit_test_setup_teardown(nothing_is_lost_to_the_probes_of_linux, set_up, tear_down),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
