/* A 16550A on the console. It has its own lock, so any thread may call it. It starts paused. */
#pragma once

#include "vmm/base/state.h"
#include "vmm/core/device.h"

struct uart;

/* `console` may be NULL. After a failure, destroy whatever `*uart` is. */
int uart_create(struct device_env *env, const struct vmm_console *console, struct uart **uart,
                struct vmm_error *err);

/* After the loop has stopped. Writes out the last bytes, unless their reader has stalled. */
void uart_destroy(struct uart *uart);

/* On the loop. While paused it takes no input and raises nothing, but output still drains. */
void uart_set_running(struct uart *uart, bool running);

/* Saves or loads. Unread input goes with the guest; unwritten output stays with this console. */
int uart_code(struct uart *uart, struct state *state, struct vmm_error *err);
