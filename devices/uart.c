#include "devices/uart.h"

#include <fcntl.h>
#include <linux/serial_reg.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "devices/console.h"
#include "devices/timer.h"

#define FIFO_BYTES   16
#define INPUT_BYTES  256
#define OUTPUT_BYTES (64 * KIB)
#define IIR_FIFOS    0xc0
#define IER_MASK     0x0f
#define MCR_MASK     0x1f

/* A burst's first byte and each line go out at once; what lies between waits this long at most. */
#define GATHER_NS (5 * NS_PER_MS)
/* How long one poll of a full transmitter sleeps, so that the guest does not spin. */
#define POLL_SLEEP_NS (20 * NS_PER_MS)
/* A reader that takes nothing for this long no longer holds up a polling guest, or the exit. */
#define STALL_NS (5 * NS_PER_SEC)

static const uint8_t probe_sweep[] = {UART_RX, UART_IIR, UART_MSR};

struct uart {
    struct device_env *env;
    const struct device_slot *slot;
    struct console_end in, out;
    struct loop_watch in_watch, out_watch, timer;

    pthread_mutex_t lock;
    pthread_cond_t drained;
    bool running;

    uint8_t ier, lcr, mcr, fcr, scratch, divisor[2];
    bool transmit_interrupt;
    bool line;            /* the interrupt output, as last signalled */
    uint8_t status_reads; /* since a register other than the transmitter was written; saturates */
    uint8_t last_byte;
    uint8_t sweep; /* how many of `probe_sweep` have just been read */

    uint8_t looped[FIFO_BYTES], input[INPUT_BYTES];
    uint32_t looped_length, input_length;
    bool input_ended;
    bool input_denied; /* a terminal, while this process is in the background */

    uint8_t *output;
    size_t output_length;
    bool gathering;      /* the timer is armed */
    uint64_t blocked_ns; /* since when the reader has taken nothing, or 0 */
    bool dropping;
};

static bool looping(const struct uart *uart)
{
    return uart->mcr & UART_MCR_LOOP;
}

static bool has_data(const struct uart *uart)
{
    return looping(uart) ? uart->looped_length : uart->input_length;
}

static bool has_room(const struct uart *uart)
{
    return uart->output_length + FIFO_BYTES <= OUTPUT_BYTES;
}

static uint8_t interrupt_cause(const struct uart *uart)
{
    if (uart->ier & UART_IER_RDI && has_data(uart))
        return UART_IIR_RDI;
    if (uart->ier & UART_IER_THRI && uart->transmit_interrupt && has_room(uart))
        return UART_IIR_THRI;
    return UART_IIR_NO_INT;
}

static void update_line(struct uart *uart)
{
    bool line = uart->running && interrupt_cause(uart) != UART_IIR_NO_INT;

    if (line && !uart->line)
        event_signal(uart->slot->irq_fd);
    uart->line = line;
}

static void flush_output(struct uart *uart)
{
    size_t done = 0;

    while (done < uart->output_length) {
        ssize_t n = console_write(&uart->out, uart->output + done, uart->output_length - done);

        if (n == -EAGAIN)
            break;
        /* Nobody will ever read these bytes. */
        done = n > 0 ? done + (size_t)n : uart->output_length;
    }
    if (done) {
        uart->output_length -= done;
        memmove(uart->output, uart->output + done, uart->output_length);
        uart->blocked_ns = 0;
        uart->dropping = false;
        pthread_cond_broadcast(&uart->drained);
    }
    if (uart->output_length && !uart->blocked_ns)
        uart->blocked_ns = monotonic_ns();
}

