#include "vmm/aging/store.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/magic.h>
#include <lz4.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>
#include <unistd.h>
#include <xxhash.h>

#include "vmm/aging/wake.h"
#include "vmm/base/bitmap.h"
#include "vmm/base/file.h"
#include "vmm/base/host.h"
#include "vmm/base/util.h"

/* Space is handed out in 64ths of a page. A word of the bitmap is thus whole disk blocks. */
#define GRANULES_PER_PAGE 64
#define GRANULES_PER_WORD 64
/* A page is compressed only if that saves an eighth. */
#define MAX_PACKED_GRANULES 56
#define ACCELERATION        4 /* lz4 then gives up on what does not compress sooner */
#define MAX_PAGE_BYTES      (64 * KIB)
#define WRITE_BYTES         (256 * KIB)

struct entry {
    uint64_t granule : 40;
    uint64_t length : 24; /* 0 if the page is not here; page_bytes if it is not compressed */
    uint32_t checksum;
} __attribute__((packed, aligned(4)));

struct cold_store {
    struct page_store interface;
    struct wake *wake;
    int fd;
    size_t page_bytes, granule_bytes;
    uint64_t granules;
    struct entry *entries; /* by page */
    uint64_t *used;        /* by granule; set under the lock */
    uint64_t *freed;       /* by word of `used`: it may have become a hole */
    _Atomic uint64_t used_granules;
    _Atomic enum page_hint hint;
    atomic_bool touched; /* fetched from or freed since the last flush */

    pthread_mutex_t lock; /* for saving, and for the rest */
    bool cached;          /* the last flush left it so */
    bool failed;          /* its disk has lost a write */
    uint64_t cursor;
    _Atomic uint64_t unflushed_bytes;
    uint64_t pending_granule, pending_bytes;
    uint8_t pending[WRITE_BYTES];
    char packed[MAX_PAGE_BYTES];
};

int cold_store_open(const char *folder, struct vmm_error *err)
{
    int fd = host_open_temporary(folder);

    if (fd < 0)
        return error_set(err, errno,
                         "cannot make the cold store in '%s': %s; choose a writable folder", folder,
                         strerrordesc_np(errno));
    return fd;
}

bool cold_store_in_memory(int fd)
{
    struct statfs status;

    return fstatfs(fd, &status) == 0 &&
           (status.f_type == TMPFS_MAGIC || status.f_type == RAMFS_MAGIC);
}

static uint64_t granules_of(const struct cold_store *store, const struct entry *entry)
{
    return div_round_up(entry->length, store->granule_bytes);
}

/* Seeded with the page number, so that a page read from the wrong place fails too. */
static uint32_t checksum(uint64_t page, const void *stored, size_t length)
{
    return (uint32_t)XXH3_64bits_withSeed(stored, length, page);
}

static void forget(struct page_store *interface, uint64_t first, uint64_t count)
{
    struct cold_store *store = CONTAINER_OF(interface, struct cold_store, interface);

    for (struct entry *entry = store->entries + first; count--; entry++) {
        uint64_t granule = entry->granule, granules = granules_of(store, entry);

        if (!granules)
            continue;
        entry->length = 0;
        atomic_fetch_sub(&store->used_granules, granules);
        bitmap_clear(store->used, granule, granules);
        bitmap_set(store->freed, granule / GRANULES_PER_WORD, 1);
        bitmap_set(store->freed, (granule + granules - 1) / GRANULES_PER_WORD, 1);
        store->touched = true;
    }
}

/* Next fit, which keeps the pages of a run together. Returns store->granules if nothing fits. */
static uint64_t allocate(struct cold_store *store, uint64_t granules)
{
    for (int lap = 0; lap < 2; lap++, store->cursor = 0) {
        for (;;) {
            uint64_t at = bitmap_find(store->used, store->cursor, store->granules, false);

            if (!range_within(at, granules, store->granules))
                break;
            store->cursor = bitmap_find(store->used, at, at + granules, true);
            if (store->cursor == at + granules) {
                bitmap_set(store->used, at, granules);
                atomic_fetch_add(&store->used_granules, granules);
                return at;
            }
        }
    }
    return store->granules;
}

