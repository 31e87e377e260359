#include "vmm/snapshot/writer.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/file.h"
#include "vmm/base/host.h"
#include "vmm/snapshot/record.h"

static int write_failed(const struct staged_file *file, int code, struct vmm_error *err)
{
    return error_code(err, code, "cannot write %s", file->path);
}

/* NULL `data` writes zeros. */
static int store(struct writer *writer, uint64_t first, uint64_t count, const uint8_t *data,
                 struct vmm_error *err)
{
    size_t page_bytes = writer->metadata.page_bytes;
    uint8_t *zeros = data ? NULL : calloc(count, page_bytes);
    bool flat = first < writer->layout.flat_pages;
    struct staged_file *file = flat ? writer->memory : &writer->file;
    uint64_t slot = flat ? first : atomic_fetch_add(&writer->packed_pages, count);
    int ret = -ENOMEM;

    for (uint64_t i = 0; !flat && i < count; i++)
        writer->slots[first + i] = (uint32_t)(slot + i);
    if (data || zeros)
        ret = pwrite_all(file->fd, data ? data : zeros, count * page_bytes,
                         (flat ? writer->memory_offset : writer->layout.packed_offset) +
                             slot * page_bytes);
    free(zeros);
    writer->stored_pages += count;
    return ret ? write_failed(file, ret, err) : 0;
}

/* The base of a flat diff stands only for its memory. */
static struct image *base_for(const struct writer *writer, uint64_t page)
{
    return writer->metadata.separate_memory && page >= writer->metadata.pages ? NULL : writer->base;
}

/* Enters a page in the table, and returns whether its contents must be stored. */
static bool enter(struct writer *writer, uint64_t page, const uint8_t *data, uint64_t before)
{
    const struct snapshot_metadata *metadata = &writer->metadata;
    uint64_t entry = ENTRY_ZERO;

    if (data && !is_all_zero(data, metadata->page_bytes))
        entry = format_checksum(data, metadata->page_bytes, metadata->seed);
    if (entry == before)
        return false;
    writer->table[page] = entry;
    /* To the tools that merge flat diffs a hole means "unchanged", so zeros must be spelled out. */
    return entry != ENTRY_ZERO || metadata->separate_memory;
}

static int save_block(struct writer *writer, uint64_t first, uint64_t count, const uint8_t *data,
                      struct vmm_error *err)
{
    size_t page_bytes = writer->metadata.page_bytes;
    uint64_t before[TABLE_BLOCK_PAGES], keep[TABLE_BLOCK_PAGES / 64] = {0};
    struct image *base = base_for(writer, first);
    int ret = base ? image_entries(base, first, count, before, err) : 0;

    for (uint64_t i = 0; i < count && !ret; i++)
        if (enter(writer, first + i, data ? data + i * page_bytes : NULL,
                  base ? before[i] : ENTRY_ZERO))
            keep[i / 64] |= UINT64_C(1) << i % 64;
    for (uint64_t i = 0, run; !ret && (run = bitmap_next_run(keep, &i, count)); i += run)
        ret = store(writer, first + i, run, data ? data + i * page_bytes : NULL, err);
    return ret;
}

int writer_save(struct writer *writer, uint64_t first, uint64_t count, const uint8_t *data,
                struct vmm_error *err)
{
    int ret = 0;

    if (!data && !base_for(writer, first))
        return 0;
    for (uint64_t done = 0; done < count && !ret; done += TABLE_BLOCK_PAGES)
        ret = save_block(writer, first + done, min_u64(count - done, TABLE_BLOCK_PAGES),
                         data ? data + done * writer->metadata.page_bytes : NULL, err);
    return ret;
}

struct stretch {
    struct staged_file *file;
    off_t start, length;
};

/* Packed pages go anywhere, so for those it is all that there are. */
static struct stretch stretch_of(struct writer *writer, uint64_t first, uint64_t count)
{
    size_t page_bytes = writer->metadata.page_bytes;

    if (first >= writer->layout.flat_pages)
        return (struct stretch){&writer->file, (off_t)writer->layout.packed_offset, 0};
    return (struct stretch){writer->memory, (off_t)(writer->memory_offset + first * page_bytes),
                            (off_t)(count * page_bytes)};
}

/* A failure shows in the fsync at the end. */
void writer_write_behind(struct writer *writer, uint64_t first, uint64_t count)
{
    struct stretch at = stretch_of(writer, first, count);

    sync_file_range(at.file->fd, at.start, at.length, SYNC_FILE_RANGE_WRITE);
}

/* Waiting uses up the kernel's one report of a failure, so that is passed on. */
int writer_write_through(struct writer *writer, uint64_t first, uint64_t count,
                         struct vmm_error *err)
{
    struct stretch at = stretch_of(writer, first, count);

    if (sync_file_range(at.file->fd, at.start, at.length,
                        SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE |
                            SYNC_FILE_RANGE_WAIT_AFTER))
        return write_failed(at.file, errno, err);
    posix_fadvise(at.file->fd, at.start, at.length, POSIX_FADV_DONTNEED);
    return 0;
}