static void transmit(struct uart *uart, uint8_t byte)
{
    uart->transmit_interrupt = true; /* the byte leaves at once */
    if (looping(uart)) {
        if (uart->looped_length < FIFO_BYTES)
            uart->looped[uart->looped_length++] = byte;
        return;
    }
    if (uart->out.fd < 0)
        return;
    if (uart->output_length == OUTPUT_BYTES) {
        if (!uart->dropping)
            log_warning(uart->env->log, "nothing reads the console; dropping its output");
        uart->dropping = true;
        return;
    }
    uart->output[uart->output_length++] = byte;
    if (uart->blocked_ns)
        return;
    if (!uart->gathering || byte == '\n' || !has_room(uart))
        flush_output(uart);
    if (!uart->gathering)
        timer_arm(uart->timer.fd, monotonic_ns() + GATHER_NS);
    uart->gathering = true;
}

static uint8_t receive(struct uart *uart)
{
    uint8_t *bytes = looping(uart) ? uart->looped : uart->input;
    uint32_t *length = looping(uart) ? &uart->looped_length : &uart->input_length;
    uint8_t byte = bytes[0];

    /* A driver that has had no word of data is only emptying the register. */
    if (!has_data(uart) || !(looping(uart) || uart->ier & UART_IER_RDI || uart->status_reads))
        return 0;
    uart->last_byte = byte;
    memmove(bytes, bytes + 1, --*length);
    if (!uart->input_length && !uart->input_ended)
        timer_arm(uart->timer.fd, 1); /* has the loop fetch more */
    return byte;
}

static uint8_t line_status(struct uart *uart)
{
    bool ready = has_room(uart);

    if (uart->status_reads < UINT8_MAX)
        uart->status_reads++;
    /* A driver that waits for the interrupt can wait for ever; one that polls holds up a CPU. */
    if (!ready && !(uart->ier & UART_IER_THRI)) {
        if (monotonic_ns() - uart->blocked_ns >= STALL_NS)
            ready = true;
        else if (cond_wait_until(&uart->drained, &uart->lock, monotonic_ns() + POLL_SLEEP_NS))
            ready = has_room(uart);
    }
    return (ready ? UART_LSR_THRE | UART_LSR_TEMT : 0) | (has_data(uart) ? UART_LSR_DR : 0);
}

static uint8_t modem_status(const struct uart *uart)
{
    if (!looping(uart))
        return UART_MSR_DCD | UART_MSR_DSR | UART_MSR_CTS;
    return (uart->mcr & UART_MCR_DTR ? UART_MSR_DSR : 0) |
           (uart->mcr & UART_MCR_RTS ? UART_MSR_CTS : 0) |
           (uart->mcr & UART_MCR_OUT1 ? UART_MSR_RI : 0) |
           (uart->mcr & UART_MCR_OUT2 ? UART_MSR_DCD : 0);
}

static uint8_t identify_interrupt(struct uart *uart)
{
    uint8_t cause = interrupt_cause(uart);

    if (cause == UART_IIR_THRI)
        uart->transmit_interrupt = false;
    return cause | (uart->fcr & UART_FCR_ENABLE_FIFO ? IIR_FIFOS : 0);
}

static uint8_t read_register(struct uart *uart, uint64_t offset)
{
    if (uart->lcr & UART_LCR_DLAB && offset <= UART_DLM)
        return uart->divisor[offset];
    switch (offset) {
    case UART_RX:
        return receive(uart);
    case UART_IER:
        return uart->ier;
    case UART_IIR:
        return identify_interrupt(uart);
    case UART_LCR:
        return uart->lcr;
    case UART_MCR:
        return uart->mcr;
    case UART_LSR:
        return line_status(uart);
    case UART_MSR:
        return modem_status(uart);
    case UART_SCR:
        return uart->scratch;
    default:
        return 0;
    }
}

