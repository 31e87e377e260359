#include "vmm/snapshot/pool.h"

#include <stdlib.h>
#include <string.h>

#include "devices/block/disk.h"
#include "vmm/base/file.h"

/* The file grows in place of a search, until this part of it is free. */
#define REUSE_PART 8

int pool_open(struct pool *pool, const char *folder, struct vmm_error *err)
{
    int fd = pool->end ? pool->fd : disk_open_temporary(folder, err);

    if (fd >= 0 && !pool->end)
        *pool = (struct pool){PTHREAD_MUTEX_INITIALIZER, fd, .end = 1};
    return fd < 0 ? fd : 0;
}

void pool_close(struct pool *pool)
{
    if (pool->end)
        close_fd(&pool->fd);
    free(pool->users);
    *pool = (struct pool){0};
}

void pool_count(struct pool *pool, const uint32_t *slots, uint64_t count, int change)
{
    pthread_mutex_lock(&pool->lock);
    for (uint64_t i = 0; i < count; i++)
        if (slots[i])
            pool->free_slots += !(pool->users[slots[i]] += (uint8_t)change);
    pthread_mutex_unlock(&pool->lock);
}

static bool grow(struct pool *pool, uint64_t count)
{
    uint64_t capacity = 2 * (pool->end + count);
    uint8_t *users = pool->end + count <= UINT32_MAX ? realloc(pool->users, capacity) : NULL;

    if (users) {
        pool->users = users;
        pool->capacity = capacity;
    }
    return users;
}

/* The first of up to `*count` free slots in a row, or 0. */
static uint64_t take(struct pool *pool, uint64_t *count)
{
    uint64_t first = pool->end, end;

    if (pool->free_slots * REUSE_PART >= pool->end) {
        for (first = max_u64(pool->next, 1); first >= pool->end || pool->users[first];)
            first = first + 1 < pool->end ? first + 1 : 1;
        for (end = first; end < min_u64(first + *count, pool->end) && !pool->users[end];)
            end++;
        *count = end - first;
        pool->free_slots -= *count;
        pool->next = end;
    } else if (pool->end + *count <= pool->capacity || grow(pool, *count)) {
        pool->end += *count;
    } else {
        return 0;
    }
    memset(pool->users + first, 1, *count);
    return first;
}

int pool_put(struct pool *pool, uint32_t *slots, uint64_t count, const uint8_t *data,
             struct vmm_error *err)
{
    size_t size = host_page_bytes();

    pool_count(pool, slots, count, -1);
    memset(slots, 0, count * sizeof(*slots));
    for (uint64_t i = 0, run; data && i < count; i += max_u64(run, 1)) {
        for (run = 0; i + run < count && !is_all_zero(data + (i + run) * size, size);)
            run++;
        if (!run)
            continue;
        pthread_mutex_lock(&pool->lock);

        uint64_t first = take(pool, &run);

        pthread_mutex_unlock(&pool->lock);
        for (uint64_t n = 0; first && n < run; n++)
            slots[i + n] = (uint32_t)(first + n);

        int ret = first ? pwrite_all(pool->fd, data + i * size, run * size, first * size) : -ENOMEM;

        if (ret)
            return error_code(err, ret, "cannot write a checkpoint under --disk-dir");
    }
    return 0;
}

int pool_get(struct pool *pool, const uint32_t *slots, uint64_t count, uint8_t *data,
             struct vmm_error *err)
{
    size_t size = host_page_bytes();
    int ret = 0;

    for (uint64_t i = 0, run; !ret && i < count; i += run) {
        for (run = 1; slots[i] && i + run < count && slots[i + run] == slots[i] + run;)
            run++;
        if (slots[i])
            ret = pread_exact(pool->fd, data + i * size, run * size, slots[i] * size);
        else
            memset(data + i * size, 0, size);
    }
    return ret ? error_code(err, ret, "cannot read a checkpoint") : 0;
}
