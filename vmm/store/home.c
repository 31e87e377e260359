/*
 * Keeps a VM's lease for its monitor. The head has a holder and perhaps a taker, who waits for the
 * VM to migrate. Each of the two renews its own beat, and may run the guest for most of a lease
 * from the moment before it did. Only the migration decides between them. Anyone else steps in for
 * one of them only after seeing its beat stand still for a whole lease.
 */
#include <poll.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/host.h"
#include "vmm/base/util.h"
#include "vmm/store/head.h"
#include "vmm/store/verbs.h"

#define RENEWALS      4  /* in a lease */
#define LOOKS         40 /* the same, while waiting */
#define USABLE_FIFTHS 4  /* the rest allows for clocks that run at different rates */
#define MAX_SESSIONS  8

enum role {
    OUTSIDER,
    TAKER,
    HOLDER
};

struct home {
    struct store *store;
    int link;
    uint64_t id;
    enum role role;
    bool asked, listening, arrived; /* the steps of a taker */
    struct store_taker call;
    struct vigil holder, taker;
    uint64_t told_taker;

    /* What the latest look has found and done. */
    struct head head;
    enum role outcome;
    uint64_t renewed_ns;

    struct session {
        struct store *store;
        int fd;
        bool saves;
        atomic_bool over;
        pthread_t thread;
    } sessions[MAX_SESSIONS];
};

static enum role role_in(const struct home *home, const struct head *head)
{
    return head->holder.id == home->id ? HOLDER : head->taker.id == home->id ? TAKER : OUTSIDER;
}

static int decide(struct head *head, void *opaque, struct vmm_error *err)
{
    struct home *home = opaque;
    struct member self = {home->id, 0, home->store->lease_ms};
    bool no_holder = vigil_finds_gone(&home->holder, &head->holder);
    bool no_taker = vigil_finds_gone(&home->taker, &head->taker);
    enum role role = role_in(home, head);

    if (role == OUTSIDER && home->role != OUTSIDER)
        return error_set(err, EOWNERDEAD,
                         "the lease has run out, and another host has taken the VM over");
    if (role == TAKER ? no_holder || home->arrived : role == OUTSIDER && no_holder && no_taker) {
        head->holder = self;
        head->epoch++;
        role = HOLDER;
        no_taker = true;
    } else if (role == OUTSIDER && home->listening && no_taker) {
        head->taker = self;
        head->call = home->call;
        role = TAKER;
    }
    if (role == HOLDER && no_taker) {
        head->taker = (struct member){0};
        head->call = (struct store_taker){0};
    }
    head->holder.beat += role == HOLDER;
    head->taker.beat += role == TAKER;
    home->head = *head;
    home->outcome = role;
    home->renewed_ns = boottime_ns();
    return role == OUTSIDER ? HEAD_AS_IS : 0;
}

static void say(const struct home *home, enum store_kind kind, uint64_t first, uint64_t count)
{
    store_send(home->link, (struct store_message){kind, first, count, 0}, NULL);
}

static void tell_outcome(struct home *home)
{
    const struct head *head = &home->head;
    const char *own = home->store->bucket->own_address;

    if (home->outcome == OUTSIDER && head->holder.id && home->holder.has_moved && !home->asked) {
        home->asked = true;
        store_send(home->link,
                   (struct store_message){STORE_START, START_RECEIVE, 0, own ? strlen(own) : 0},
                   own);
    }
    if (home->outcome != OUTSIDER)
        say(home, STORE_LEASE,
            home->renewed_ns + home->store->lease_ms * NS_PER_MS * USABLE_FIFTHS / 5, home->id);
    if (home->outcome == HOLDER && home->role != HOLDER)
        say(home, STORE_START, id_is_set(&head->manifest) ? START_RESTORE : START_BOOT, 0);
    home->role = home->outcome;
    if (home->role != HOLDER)
        return;
    if (home->told_taker && home->told_taker != head->taker.id)
        say(home, STORE_TAKER_GONE, 0, 0);
    if ((home->told_taker = head->taker.id))
        store_send(home->link,
                   (struct store_message){STORE_TAKER, head->taker.id, 0, sizeof(head->call)},
                   &head->call);
}