static int write_pending(struct cold_store *store, struct vmm_error *err)
{
    int ret = pwrite_all(store->fd, store->pending, store->pending_bytes,
                         store->pending_granule * store->granule_bytes);

    store->unflushed_bytes += store->pending_bytes;
    store->pending_bytes = 0;
    if (ret == -ENOSPC || ret == -EDQUOT || ret == -EFBIG)
        return error_set(err, ENOSPC, "the cold store is full (%s); make room in its folder",
                         strerrordesc_np(-ret));
    return ret ? error_code(err, ret, "cannot write to the cold store") : 0;
}

static int save_page(struct cold_store *store, uint64_t page, const void *data,
                     struct vmm_error *err)
{
    int packed = LZ4_compress_fast(data, store->packed, (int)store->page_bytes,
                                   (int)(MAX_PACKED_GRANULES * store->granule_bytes), ACCELERATION);
    size_t length = packed > 0 ? (size_t)packed : store->page_bytes;
    size_t padded = align_up(length, store->granule_bytes);
    uint64_t granule = allocate(store, padded / store->granule_bytes);
    uint8_t *slot;
    int ret = 0;

    if (granule == store->granules)
        return error_set(err, ENOSPC,
                         "the cold store is full (%" PRIu64 " KiB); give it a higher limit",
                         store->granules * store->granule_bytes / KIB);
    if (granule != store->pending_granule + store->pending_bytes / store->granule_bytes ||
        store->pending_bytes + padded > sizeof(store->pending))
        ret = write_pending(store, err);
    if (!store->pending_bytes)
        store->pending_granule = granule;
    slot = store->pending + store->pending_bytes;
    memcpy(slot, packed > 0 ? store->packed : data, length);
    memset(slot + length, 0, padded - length);
    store->pending_bytes += padded;
    store->entries[page] = (struct entry){granule, length, checksum(page, slot, length)};
    return ret;
}

static int save(struct page_sink *sink, uint64_t first, uint64_t count, const uint8_t *data,
                struct vmm_error *err)
{
    struct cold_store *store = CONTAINER_OF(sink, struct cold_store, interface.sink);

    pthread_mutex_lock(&store->lock);
    int ret = store->failed ? error_set(err, EIO, "the cold store's disk has failed") : 0;

    uint64_t cursor = store->cursor;

    forget(&store->interface, first, count);
    for (uint64_t i = 0; !ret && i < count; i++)
        ret = save_page(store, first + i, data + i * store->page_bytes, err);
    if (!ret)
        ret = write_pending(store, err);
    if (ret) {
        store->pending_bytes = 0;
        store->cursor = cursor;
        forget(&store->interface, first, count);
    }
    pthread_mutex_unlock(&store->lock);
    return ret;
}

static int unpack(const struct cold_store *store, uint64_t page, const char *stored, void *data,
                  struct vmm_error *err)
{
    const struct entry *entry = &store->entries[page];
    int page_bytes = (int)store->page_bytes;
    bool intact = entry->length && checksum(page, stored, entry->length) == entry->checksum;

    if (intact && entry->length == store->page_bytes)
        memcpy(data, stored, store->page_bytes);
    else if (!intact || LZ4_decompress_safe(stored, data, entry->length, page_bytes) != page_bytes)
        return error_set(err, EIO, "page %" PRIu64 " is %s the cold store; check its disk", page,
                         entry->length ? "damaged in" : "missing from");
    return 0;
}

static int fetch(struct page_source *source, struct page_fetch *request, struct vmm_error *err)
{
    struct cold_store *store = CONTAINER_OF(source, struct cold_store, interface.source);
    const struct entry *entries = store->entries + request->first;
    char buffer[MAX_PAGE_BYTES];
    int ret = 0;

    if (store->wake && request->demand)
        wake_note_refault(store->wake, request->first, request->count);
    for (uint64_t i = 0, end; !ret && i < request->count;) {
        uint64_t start = entries[i].granule, granules = 0;

        /* Pages that were saved together come back in one read. */
        for (end = i; end < request->count && entries[end].granule == start + granules; end++) {
            uint64_t more = granules + granules_of(store, &entries[end]);

            if (more * store->granule_bytes > sizeof(buffer))
                break;
            granules = more;
        }
        ret = pread_exact(store->fd, buffer, granules * store->granule_bytes,
                          start * store->granule_bytes);
        if (ret)
            return error_code(err, ret, "cannot read from the cold store");
        for (; !ret && i < end; i++)
            ret = unpack(store, request->first + i,
                         buffer + (entries[i].granule - start) * store->granule_bytes,
                         request->data + i * store->page_bytes, err);
    }
    store->touched = true;
    return ret;
}