static void write_register(struct uart *uart, uint64_t offset, uint8_t value)
{
    uart->sweep = 0;
    if (offset != UART_TX || uart->lcr & UART_LCR_DLAB)
        uart->status_reads = 0;
    if (uart->lcr & UART_LCR_DLAB && offset <= UART_DLM) {
        uart->divisor[offset] = value;
        return;
    }
    switch (offset) {
    case UART_TX:
        transmit(uart, value);
        break;
    case UART_IER:
        if (value & ~uart->ier & UART_IER_THRI)
            uart->transmit_interrupt = true;
        uart->ier = value & IER_MASK;
        break;
    case UART_FCR:
        uart->fcr = value & UART_FCR_ENABLE_FIFO;
        if (value & UART_FCR_CLEAR_RCVR)
            uart->looped_length = 0;
        break;
    case UART_LCR:
        uart->lcr = value;
        break;
    case UART_MCR:
        uart->mcr = value & MCR_MASK;
        break;
    case UART_SCR:
        uart->scratch = value;
        break;
    default:
        break;
    }
}

/*
 * As Linux opens the port it reads these in a row to clear them, before it listens. A real line
 * would lose a byte to that; here it is put back.
 */
static void follow_sweep(struct uart *uart, uint64_t offset, bool took_input)
{
    if (took_input && !(uart->ier & UART_IER_RDI))
        uart->sweep = 1;
    else
        uart->sweep = uart->sweep && offset == probe_sweep[uart->sweep] ? uart->sweep + 1 : 0;
    if (uart->sweep < sizeof(probe_sweep))
        return;
    uart->sweep = 0;
    if (uart->input_length == INPUT_BYTES)
        return;
    memmove(uart->input + 1, uart->input, uart->input_length++);
    uart->input[0] = uart->last_byte;
}

static uint64_t bus_read(void *opaque, uint64_t offset, unsigned size)
{
    struct uart *uart = opaque;
    uint32_t waiting;
    uint8_t value;

    (void)size;
    pthread_mutex_lock(&uart->lock);
    waiting = uart->input_length;
    value = read_register(uart, offset);
    follow_sweep(uart, offset, uart->input_length < waiting);
    update_line(uart);
    pthread_mutex_unlock(&uart->lock);
    return value;
}

static void bus_write(void *opaque, uint64_t offset, unsigned size, uint64_t value)
{
    struct uart *uart = opaque;

    (void)size;
    pthread_mutex_lock(&uart->lock);
    write_register(uart, offset, (uint8_t)value);
    update_line(uart);
    pthread_mutex_unlock(&uart->lock);
}

static bool wants_input(const struct uart *uart)
{
    return uart->running && !uart->input_ended && !uart->input_length;
}

static void fetch_input(struct uart *uart)
{
    ssize_t n = console_read(&uart->in, uart->input, INPUT_BYTES - 1); /* and one put back */

    uart->input_denied = n == -EIO;
    if (n > 0)
        uart->input_length = (uint32_t)n;
    else if (n != -EAGAIN && n != -EIO)
        uart->input_ended = true;
}

/* On the loop, with the lock. Moves what it can, and waits for only what it could use. */
static void service(struct uart *uart)
{
    struct loop *loop = uart->env->loop;
    uint32_t input_events;

    flush_output(uart);
    if (wants_input(uart))
        fetch_input(uart);
    input_events = uart->input_denied ? EPOLLIN | EPOLLET : EPOLLIN;
    /* Epoll refuses files, which are always ready and so need no watch. */
    (void)loop_watch(loop, &uart->in_watch, wants_input(uart) ? input_events : 0);
    (void)loop_watch(loop, &uart->out_watch, uart->output_length ? EPOLLOUT : 0);
    update_line(uart);
}

static void console_ready(void *opaque, uint32_t events)
{
    struct uart *uart = opaque;

    (void)events;
    pthread_mutex_lock(&uart->lock);
    if (event_drain(uart->timer.fd))
        uart->gathering = false;
    service(uart);
    pthread_mutex_unlock(&uart->lock);
}

void uart_set_running(struct uart *uart, bool running)
{
    pthread_mutex_lock(&uart->lock);
    uart->running = running;
    service(uart);
    pthread_mutex_unlock(&uart->lock);
}

