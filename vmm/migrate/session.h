/*
 * The connections between a source and a target. They live and die together: whoever finds one
 * broken breaks the session, which wakes every thread that waits on any of them. The coordinator,
 * a control thread, then closes them all and may open the next set.
 */
#pragma once

#include <poll.h>

#include "vmm/base/thread.h"
#include "vmm/migrate/wire.h"

#define SESSION_DEFAULT_TIMEOUT_MS 10000

struct session {
    const struct spawner *spawner;
    int timeout_ms;
    struct link *control;
    struct thread pulse; /* keeps the control connection from falling silent */
    pthread_mutex_t send_lock;
    uint64_t heard_ns;

    pthread_mutex_t lock; /* for breaking and mending */
    atomic_bool broken;
    struct vmm_error cause; /* the first; read it once `broken` is set */
    int wake_fd;            /* readable while broken */

    _Atomic uint64_t bytes; /* over all connections there have been */
    _Atomic uint64_t disk_bytes;
    _Atomic uint64_t sample_ns, sample_bytes;
    _Atomic uint64_t bytes_per_sec; /* 0 until measured */
    atomic_bool fast;
};

/* Even if it fails, session_destroy() may follow. */
int session_init(struct session *session, const struct spawner *spawner, struct vmm_error *err);
void session_destroy(struct session *session);

/* Gives a link the session's timeout and fate. The caller still closes it. */
void session_adopt(struct session *session, struct link *link);

/* Takes the control connection, after the greetings. */
int session_open(struct session *session, struct link *control, struct vmm_error *err);

/* Breaks the session and closes the control connection. */
void session_close(struct session *session);

/* Once no thread uses the old connections: makes a closed session ready to be opened again. */
void session_mend(struct session *session);

/* Any thread; never blocks. Returns the first cause's code, and puts that cause in `cause`. */
int session_break(struct session *session, struct vmm_error *cause);

/* The same without a cause worth telling. */
void session_interrupt(struct session *session);

/* How often something must be sent, so that the peer does not take the link for silent. */
int session_pulse_ms(const struct session *session);

/* On the control connection. A failure breaks the session. */
int session_send(struct session *session, const struct message *message, struct vmm_error *err);

/*
 * Waits for a message on the control connection, or gives MESSAGE_NONE at the deadline or when one
 * of `others` is ready. `others` has room for two more. A failure, silence too, breaks the session.
 */
int session_receive(struct session *session, struct pollfd *others, size_t count,
                    uint64_t deadline_ns, struct message *message, struct vmm_error *err);

/* Breaks the session, and makes one brief attempt to send a last message. */
bool session_part(struct session *session, const struct message *message);

/* Breaks the session, and looks briefly for an ABORT that says why the peer has gone. */
bool session_hear_abort(struct session *session, struct message *message);

/* Any thread. Starts measuring the link's speed afresh, when pages are about to flow. */
void session_start_measuring(struct session *session);

/* Any thread, while pages flow: updates `fast`, which says that a huge page crosses in no time. */
bool session_measure(struct session *session);