static enum page_hint hint(struct page_source *source, uint64_t first, uint64_t count)
{
    (void)first;
    (void)count;
    return CONTAINER_OF(source, struct cold_store, interface.source)->hint;
}

void cold_store_expect(struct cold_store *store, enum page_hint expected)
{
    store->hint = expected;
}

static bool word_is_free(const struct cold_store *store, uint64_t word)
{
    return !__atomic_load_n(&store->used[word], __ATOMIC_RELAXED);
}

/* Nothing allocates meanwhile, so a word that is seen to be free stays free. */
static void punch_holes(struct cold_store *store)
{
    uint64_t word_bytes = GRANULES_PER_WORD * store->granule_bytes;
    uint64_t word = 0, count;

    while ((count = bitmap_next_run(store->freed, &word, bitmap_words(store->granules)))) {
        bitmap_clear(store->freed, word, count);
        for (uint64_t end = word + count; word < end;) {
            uint64_t start = word;

            while (word < end && word_is_free(store, word))
                word++;
            if (word == start) {
                word++;
                continue;
            }
            /* Where holes are not supported, the space is still used again. */
            fallocate(store->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                      (off_t)(start * word_bytes), (off_t)((word - start) * word_bytes));
            store->cursor = min_u64(store->cursor, start * GRANULES_PER_WORD);
        }
    }
}

int cold_store_flush(struct cold_store *store, bool cached, struct vmm_error *err)
{
    if (!atomic_exchange(&store->touched, false) && !store->unflushed_bytes &&
        cached == store->cached)
        return 0;

    int ret = 0;

    pthread_mutex_lock(&store->lock);
    punch_holes(store);
    if (atomic_exchange(&store->unflushed_bytes, 0) && fdatasync(store->fd) < 0)
        ret = error_errno(err, "cannot write the cold store to its disk");
    else if (!cached)
        posix_fadvise(store->fd, 0, 0, POSIX_FADV_DONTNEED);
    store->cached = cached;
    store->failed |= ret != 0;
    pthread_mutex_unlock(&store->lock);
    return ret;
}

int cold_store_create(int fd, uint64_t pages, size_t page_bytes, uint64_t limit_bytes,
                      struct wake *wake, struct cold_store **out, struct vmm_error *err)
{
    struct cold_store *store;

    if (page_bytes > MAX_PAGE_BYTES)
        return error_set(err, ENOTSUP, "the cold store cannot hold pages of %zu bytes", page_bytes);
    store = calloc(1, sizeof(*store));
    if (!store)
        return error_no_memory(err);
    store->interface.sink.save = save;
    store->interface.source.fetch = fetch;
    store->interface.source.hint = hint;
    store->interface.forget = forget;
    store->wake = wake;
    store->fd = fd;
    pthread_mutex_init(&store->lock, NULL);
    store->page_bytes = page_bytes;
    store->granule_bytes = page_bytes / GRANULES_PER_PAGE;
    /* With twice the room that all pages need, some gap is always large enough for one. */
    store->granules = 2 * pages * GRANULES_PER_PAGE;
    if (limit_bytes)
        store->granules = min_u64(store->granules, limit_bytes / store->granule_bytes);
    store->entries = calloc(pages, sizeof(*store->entries));
    store->used = bitmap_new(store->granules + 1);
    store->freed = bitmap_new(bitmap_words(store->granules + 1));
    if (!store->entries || !store->used || !store->freed) {
        cold_store_destroy(store);
        return error_no_memory(err);
    }
    *out = store;
    return 0;
}

void cold_store_destroy(struct cold_store *store)
{
    if (!store)
        return;
    free(store->entries);
    free(store->used);
    free(store->freed);
    free(store);
}

struct page_store *cold_store_interface(struct cold_store *store)
{
    return &store->interface;
}

uint64_t cold_store_unflushed_bytes(const struct cold_store *store)
{
    return store->unflushed_bytes;
}

uint64_t cold_store_bytes(const struct cold_store *store)
{
    return store->used_granules * store->granule_bytes;
}