int uart_code(struct uart *uart, struct state *state, struct vmm_error *err)
{
    struct codec *codec = state_begin(state, "UART", 0, 1);

    pthread_mutex_lock(&uart->lock);
    codec_u8(codec, &uart->ier);
    codec_u8(codec, &uart->lcr);
    codec_u8(codec, &uart->mcr);
    codec_u8(codec, &uart->fcr);
    codec_u8(codec, &uart->scratch);
    codec_bytes(codec, uart->divisor, sizeof(uart->divisor));
    codec_bool(codec, &uart->transmit_interrupt);
    codec_u8(codec, &uart->status_reads);
    codec_count(codec, &uart->looped_length, FIFO_BYTES);
    codec_bytes(codec, uart->looped, uart->looped_length);
    codec_count(codec, &uart->input_length, INPUT_BYTES);
    codec_bytes(codec, uart->input, uart->input_length);
    pthread_mutex_unlock(&uart->lock);
    return state_end(state, err);
}

int uart_create(struct device_env *env, const struct vmm_console *console, struct uart **out,
                struct vmm_error *err)
{
    struct uart *uart = calloc(1, sizeof(*uart));
    struct bus_handler handler = {.read = bus_read, .write = bus_write, .opaque = uart};
    struct loop_watch watch = {.fd = -1, .ready = console_ready, .opaque = uart};
    int ret;

    *out = uart;
    if (!uart)
        return error_no_memory(err);
    pthread_mutex_init(&uart->lock, NULL);
    pthread_cond_init(&uart->drained, NULL);
    uart->env = env;
    uart->lcr = UART_LCR_WLEN8;
    uart->mcr = UART_MCR_OUT2;
    uart->divisor[0] = 1; /* 115200 baud */
    uart->in.fd = uart->out.fd = -1;
    uart->in_watch = uart->out_watch = uart->timer = watch;

    uart->output = malloc(OUTPUT_BYTES);
    if (!uart->output)
        return error_no_memory(err);
    uart->timer.fd = timer_open();
    if (uart->timer.fd < 0 || loop_watch(env->loop, &uart->timer, EPOLLIN))
        return error_errno(err, "cannot make the console's timer");
    ret = console_open(&uart->in, console ? console->input_fd : -1, O_RDONLY, err);
    if (!ret)
        ret = console_open(&uart->out, console ? console->output_fd : -1, O_WRONLY, err);
    uart->in_watch.fd = uart->in.fd;
    uart->out_watch.fd = uart->out.fd;
    uart->input_ended = uart->in.fd < 0;
    return ret ? ret : env->attach(env, SLOT_UART, &handler, &uart->slot, err);
}

/* This may be the embedder's thread, which must not get a SIGPIPE. */
static void write_last_bytes(struct uart *uart)
{
    struct pollfd entry = {.fd = uart->out.fd, .events = POLLOUT};
    sigset_t broken_pipe, previous;

    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, &previous);
    for (flush_output(uart); uart->output_length; flush_output(uart)) {
        int timeout_ms = deadline_poll_ms(uart->blocked_ns + STALL_NS);

        if (!timeout_ms)
            break;
        (void)poll(&entry, 1, timeout_ms);
    }
    if (!sigismember(&previous, SIGPIPE))
        sigtimedwait(&broken_pipe, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

void uart_destroy(struct uart *uart)
{
    if (!uart)
        return;
    if (uart->output_length)
        write_last_bytes(uart);
    loop_watch(uart->env->loop, &uart->in_watch, 0);
    loop_watch(uart->env->loop, &uart->out_watch, 0);
    loop_watch(uart->env->loop, &uart->timer, 0);
    close_fd(&uart->in.fd);
    close_fd(&uart->out.fd);
    close_fd(&uart->timer.fd);
    free(uart->output);
    free(uart);
}
