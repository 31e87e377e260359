/* The parent's side of a fork. */
#include "vmm/snapshot/fork.h"

#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/file.h"
#include "vmm/base/host.h"
#include "vmm/common/unix_socket.h"
#include "vmm/snapshot/instant.h"
#include "vmm/snapshot/snapshot.h"

struct fork {
    struct instant instant;
    struct fork_message message;
    int memory_fd, blocks_fd;
    uint64_t *ready, *held; /* mapped from the file */
    uint64_t file_bytes;
    _Atomic uint64_t bytes;

    pthread_mutex_t lock;
    pthread_cond_t copied;
    uint64_t *begun; /* by chunk */
    bool failed;
    struct vmm_error error;

    atomic_bool born; /* the children run, so they must get the rest even if the parent ends */
    struct thread server;
    size_t count;
    struct pollfd fds[]; /* each child's socket, and then an event that stops the server */
};

static int store(struct fork *fork, uint64_t first, uint64_t count, const uint8_t *data,
                 struct vmm_error *err)
{
    uint64_t size = host_page_bytes();
    bool memory = first * size < fork->message.memory_bytes;
    int ret =
        pwrite_all(memory ? fork->memory_fd : fork->blocks_fd, data, count * size, first * size);

    fork->bytes += count * size;
    return ret ? error_code(err, ret, "cannot copy the %s for the children",
                            memory ? "memory" : "disks under --disk-dir")
               : 0;
}

/* Zeros stay holes. */
static int save(struct page_sink *sink, uint64_t first, uint64_t count, const uint8_t *data,
                struct vmm_error *err)
{
    struct fork *fork = CONTAINER_OF(sink, struct fork, instant.sink);
    size_t size = host_page_bytes();
    int ret = 0;

    for (uint64_t i = 0, end; data && !ret && i < count; i = end + 1) {
        for (end = i; end < count && !is_all_zero(data + end * size, size);)
            end++;
        ret = end > i ? store(fork, first + i, end - i, data + i * size, err) : 0;
    }
    if (first * size >= fork->message.memory_bytes)
        bitmap_set(fork->held, first, count);
    return ret;
}

/* Whoever comes first copies a chunk, and anyone else waits for that. */
static int copy(struct instant *instant, uint64_t first, unsigned lane, struct vmm_error *err)
{
    struct fork *fork = CONTAINER_OF(instant, struct fork, instant);
    uint64_t chunk = first / instant->chunk_pages;
    struct vmm_error error;
    int ret = 0;

    pthread_mutex_lock(&fork->lock);
    if (!bitmap_test(fork->begun, chunk)) {
        bitmap_set(fork->begun, chunk, 1);
        pthread_mutex_unlock(&fork->lock);
        ret = instant_copy_chunk(instant, first, lane, &error);
        pthread_mutex_lock(&fork->lock);
        if (!ret)
            bitmap_set(fork->ready, chunk, 1);
        else if (!fork->failed)
            fork->error = error;
        fork->failed |= ret != 0;
        pthread_cond_broadcast(&fork->copied);
    }
    while (!fork->failed && !bitmap_test(fork->ready, chunk))
        pthread_cond_wait(&fork->copied, &fork->lock);
    ret = fork->failed ? error_copy(err, &fork->error) : 0;
    pthread_mutex_unlock(&fork->lock);
    return ret;
}

static bool answer(struct fork *fork, int fd)
{
    uint64_t page;

    return recv(fd, &page, sizeof(page), MSG_DONTWAIT) == sizeof(page) &&
           page < fork->message.pages &&
           !copy(&fork->instant, align_down(page, fork->instant.chunk_pages), SPARE_LANE, NULL) &&
           send(fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) == 1;
}

static void serve(void *opaque)
{
    struct fork *fork = opaque;

    while (!fork->fds[fork->count].revents) {
        if (poll(fork->fds, fork->count + 1, -1) < 0)
            continue;
        for (struct pollfd *child = fork->fds; child < fork->fds + fork->count; child++)
            if (child->revents && !answer(fork, child->fd))
                close_fd(&child->fd);
    }
}

/* A child that has gone, or does not read, is simply left out. Each gets `fd` for reading only. */
static int tell(struct fork *fork, enum fork_message_kind kind, int fd, struct vmm_error *err)
{
    int copy = fd < 0 ? -1 : host_reopen(fd, O_RDONLY), code = EPIPE;
    bool heard = false;

    if (fd >= 0 && copy < 0)
        return error_errno(err, "cannot open a file again for the children, by way of /proc");
    fork->message.kind = kind;
    for (struct pollfd *child = fork->fds; child < fork->fds + fork->count; child++) {
        const struct fork_message *message = &fork->message;

        if (child->fd >= 0 && (copy < 0 ? send(child->fd, message, sizeof(*message), MSG_NOSIGNAL)
                                        : socket_send_fd(child->fd, message, sizeof(*message),
                                                         copy)) != sizeof(*message)) {
            code = errno;
            close_fd(&child->fd);
        }
        heard |= child->fd >= 0;
    }
    close_fd(&copy);
    return heard ? 0 : error_code(err, code, "no child is left to take the VM");
}

static int append_state(struct fork *fork, struct state *state, struct vmm_error *err)
{
    const void *data;
    size_t length;
    int ret = state_encode(state, &data, &length, err);

    if (ret)
        return ret;
    fork->message.offset = fork->file_bytes;
    fork->message.length = length;
    fork->file_bytes += length;
    ret = pwrite_all(fork->memory_fd, data, length, fork->message.offset);
    return ret ? error_code(err, ret, "cannot copy the VM's state") : 0;
}