static int copy_data(int from, int to)
{
    off_t start, end = 0;

    if (ioctl(to, FICLONE, from) == 0)
        return 0;
    while ((start = lseek(from, end, SEEK_DATA)) >= 0 && (end = lseek(from, start, SEEK_HOLE)) >= 0)
        for (off_t out = start; start < end;) {
            ssize_t copied = copy_file_range(from, &start, to, &out, (size_t)(end - start), 0);

            if (copied <= 0)
                return copied ? -errno : -ENODATA;
        }
    return errno == ENXIO ? 0 : -errno;
}

/*
 * The table starts as the base's, so that it describes the merged memory. As with Firecracker, a
 * memory file that is already there receives the diff, but by way of a copy, which keeps it whole.
 */
static int start_flat_diff(struct writer *writer, struct vmm_error *err)
{
    uint64_t size_bytes = 0;
    int fd, ret = image_entries(writer->base, 0, writer->metadata.pages, writer->table, err);

    if (ret)
        return ret;
    fd = host_open_regular(writer->memory->path, &size_bytes, err);
    if (fd < 0)
        return fd == -ENOENT ? 0 : fd;
    if (size_bytes == format_layout(&writer->metadata).memory_bytes)
        ret = copy_data(fd, writer->memory->fd);
    close_fd(&fd);
    return ret ? write_failed(writer->memory, ret, err) : 0;
}

static int start_diff(struct writer *writer, struct vmm_error *err)
{
    const struct image *base = writer->base;
    char path[PATH_MAX];

    if (base->depth == SNAPSHOT_MAX_CHAIN)
        return error_set(err, ELOOP, "a chain holds at most %d snapshots; take a full one",
                         SNAPSHOT_MAX_CHAIN);
    /* From the bottom up, which leaves the base's own path in `path`. */
    for (unsigned i = base->depth; i-- > 0;) {
        if (!realpath(base->layers[i]->path, path))
            return error_errno(err, "cannot find %s", base->layers[i]->path);
        if (strcmp(path, writer->file.path) == 0)
            return error_set(err, EINVAL, "the diff needs %s as a base; choose another path", path);
    }
    writer->metadata.base_id = base->layers[0]->metadata.id;
    snprintf(writer->metadata.base_path, sizeof(writer->metadata.base_path), "%s",
             image_base_reference(writer->file.path, path));
    return 0;
}

static int open_files(struct writer *writer, const struct writer_config *config,
                      struct vmm_error *err)
{
    bool flat = config->memory_path || !config->base;
    uint64_t memory_bytes = flat ? format_layout(&writer->metadata).memory_bytes : 0;
    int ret = staged_open(&writer->file, config->path, true, err);

    writer->memory = config->memory_path ? &writer->memory_file : &writer->file;
    writer->memory_offset = config->memory_path ? 0 : SNAPSHOT_MEMORY_OFFSET;
    if (!ret && config->memory_path)
        ret = staged_open(&writer->memory_file, config->memory_path, true, err);
    if (!ret && strcmp(writer->file.path, writer->memory_file.path) == 0)
        ret = error_set(err, EINVAL, "the snapshot and its memory need different paths");
    if (!ret && ftruncate(writer->memory->fd, (off_t)(writer->memory_offset + memory_bytes)) < 0)
        ret = write_failed(writer->memory, errno, err);
    return ret;
}

int writer_open(struct writer *writer, const struct writer_config *config, struct vmm_error *err)
{
    struct snapshot_metadata *metadata = &writer->metadata;
    const struct layer *base = config->base ? config->base->layers[0] : NULL;
    int ret;

    if (base &&
        (base->metadata.pages != config->pages || base->metadata.page_bytes != config->page_bytes))
        return error_set(err, EINVAL, "%s is the wrong base: its memory has another size",
                         base->path);
    writer->base = config->base;
    metadata->page_bytes = config->page_bytes;
    metadata->pages = config->pages;
    metadata->all_pages = max_u64(config->pages, config->all_pages);
    metadata->packed = metadata->all_pages > config->pages || (base && !config->memory_path);
    metadata->separate_memory = config->memory_path != NULL;
    metadata->created_unix_ms = realtime_ns() / NS_PER_MS;
    /* With a seed that it cannot know, a guest cannot make a changed page pass for unchanged. */
    if ((ret = random_bytes(&metadata->id, sizeof(metadata->id))) ||
        (ret = random_bytes(&metadata->seed, sizeof(metadata->seed))))
        return error_code(err, ret, "cannot make the snapshot's ID");
    writer->table = calloc(format_layout(metadata).table_blocks, TABLE_BLOCK_BYTES);
    writer->slots = calloc(metadata->packed ? metadata->all_pages : 1, sizeof(*writer->slots));
    ret = writer->table && writer->slots ? open_files(writer, config, err) : error_no_memory(err);
    if (!ret && base) {
        metadata->seed = base->metadata.seed;
        ret = config->memory_path ? start_flat_diff(writer, err) : start_diff(writer, err);
    }
    writer->layout = format_layout(metadata);
    return ret;
}

