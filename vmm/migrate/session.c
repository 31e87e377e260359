#include "vmm/migrate/session.h"

#include "vmm/base/util.h"

#define PULSES_PER_TIMEOUT 4
#define PARTING_MS         100

/* Between the two, a link stays what it was. At the lower, 2 MiB take 10 ms. */
#define FAST_BYTES_PER_SEC (400 * MIB)
#define SLOW_BYTES_PER_SEC (200 * MIB)
#define SAMPLE_NS          (30 * NS_PER_MS)

int session_init(struct session *session, const struct spawner *spawner, struct vmm_error *err)
{
    *session = (struct session){
        .spawner = spawner,
        .timeout_ms = SESSION_DEFAULT_TIMEOUT_MS,
        .send_lock = PTHREAD_MUTEX_INITIALIZER,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .wake_fd = event_create(),
    };
    return session->wake_fd < 0 ? error_code(err, session->wake_fd, "cannot make an eventfd") : 0;
}

void session_destroy(struct session *session)
{
    session_close(session);
    close_fd(&session->wake_fd);
}

void session_adopt(struct session *session, struct link *link)
{
    link->wake_fd = session->wake_fd;
    link->timeout_ms = session->timeout_ms;
    link->bytes = &session->bytes;
}

int session_pulse_ms(const struct session *session)
{
    return session->timeout_ms / PULSES_PER_TIMEOUT;
}

static void keep_pulse(void *opaque)
{
    struct session *session = opaque;
    struct pollfd wake = {.fd = session->wake_fd, .events = POLLIN};
    struct vmm_error error;

    while (poll(&wake, 1, session_pulse_ms(session)) <= 0 &&
           !session_send(session, &(struct message){.type = MESSAGE_PING}, &error))
        continue;
}

int session_open(struct session *session, struct link *control, struct vmm_error *err)
{
    session_adopt(session, control);
    session->control = control;
    session->heard_ns = monotonic_ns();
    return thread_start(&session->pulse, session->spawner, THREAD_PAGER, "vmm-pulse", keep_pulse,
                        session, err);
}

int session_break(struct session *session, struct vmm_error *cause)
{
    pthread_mutex_lock(&session->lock);
    if (session->broken) {
        *cause = session->cause;
    } else {
        session->cause = *cause;
        session->broken = true;
        event_signal(session->wake_fd);
    }
    pthread_mutex_unlock(&session->lock);
    return error_negative(cause->code);
}

void session_interrupt(struct session *session)
{
    struct vmm_error cause;

    error_write(&cause, -EINTR, "the connection was given up");
    session_break(session, &cause);
}

static void stop_pulse(struct session *session)
{
    session_interrupt(session);
    thread_join(&session->pulse);
}

void session_close(struct session *session)
{
    stop_pulse(session);
    link_close(&session->control);
}

void session_mend(struct session *session)
{
    pthread_mutex_lock(&session->lock);
    event_drain(session->wake_fd);
    session->broken = false;
    pthread_mutex_unlock(&session->lock);
}

int session_send(struct session *session, const struct message *message, struct vmm_error *err)
{
    int ret;

    pthread_mutex_lock(&session->send_lock);
    ret = session->broken ? error_copy(err, &session->cause)
                          : wire_send(session->control, message, err);
    if (ret)
        ret = session_break(session, err);
    pthread_mutex_unlock(&session->send_lock);
    return ret;
}

/* 1 if there is input on the control connection, and 0 if the caller has something else to do. */
static int await_control(struct session *session, struct pollfd *fds, size_t count,
                         uint64_t deadline_ns, struct vmm_error *err)
{
    uint64_t silent_ns = session->heard_ns + (uint64_t)session->timeout_ms * NS_PER_MS;
    bool buffered = link_buffered(session->control);

    fds[count] = (struct pollfd){.fd = session->control->fd, .events = POLLIN};
    fds[count + 1] = (struct pollfd){.fd = session->wake_fd, .events = POLLIN};
    if (poll(fds, count + 2, buffered ? 0 : deadline_poll_ms(min_u64(deadline_ns, silent_ns))) < 0)
        return 0;
    /* A message comes first, as the peer may have closed the other connections after sending it. */
    if (buffered || fds[count].revents)
        return 1;
    if (session->broken)
        return error_copy(err, &session->cause);
    /* Only after a look at the socket: it may be we who have been away. */
    if (monotonic_ns() >= silent_ns)
        return error_set(err, ETIMEDOUT, "the link was silent for %d ms", session->timeout_ms);
    return 0;
}

int session_receive(struct session *session, struct pollfd *others, size_t count,
                    uint64_t deadline_ns, struct message *message, struct vmm_error *err)
{
    int ret = await_control(session, others, count, deadline_ns, err);

    message->type = MESSAGE_NONE;
    if (ret > 0) {
        ret = wire_receive(session->control, message, err);
        session->heard_ns = monotonic_ns();
    }
    if (ret || message->type == MESSAGE_PING)
        message->type = MESSAGE_NONE;
    return ret ? session_break(session, err) : 0;
}

static struct link *control_for_parting(struct session *session)
{
    stop_pulse(session);
    if (session->control) {
        session->control->wake_fd = -1;
        session->control->timeout_ms = PARTING_MS;
    }
    return session->control;
}

bool session_part(struct session *session, const struct message *message)
{
    struct link *control = control_for_parting(session);

    return control && !wire_send(control, message, NULL);
}

bool session_hear_abort(struct session *session, struct message *message)
{
    struct link *control = control_for_parting(session);
    uint64_t deadline_ns = deadline_after_ms(PARTING_MS);

    while (control && monotonic_ns() < deadline_ns && !wire_receive(control, message, NULL))
        if (message->type == MESSAGE_ABORT)
            return true;
    return false;
}

void session_start_measuring(struct session *session)
{
    session->sample_bytes = session->bytes;
    session->sample_ns = monotonic_ns();
}

bool session_measure(struct session *session)
{
    uint64_t since_ns = session->sample_ns, now_ns = monotonic_ns();

    if (now_ns >= since_ns + SAMPLE_NS &&
        atomic_compare_exchange_strong(&session->sample_ns, &since_ns, now_ns)) {
        uint64_t bytes = session->bytes, before = atomic_exchange(&session->sample_bytes, bytes);
        double rate = (double)(bytes - before) * NS_PER_SEC / (double)(now_ns - since_ns);

        session->bytes_per_sec = (uint64_t)rate;
        session->fast = rate > (session->fast ? SLOW_BYTES_PER_SEC : FAST_BYTES_PER_SEC);
    }
    return session->fast;
}
