/* The source opens every connection, at first and after each break. */
#include "vmm/base/util.h"
#include "vmm/migrate/outgoing.h"
#include "vmm/migrate/peer.h"

#define FIRST_REST_MS 10
#define MAX_DOUBLINGS 6

static int shake_hands(struct link *link, struct vmm_error *err)
{
    int ret;

    while ((ret = link_handshake(link, err)) == -EAGAIN) {
        ret = link_await_input(link, link->timeout_ms, err);
        if (ret)
            break;
    }
    return ret;
}

/* A target tells a stranger nothing, so the cause can only be guessed. */
static int explain_silence(const struct side *side, int ret, struct vmm_error *err)
{
    if (ret == -EINTR)
        return ret;

    struct vmm_error cause = *err;

    /* One that objects to a key hangs up. */
    if (ret == -ETIMEDOUT)
        return error_set(err, ret,
                         "no handshake with %s: %s; is it a 'vmm receive'? If so, it is stopped or "
                         "cannot take connections, and its log says why",
                         side->address.text, cause.message);
    return error_set(err, ret, "no handshake with %s: %s; is it a 'vmm receive' %s?",
                     side->address.text, cause.message,
                     side->key ? "with the same key" : "without a key");
}

static int greet(struct outgoing *out, struct link *link, struct message *greeting,
                 struct vmm_error *err)
{
    int ret = shake_hands(link, err);

    if (!ret)
        ret = wire_send(link, greeting, err);
    if (!ret)
        ret = wire_receive(link, greeting, err);
    if (ret)
        return explain_silence(&out->side, ret, err);
    if (greeting->type == MESSAGE_ABORT)
        return error_set(err, ECONNREFUSED, "the target at %s refused: %s", out->side.address.text,
                         greeting->reason);
    return greeting->type == MESSAGE_WELCOME ? side_check_greeting(&greeting->greeting, false, err)
                                             : wire_unexpected(greeting, err);
}

static int dial(struct outgoing *out, enum link_role role, unsigned index, struct link **link,
                struct greeting *welcome, struct vmm_error *err)
{
    struct side *side = &out->side;
    struct session *session = &side->session;
    struct message message = side_greeting(side, MESSAGE_HELLO);
    int fd = address_connect(&side->address, session->wake_fd, session->timeout_ms, err);
    int ret = fd < 0 ? fd : link_create(fd, side->key, false, link, err);

    if (ret)
        return ret;
    session_adopt(session, *link);
    if (!side->session.control && !side->epoch && !link_is_to_own_user(*link))
        message.greeting.features = side->features &= ~WIRE_FEATURE_SHARE;
    message.greeting.role = role;
    message.greeting.index = index;
    ret = greet(out, *link, &message, err);
    if (ret)
        link_close(link);
    else
        *welcome = message.greeting;
    return ret;
}

int dial_control(struct outgoing *out, struct vmm_error *err)
{
    struct side *side = &out->side;
    struct greeting welcome;
    struct link *link;
    int ret;

    side->address.resolved_bytes = 0;
    ret = dial(out, LINK_CONTROL, 0, &link, &welcome, err);
    if (ret)
        return ret;
    if (!side->epoch) {
        if (welcome.timeout_ms)
            side->session.timeout_ms = (int)welcome.timeout_ms;
        side->peer_fd = peer_watch(link, &welcome.process);
        side->session.fast = socket_is_local(link->fd) && !out->bandwidth_bytes;
        side->features &= welcome.features;
        out->target_limit_bytes = welcome.memory_limit_bytes;
        if (side->features & WIRE_FEATURE_SHARE)
            ret = link_send_fd(link, pager_share(out->memory->pager), err);
    }
    if (ret)
        link_close(&link);
    return ret ? ret : session_open(&side->session, link, err);
}

static int dial_each(struct outgoing *out, enum link_role role, unsigned count,
                     struct vmm_error *err)
{
    struct greeting welcome;
    struct link *link;
    int ret = 0;

    for (unsigned index = 0; !ret && index < count; index++) {
        ret = dial(out, role, index, &link, &welcome, err);
        if (!ret)
            ret = push_add(out->push, role, link, err);
    }
    return ret;
}

int dial_workers(struct outgoing *out, struct vmm_error *err)
{
    struct push_config config = {
        .session = &out->side.session,
        .memory = out->memory,
        .pending = out->pending,
        .bandwidth_bytes = out->bandwidth_bytes,
        .with_heat = out->side.features & WIRE_FEATURE_HEAT,
        .whole_blocks = out->acceptance.whole_blocks,
        .disks = &out->side.disks,
    };
    int ret = push_create(&config, &out->push, err);

    if (!ret && out->state_sent)
        push_allow_demands(out->push);
    if (!ret)
        ret = dial_each(out, LINK_DEMAND, out->acceptance.demand_links, err);
    if (!ret)
        ret = dial_each(out, LINK_BULK, out->bulk_links, err);
    return ret ? session_break(&out->side.session, err) : 0;
}

void dial_hang_up(struct outgoing *out)
{
    session_close(&out->side.session);
    push_destroy(out->push);
    out->push = NULL;
    session_mend(&out->side.session);
}

void dial_rest(struct outgoing *out, unsigned attempt)
{
    struct side *side = &out->side;
    struct pollfd fds[] = {{.fd = side->session.wake_fd, .events = POLLIN},
                           {.fd = side->peer_fd, .events = POLLIN}};

    if (attempt && !side->stopping)
        poll(fds, ARRAY_SIZE(fds), FIRST_REST_MS << min_u64(attempt - 1, MAX_DOUBLINGS));
    /* Whatever interrupted it is seen below, or by the caller's next check. */
    session_mend(&side->session);
    side->epoch++;
    pthread_mutex_lock(&out->lock);
    if (out->has_new_address)
        side->address = out->new_address;
    out->has_new_address = false;
    pthread_mutex_unlock(&out->lock);
}

int dial_receive(struct outgoing *out, int other_fd, uint64_t deadline_ns, struct message *message,
                 struct vmm_error *err)
{
    struct pollfd fds[3] = {{.fd = other_fd, .events = POLLIN}};
    int ret = session_receive(&out->side.session, fds, 1, deadline_ns, message, err);

    if (ret || message->type != MESSAGE_ABORT)
        return ret;
    out->target_left = true;
    return error_set(err, EREMOTEIO, "%s", message->reason);
}

int dial_expect(struct outgoing *out, enum message_type type, struct message *message,
                struct vmm_error *err)
{
    int ret;

    do
        ret = dial_receive(out, -1, DEADLINE_NEVER, message, err);
    while (!ret && message->type == MESSAGE_NONE);
    return ret || message->type == type ? ret : wire_unexpected(message, err);
}