static int make_files(struct fork *fork, struct vmm_error *err)
{
    struct instant *instant = &fork->instant;
    struct fork_message *message = &fork->message;
    void *maps = MAP_FAILED;

    *message = (struct fork_message){.magic = FORK_MAGIC,
                                     .memory_bytes = machine_memory(instant->machine)->size_bytes,
                                     .pages = instant->disks.end,
                                     .chunk_pages = instant->chunk_pages};
    fork->file_bytes = message->memory_bytes + fork_maps_bytes(message);
    fork->begun = bitmap_new(fork_ready_words(message) * 64);
    fork->memory_fd = memfd_create("vmm-fork", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fork->begun && fork->memory_fd >= 0 && !ftruncate(fork->memory_fd, (off_t)fork->file_bytes))
        maps = mmap(NULL, fork_maps_bytes(message), PROT_READ | PROT_WRITE, MAP_SHARED,
                    fork->memory_fd, (off_t)message->memory_bytes);
    if (maps == MAP_FAILED)
        return error_errno(err, "cannot make the children's memory");
    fork->ready = maps;
    fork->held = fork->ready + fork_ready_words(message);
    if (!instant->disks.count)
        return 0;
    fork->blocks_fd = disk_open_temporary(machine_config(instant->machine)->disk_folder, err);
    if (fork->blocks_fd >= 0 &&
        ftruncate(fork->blocks_fd, (off_t)(message->pages * host_page_bytes())))
        return error_errno(err, "cannot make the children's disks");
    return fork->blocks_fd < 0 ? fork->blocks_fd : 0;
}

/* The children build their VMs while the parent pauses. */
static int tell_shape(struct fork *fork, struct vmm_error *err)
{
    const struct disk_set *disks = &fork->instant.disks;
    int ret = append_state(fork, fork->instant.shape, err);

    if (!ret)
        ret = tell(fork, FORK_SHAPE, fork->memory_fd, err);
    if (!ret && disks->count)
        ret = tell(fork, FORK_BLOCKS, fork->blocks_fd, err);
    for (unsigned i = 0; !ret && i < disks->count; i++) {
        const struct volume *base = disk_base(disks->list[i].disk);

        ret = base ? tell(fork, FORK_RAW_BASE + base->format, base->fd, err)
                   : tell(fork, FORK_NO_BASE, -1, err);
    }
    return ret;
}

static int start_children(struct fork *fork, struct vmm_error *err)
{
    int ret = append_state(fork, fork->instant.state, err);

    fork->born = true;
    if (!ret)
        ret = tell(fork, FORK_STATE, -1, err);
    return ret ? ret
               : thread_start(&fork->server, machine_spawner(fork->instant.machine), THREAD_PAGER,
                              "vmm-children", serve, fork, err);
}

static int run(struct vmm_job *job, void *context, struct vmm_error *err)
{
    struct fork *fork = context;
    struct instant *instant = &fork->instant;
    int ret = machine_list_disks(instant->machine, DISKS_ALL, &instant->disks, err);

    if (!ret && !(ret = instant_prepare(instant, err)) && !(ret = make_files(fork, err)) &&
        !(ret = tell_shape(fork, err)) && !(ret = instant_take(instant, job, err)) &&
        !(ret = start_children(fork, err)))
        ret = instant_copy(instant, err);
    event_signal(fork->fds[fork->count].fd);
    thread_join(&fork->server);
    return instant_end(instant, ret, err);
}

static void abort_fork(void *context)
{
    if (!((struct fork *)context)->born)
        instant_abort(context);
}

static void get_status(void *context, struct vmm_job_status *status)
{
    instant_status(context, status);
    status->bytes = ((struct fork *)context)->bytes;
}

static void destroy(void *context)
{
    struct fork *fork = context;

    instant_free(&fork->instant);
    if (fork->ready)
        munmap(fork->ready, fork_maps_bytes(&fork->message));
    /* So that no child can change what its siblings see. */
    fcntl(fork->memory_fd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE | F_SEAL_SHRINK | F_SEAL_GROW);
    for (size_t i = 0; i <= fork->count; i++)
        close_fd(&fork->fds[i].fd);
    close_fd(&fork->memory_fd);
    close_fd(&fork->blocks_fd);
    free(fork->begun);
    free(fork);
}

int fork_start(struct machine *machine, const struct vmm_fork *options, struct vmm_job **job,
               struct vmm_error *err)
{
    static const struct job_ops ops = {"fork",     run,        instant_cancel,
                                       abort_fork, get_status, destroy};
    struct fork *fork;
    int ret = machine_require_live(machine, err);

    if (ret)
        return ret;
    if (!options->sockets || !options->count || options->count > VMM_MAX_CHILDREN)
        return error_set(err, EINVAL, "a fork makes 1 to %d children", VMM_MAX_CHILDREN);
    fork = calloc(1, sizeof(*fork) + (options->count + 1) * sizeof(*fork->fds));
    if (!fork)
        return error_no_memory(err);
    fork->instant = (struct instant){machine, "fork", {save}, .over_base = true, .copy = copy};
    fork->memory_fd = fork->blocks_fd = -1;
    fork->count = options->count;
    pthread_mutex_init(&fork->lock, NULL);
    pthread_cond_init(&fork->copied, NULL);
    for (size_t i = 0; i <= fork->count; i++) {
        int fd = i < fork->count ? fcntl(options->sockets[i], F_DUPFD_CLOEXEC, 0) : event_create();

        fork->fds[i] = (struct pollfd){fd, POLLIN, 0};
        if (!ret && (fd < 0 || fcntl(fd, F_SETFL, O_NONBLOCK)))
            ret = error_errno(err, "cannot keep a child's socket");
    }
    if (!ret)
        ret = job_start(machine, &ops, fork, job, err);
    if (ret)
        destroy(fork);
    return ret;
}