static void *serve_session(void *opaque)
{
    struct session *session = opaque;

    (session->saves ? serve_save : serve_restore)(session->store, session->fd);
    shutdown(session->fd, SHUT_RDWR);
    session->over = true;
    return NULL;
}

static void start_session(struct home *home, bool saves, int fd)
{
    for (struct session *each = home->sessions; each < home->sessions + MAX_SESSIONS; each++) {
        if (each->store && !each->over)
            continue;
        if (each->store && !pthread_join(each->thread, NULL))
            close(each->fd);
        *each = (struct session){.store = home->store, .fd = fd, .saves = saves};
        if (!pthread_create(&each->thread, NULL, serve_session, each))
            return;
        each->store = NULL;
    }
    close(fd);
}

/* Returns false once the monitor has ended. */
static bool listen_until(struct home *home, uint64_t deadline_ns)
{
    struct store_message message;
    struct vmm_error ignored;

    while (poll(&(struct pollfd){home->link, POLLIN, 0}, 1, deadline_poll_ms(deadline_ns))) {
        int fd = -1;

        if (store_receive(home->link, &message, &fd, &ignored))
            return false;
        if (fd >= 0) {
            start_session(home, message.kind == STORE_SAVE, fd);
            continue;
        }
        home->arrived |= message.kind == STORE_ARRIVED;
        home->listening |= message.kind == STORE_LISTENING;
        return message.kind != STORE_LISTENING ||
               !store_take(home->link, &home->call, sizeof(home->call));
    }
    return true;
}

static int leave(struct head *head, void *opaque, struct vmm_error *err)
{
    enum role role = role_in(opaque, head);

    (void)err;
    if (role == OUTSIDER)
        return HEAD_AS_IS;
    *(role == HOLDER ? &head->holder : &head->taker) = (struct member){0};
    if (role == TAKER)
        head->call = (struct store_taker){0};
    return 0;
}

int serve_home(struct store *store, int link)
{
    static struct home home; /* a session may outlast this call */
    uint64_t period_ms = store->lease_ms / RENEWALS, due_ns = 0;
    struct vmm_error error;
    int ret = store_check_conditions(store, &error);

    home = (struct home){.store = store, .link = link, .id = host_nonce() | 1};
    patience = (struct patience){.total_ms = period_ms, .request_ms = period_ms};
    while (!ret && listen_until(&home, due_ns)) {
        uint64_t start_ns = monotonic_ns();
        int renewed = head_update(store, store->name, decide, &home, &error);

        /* A guest that is here waits out any trouble, which may yet be mended. */
        if (!renewed)
            tell_outcome(&home);
        else if (renewed == -EOWNERDEAD || (home.role == OUTSIDER && renewed != -EAGAIN))
            ret = renewed;
        else
            store_send_text(link, STORE_NOTE, 0, error.message);
        due_ns = start_ns + NS_PER_MS * (home.role == HOLDER && !renewed ? period_ms
                                                                         : store->lease_ms / LOOKS);
    }
    if (ret)
        store_send_text(link, STORE_FAILED, ret, error.message);
    /* The guest has stopped for good once the monitor has let go of the link. */
    while (ret && listen_until(&home, DEADLINE_NEVER))
        continue;
    if (!ret)
        head_update(store, store->name, leave, &home, NULL);
    for (struct session *each = home.sessions; each < home.sessions + MAX_SESSIONS; each++) {
        struct timespec deadline = {time(NULL) + 2, 0};

        if (each->store && !shutdown(each->fd, SHUT_RDWR))
            pthread_timedjoin_np(each->thread, NULL, &deadline);
    }
    return ret;
}
