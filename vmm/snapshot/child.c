/* A child's side of a fork; see fork.h. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/file.h"
#include "vmm/base/host.h"
#include "vmm/common/unix_socket.h"
#include "vmm/snapshot/fork.h"
#include "vmm/snapshot/snapshot.h"

/* Shared by the child's memory and disks. */
struct parent {
    struct page_checker checker;
    atomic_uint references;
    pthread_mutex_t lock; /* held for a whole exchange */
    int socket, memory_fd;
    struct fork_message first;
    const uint64_t *ready, *held;
};

struct inherited_disk {
    struct volume volume;
    struct parent *parent;
    uint64_t first;
};

static void parent_put(struct parent *parent)
{
    if (--parent->references)
        return;
    if (parent->ready)
        munmap((void *)parent->ready, fork_maps_bytes(&parent->first));
    close_fd(&parent->socket);
    close_fd(&parent->memory_fd);
    free(parent);
}

static bool is_ready(const struct parent *parent, uint64_t page)
{
    uint64_t chunk = page / parent->first.chunk_pages;

    return __atomic_load_n(&parent->ready[chunk / 64], __ATOMIC_ACQUIRE) >> chunk % 64 & 1;
}

static int await_pages(struct parent *parent, uint64_t first, uint64_t count, struct vmm_error *err)
{
    for (uint64_t page = align_down(first, parent->first.chunk_pages); page < first + count;
         page += parent->first.chunk_pages) {
        char done;

        if (is_ready(parent, page))
            continue;
        pthread_mutex_lock(&parent->lock);
        if (send(parent->socket, &page, sizeof(page), MSG_NOSIGNAL) == sizeof(page))
            TEMP_FAILURE_RETRY(recv(parent->socket, &done, 1, 0));
        pthread_mutex_unlock(&parent->lock);
        if (!is_ready(parent, page))
            return error_set(err, EOWNERDEAD,
                             "the parent ended, or gave the fork up, before it had copied all");
    }
    return 0;
}

static int await_memory(struct page_checker *checker, uint64_t first, uint64_t count,
                        struct vmm_error *err)
{
    return await_pages(CONTAINER_OF(checker, struct parent, checker), first, count, err);
}

static void release_memory(struct page_checker *checker)
{
    parent_put(CONTAINER_OF(checker, struct parent, checker));
}

static int find(struct volume *volume, uint64_t offset, enum effort effort, struct piece *piece,
                struct vmm_error *err)
{
    struct inherited_disk *disk = CONTAINER_OF(volume, struct inherited_disk, volume);
    struct parent *parent = disk->parent;
    uint64_t size = host_page_bytes(), start = disk->first * size + offset, page = start / size;
    uint64_t end = min_u64(align_up(page + 1, parent->first.chunk_pages),
                           div_round_up(start + piece->length, size));
    int ret =
        effort == FIND_NOW && !is_ready(parent, page) ? -EAGAIN : await_pages(parent, page, 1, err);
    bool held = bitmap_test(parent->held, page);

    piece->kind = PIECE_BELOW;
    piece->length =
        min_u64(piece->length, bitmap_find(parent->held, page, end, !held) * size - start);
    if (held)
        volume_file_piece(start, effort, piece);
    return ret;
}

static void release_disk(struct volume *volume)
{
    parent_put(CONTAINER_OF(volume, struct inherited_disk, volume)->parent);
}

/* `*fd` is -1 unless a descriptor came. */
static int hear(struct parent *parent, enum fork_message_kind lowest,
                enum fork_message_kind highest, struct fork_message *message, int *fd,
                struct vmm_error *err)
{
    *fd = -1;

    ssize_t got =
        TEMP_FAILURE_RETRY(socket_receive_fd(parent->socket, message, sizeof(*message), fd));

    if (got <= 0)
        return error_set(err, ECONNRESET, "the parent gave the fork up");
    if (got != sizeof(*message) || message->magic != FORK_MAGIC || message->kind < lowest ||
        message->kind > highest)
        return error_set(err, EPROTO, "the parent is not a vmm that this one can be forked from");
    return 0;
}

static int read_state(struct parent *parent, const struct fork_message *message,
                      struct state **state, struct vmm_error *err)
{
    void *data = message->length <= STATE_MAX_BYTES ? malloc(message->length + 1) : NULL;
    int ret =
        data ? pread_exact(parent->memory_fd, data, message->length, message->offset) : -ENOMEM;

    ret = ret ? error_code(err, ret, "cannot read the parent's state")
              : state_parse(data, message->length, state, err);
    free(data);
    return ret;
}

static int inherit_disk(struct parent *parent, const struct placed_disk *placed, int blocks_fd,
                        struct vmm_error *err)
{
    static const struct volume_ops ops = {.find = find, .close = release_disk};
    struct inherited_disk *disk =
        volume_new(sizeof(*disk), &ops, fcntl(blocks_fd, F_DUPFD_CLOEXEC, 0), placed->size_bytes);
    struct fork_message message;
    char path[32];
    int fd, ret;

