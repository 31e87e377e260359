/* Moving anonymous pages out of guest memory into an alias, and back. Huge pages stay huge. */
#include "uffd/backing.h"

/* Pages move only into registered memory. Nobody serves it, so touching a hole there must fail. */
int alias_create(struct mapping *map, struct vmm_error *err)
{
    int ret;

    map->alias = map_aligned(map, map->config->size_bytes, MADV_NOHUGEPAGE);
    if (!map->alias)
        return error_no_memory(err);
    map->fd = uffd_open(map->config->device_fd, 0, UFFD_FEATURE_SIGBUS, NULL, err);
    if (map->fd < 0)
        return map->fd;
    ret = uffd_register(map->fd, map->alias, map->config->size_bytes, UFFDIO_REGISTER_MODE_MISSING);
    return ret ? error_code(err, ret, "cannot register memory with a userfaultfd") : 0;
}

int alias_renew(struct mapping *map, struct span block)
{
    uint8_t *start = map->alias + block.first * map->unit_bytes;
    int ret = map_over(start, bytes_in(map, block), MAP_PRIVATE, -1, 0);

    /* Like the rest, so that it is one mapping again. */
    madvise(start, bytes_in(map, block), MADV_NOHUGEPAGE);
    return ret ? ret
               : uffd_register(map->fd, start, bytes_in(map, block), UFFDIO_REGISTER_MODE_MISSING);
}

uint64_t alias_take(struct mapping *map, struct span span, uint64_t place)
{
    uint8_t *to = map->alias + place * map->unit_bytes, *from = address_of(map, span.first);
    size_t bytes = bytes_in(map, span), done = 0;

    while (done < bytes) {
        int64_t more = uffd_fill(map->fd, FILL_MOVE, to + done, from + done, bytes - done);

        if (more > 0)
            done += (size_t)more;
        else if (more != -EAGAIN)
            break;
    }
    return done / map->unit_bytes;
}

void alias_return(struct mapping *map, int uffd, struct span span, uint64_t place)
{
    uint8_t *from = map->alias + place * map->unit_bytes, *home = address_of(map, span.first);
    size_t bytes = bytes_in(map, span), done = 0;
    enum uffd_fill how = FILL_MOVE;
    struct vmm_error error;

    while (done < bytes) {
        int64_t more = uffd_fill(uffd, how, home + done, from + done, bytes - done);

        if (more > 0) {
            done += (size_t)more;
        } else if (how == FILL_COPY && more != -EAGAIN) {
            error_write_errno(&error, (int)more, "cannot put a page back into guest memory");
            map->lost(map, &error);
            mprotect(home + done, bytes - done, PROT_NONE);
            uffd_wake(uffd, home + done, bytes - done);
            return;
        } else if (more != -EAGAIN) {
            how = FILL_COPY;
        }
    }
    if (how == FILL_COPY)
        madvise(from, bytes, MADV_DONTNEED);
}

int error_pinned(struct vmm_error *err)
{
    return error_set(err, EBUSY, "the kernel has pinned guest memory; try again");
}
