#include "vmm/common/store_wire.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/common/unix_socket.h"

#define MAX_ERRNO 4095

static int send_all(int fd, const void *data, size_t length)
{
    for (ssize_t sent; length; data = (const char *)data + sent, length -= (size_t)sent)
        if ((sent = TEMP_FAILURE_RETRY(send(fd, data, length, MSG_NOSIGNAL))) < 0)
            return -EPIPE;
    return 0;
}

int store_send(int fd, struct store_message message, const void *data)
{
    return send_all(fd, &message, sizeof(message)) ? -EPIPE : send_all(fd, data, message.length);
}

int store_send_text(int fd, enum store_kind kind, int code, const char *text)
{
    return store_send(fd, (struct store_message){kind, (uint64_t)-code, 0, strlen(text)}, text);
}

int store_take(int fd, void *data, size_t length)
{
    for (ssize_t got; length; data = (char *)data + got, length -= (size_t)got)
        if ((got = TEMP_FAILURE_RETRY(recv(fd, data, length, MSG_WAITALL))) <= 0)
            return -EPIPE;
    return 0;
}

int store_pass_socket(int fd, enum store_kind kind)
{
    struct store_message message = {.kind = kind};
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return -errno;

    bool sent = socket_send_fd(fd, &message, sizeof(message), ends[1]) == sizeof(message);

    close(ends[1]);
    if (!sent)
        close(ends[0]);
    return sent ? ends[0] : -EPIPE;
}

static int give_up(struct vmm_error *text, int code, const char *why)
{
    snprintf(text->message, sizeof(text->message), "%s", why);
    return text->code = -code;
}

int store_receive(int fd, struct store_message *message, int *passed, struct vmm_error *text)
{
    static const char ended[] = "the link between the monitor and vmm-store has ended";
    ssize_t got =
        passed ? TEMP_FAILURE_RETRY(socket_receive_fd(fd, message, sizeof(*message), passed)) : 0;

    if (got < 0 || store_take(fd, (char *)message + got, sizeof(*message) - (size_t)got))
        return give_up(text, EPIPE, ended);
    if (message->kind != STORE_FAILED && message->kind != STORE_NOTE)
        return 0;
    if (message->length >= sizeof(text->message) || store_take(fd, text->message, message->length))
        return give_up(text, EPIPE, ended);
    text->message[message->length] = '\0';
    if (message->kind == STORE_NOTE)
        return 0;
    return text->code = message->first - 1 < MAX_ERRNO ? -(int)message->first : -EIO;
}