    if (!disk)
        return error_no_memory(err);
    disk->parent = parent;
    disk->first = placed->first;
    parent->references++;
    disk_fill_from(placed->disk, &disk->volume, NULL);
    ret = hear(parent, FORK_NO_BASE, FORK_QCOW2_BASE, &message, &fd, err);
    /* Opened again, since a lock belongs to the open file. */
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    if (!ret && message.kind != FORK_NO_BASE)
        ret = volume_open(path, (enum vmm_disk_format)(message.kind - FORK_RAW_BASE), true,
                          &disk->volume.below, err);
    close_fd(&fd);
    return ret;
}

static int inherit_disks(struct parent *parent, struct machine *machine, struct vmm_error *err)
{
    struct fork_message message;
    struct disk_set disks;
    int blocks_fd = -1, ret = machine_list_disks(machine, DISKS_ARRIVING, &disks, err);

    if (!ret && disks.end != parent->first.pages)
        ret = error_set(err, EPROTO, "the parent's disks are not those of its VM");
    if (!ret && disks.count)
        ret = hear(parent, FORK_BLOCKS, FORK_BLOCKS, &message, &blocks_fd, err);
    for (unsigned i = 0; !ret && i < disks.count; i++)
        ret = inherit_disk(parent, &disks.list[i], blocks_fd, err);
    disk_set_release(&disks);
    close_fd(&blocks_fd);
    return ret;
}

static int map_maps(struct parent *parent, const struct guest_memory *memory, struct vmm_error *err)
{
    const struct fork_message *first = &parent->first;

    if (first->memory_bytes != memory->size_bytes || !first->chunk_pages ||
        first->pages < memory->layout.pages || first->pages > DISK_SET_MAX_BYTES ||
        first->chunk_pages > DISK_SET_ALIGNMENT ||
        lseek(parent->memory_fd, 0, SEEK_END) <
            (off_t)(first->memory_bytes + fork_maps_bytes(first)))
        return error_set(err, EPROTO, "the parent's memory is not that of its VM");

    void *maps = mmap(NULL, fork_maps_bytes(first), PROT_READ, MAP_SHARED, parent->memory_fd,
                      (off_t)first->memory_bytes);

    if (maps == MAP_FAILED)
        return error_errno(err, "cannot map the parent's memory");
    parent->ready = maps;
    parent->held = parent->ready + fork_ready_words(first);
    return 0;
}

static int assemble(struct parent *parent, struct machine *machine, struct vmm_error *err)
{
    struct state *shape = NULL;
    int ret = hear(parent, FORK_SHAPE, FORK_SHAPE, &parent->first, &parent->memory_fd, err);

    if (!ret && !(ret = read_state(parent, &parent->first, &shape, err)) &&
        !(ret = machine_assemble(machine, shape, err)) &&
        !(ret = state_check_all_read(shape, err)) &&
        !(ret = map_maps(parent, machine_memory(machine), err)))
        ret = inherit_disks(parent, machine, err);
    state_free(shape);
    return ret;
}

/* A child that cannot trap its guest's accesses has to wait for all of memory first. */
static int load(struct parent *parent, struct machine *machine, bool traps, struct vmm_error *err)
{
    struct guest_memory *memory = machine_memory(machine);
    struct fork_message message;
    struct state *state = NULL;
    int fd, ret;

    parent->references += traps;
    ret = pager_map_file(memory->pager, parent->memory_fd, 0, traps ? &parent->checker : NULL, err);
    if (ret)
        return ret;
    ret = hear(parent, FORK_STATE, FORK_STATE, &message, &fd, err);
    close_fd(&fd);
    if (!ret && !(ret = read_state(parent, &message, &state, err)) &&
        !(ret = traps ? 0 : await_pages(parent, 0, memory->layout.pages, err)))
        ret = machine_load(machine, state, WAKE_RESTORED, err);
    state_free(state);
    return ret;
}

int child_start(struct machine *machine, int socket, struct vmm_error *err)
{
    bool traps = !machine_require(machine, CAN_MAP | CAN_WATCH, NULL);
    int ret = traps ? 0 : machine_require(machine, CAN_MAP, err);
    struct parent *parent;
    struct vmm_error error;

    if (ret || (ret = machine_reserve(machine, false, err)))
        return ret;
    parent = malloc(sizeof(*parent));
    if (!parent)
        return error_no_memory(err);
    *parent = (struct parent){{.await = await_memory, .release = release_memory},
                              1,
                              PTHREAD_MUTEX_INITIALIZER,
                              fcntl(socket, F_DUPFD_CLOEXEC, 0),
                              .memory_fd = -1};
    fcntl(parent->socket, F_SETFL, 0);
    machine_disinherit(machine);
    if (assemble(parent, machine, &error) || load(parent, machine, traps, &error) ||
        machine_start(machine, false, &error)) {
        machine_fail(machine, &error);
        machine_wait(machine, 0, NULL, &error);
        ret = error_copy(err, &error);
    }
    parent_put(parent);
    return ret;
}