static size_t list_block(const struct writer *writer, uint64_t block, struct table_record *records)
{
    size_t count = 0;

    for (uint32_t i = 0; i < TABLE_BLOCK_PAGES; i++) {
        uint64_t page = block * TABLE_BLOCK_PAGES + i;

        if (writer->table[page] != ENTRY_INHERITED)
            records[count++] = (struct table_record){writer->table[page], writer->slots[page], i};
    }
    return count;
}

static int write_table(struct writer *writer, uint64_t *directory, uint32_t *ends)
{
    struct snapshot_metadata *metadata = &writer->metadata;
    struct snapshot_layout layout = format_layout(metadata);
    struct table_record records[TABLE_BLOCK_PAGES];
    int ret = 0;

    for (uint64_t block = 0; block < layout.table_blocks && !ret; block++) {
        struct blob part = {writer->table + block * TABLE_BLOCK_PAGES, TABLE_BLOCK_BYTES};
        uint64_t offset =
            metadata->packed ? metadata->records * sizeof(*records) : block * part.length;

        if (!is_all_zero(part.data, part.length)) {
            if (metadata->packed) {
                part =
                    (struct blob){records, list_block(writer, block, records) * sizeof(*records)};
                metadata->records += part.length / sizeof(*records);
            }
            directory[block] = format_checksum(part.data, part.length, 0);
            ret = pwrite_all(writer->file.fd, part.data, part.length, layout.table_offset + offset);
        }
        ends[block] = (uint32_t)metadata->records;
    }
    return ret;
}

static int write_metadata(struct writer *writer, uint64_t offset, struct vmm_error *err)
{
    struct state *sections = state_new();
    uint8_t bytes[SNAPSHOT_HEADER_BYTES];
    struct blob encoded;
    int ret =
        sections ? format_code_metadata(sections, &writer->metadata, err) : error_no_memory(err);

    if (!ret)
        ret = state_encode(sections, &encoded.data, &encoded.length, err);
    if (!ret) {
        struct snapshot_header header = {writer->metadata.packed ? 2 : 1, offset, encoded.length,
                                         format_checksum(encoded.data, encoded.length, 0)};

        format_write_header(&header, bytes);
        if ((ret = pwrite_all(writer->file.fd, encoded.data, encoded.length, offset)) ||
            (ret = pwrite_all(writer->file.fd, bytes, sizeof(bytes), 0)))
            ret = write_failed(&writer->file, ret, err);
    }
    state_free(sections);
    return ret;
}

int writer_finish(struct writer *writer, struct state *shape, struct state *state,
                  const uint64_t *hot, struct vmm_error *err)
{
    struct snapshot_metadata *metadata = &writer->metadata;
    uint64_t blocks = writer->layout.table_blocks;
    uint64_t *directory = calloc(blocks, sizeof(uint64_t) + sizeof(uint32_t));
    struct snapshot_layout layout;
    int ret;

    if (!directory)
        return error_no_memory(err);
    metadata->stored_pages = writer->stored_pages;
    metadata->packed_pages = writer->packed_pages;
    metadata->has_record = hot != NULL;
    metadata->directory = (struct blob){directory, blocks * sizeof(*directory)};
    metadata->ends = (struct blob){directory + blocks, blocks * sizeof(uint32_t)};
    ret = write_table(writer, directory, (uint32_t *)(directory + blocks));
    layout = format_layout(metadata);
    if (!ret && hot)
        ret = record_write(writer->file.fd, layout.record_offset, metadata, hot);
    if (ret)
        ret = write_failed(&writer->file, ret, err);
    if (!ret)
        ret = state_encode(shape, &metadata->shape.data, &metadata->shape.length, err);
    if (!ret)
        ret = state_encode(state, &metadata->state.data, &metadata->state.length, err);
    if (!ret)
        ret = write_metadata(writer, layout.metadata_offset, err);
    free(directory);
    if (!ret && metadata->separate_memory)
        ret = staged_prepare(&writer->memory_file, true, err);
    return ret ? ret : staged_prepare(&writer->file, true, err);
}

int writer_publish(struct writer *writer, struct vmm_error *err)
{
    bool separate = writer->metadata.separate_memory;
    int ret = separate ? staged_publish(&writer->memory_file, err) : 0;

    if (!ret)
        ret = staged_publish(&writer->file, err);
    if (!ret && separate)
        ret = staged_sync_folder(&writer->memory_file, err);
    return ret ? ret : staged_sync_folder(&writer->file, err);
}

void writer_close(struct writer *writer)
{
    staged_close(&writer->memory_file);
    staged_close(&writer->file);
    free(writer->table);
    free(writer->slots);
    writer->table = NULL;
    writer->slots = NULL;
}
