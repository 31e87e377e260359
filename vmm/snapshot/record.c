#include "vmm/snapshot/record.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/file.h"
#include "vmm/base/host.h"
#include "vmm/base/staged.h"

#define MAGIC  "VMMWSET1"
#define SUFFIX ".prefetch"

struct record_header {
    char magic[8];
    struct snapshot_id id;
    uint64_t checksum;
};

_Static_assert(sizeof(struct record_header) == 32, "it is stored as it is");

static size_t set_bytes(uint64_t pages)
{
    return bitmap_words(pages) * sizeof(uint64_t);
}

uint64_t record_bytes(uint64_t pages)
{
    return sizeof(struct record_header) + set_bytes(pages);
}

static struct record_header describe(const struct snapshot_metadata *metadata, const uint64_t *set)
{
    struct record_header header = {
        .id = metadata->id,
        .checksum = format_checksum(set, set_bytes(metadata->pages), 0),
    };

    memcpy(header.magic, MAGIC, sizeof(header.magic));
    return header;
}

int record_write(int fd, uint64_t offset, const struct snapshot_metadata *metadata,
                 const uint64_t *set)
{
    uint64_t *copy = bitmap_new(metadata->pages);
    struct record_header header;
    int ret;

    if (!copy)
        return -ENOMEM;
    bitmap_or(copy, set, metadata->pages);
    header = describe(metadata, copy);
    ret = pwrite_all(fd, &header, sizeof(header), offset);
    if (!ret)
        ret = pwrite_all(fd, copy, set_bytes(metadata->pages), offset + sizeof(header));
    free(copy);
    return ret;
}

static uint64_t *read_at(int fd, uint64_t offset, const struct snapshot_metadata *metadata)
{
    uint64_t *set = bitmap_new(metadata->pages);
    struct record_header found, expected;

    if (set && !pread_exact(fd, &found, sizeof(found), offset) &&
        !pread_exact(fd, set, set_bytes(metadata->pages), offset + sizeof(found))) {
        expected = describe(metadata, set);
        if (memcmp(&found, &expected, sizeof(found)) == 0)
            return set;
    }
    free(set);
    return NULL;
}

uint64_t *record_read_carried(const struct layer *layer)
{
    if (!layer->metadata.has_record)
        return NULL;
    return read_at(layer->fd, layer->layout.record_offset, &layer->metadata);
}

uint64_t *record_load(const struct layer *layer, const char *path)
{
    char beside[PATH_MAX + sizeof(SUFFIX)];
    uint64_t size_bytes, *set = NULL;
    int fd;

    snprintf(beside, sizeof(beside), "%s" SUFFIX, path);
    fd = host_open_regular(beside, &size_bytes, NULL);
    if (fd >= 0)
        set = read_at(fd, 0, &layer->metadata);
    close_fd(&fd);
    return set ? set : record_read_carried(layer);
}

bool record_can_store(const char *path)
{
    char folder[PATH_MAX];

    snprintf(folder, sizeof(folder), "%.*s", (int)(basename(path) - path), path);
    return access(folder, W_OK) == 0;
}

int record_store(const struct layer *layer, const char *path, const uint64_t *set,
                 struct vmm_error *err)
{
    char beside[PATH_MAX + sizeof(SUFFIX)];
    struct staged_file file;
    int ret;

    snprintf(beside, sizeof(beside), "%s" SUFFIX, path);
    ret = staged_open(&file, beside, false, err);
    if (!ret && (ret = record_write(file.fd, 0, &layer->metadata, set)))
        ret = error_code(err, ret, "cannot write %s", beside);
    if (!ret)
        ret = staged_prepare(&file, false, err);
    if (!ret)
        ret = staged_publish(&file, err);
    staged_close(&file);
    return ret;
}
