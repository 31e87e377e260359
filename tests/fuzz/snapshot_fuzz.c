/*
 * The snapshot loader. An input is a list of changes to a sound base and diff, whose checksums are
 * then made right again, so that the changes reach the parsers and, where there is one, KVM.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>
#include <zlib.h>

#include "vmm/base/file.h"
#include "vmm/core/arch.h"
#include "vmm/snapshot/image.h"

#define MAX_FILE_BYTES (5 * MIB)
#define MAX_PARTS      64
#define FRAME_BYTES    16 /* the header of saved state, and that of a section */
#define SUM_BYTES      8

/* In an input's first byte. */
#define KEEP_CHECKSUMS 0x01
#define RESTORE        0x06 /* when both are set, as it is slow */
#define EAGER          0x08
#define WITH_DISK      0x10 /* the pair of version 2 */

struct part {
    size_t offset, length;
};

struct sample {
    char path[64];
    int fd;
    uint8_t *sound, *changed;
    size_t size_bytes, directory_offset;
    struct snapshot_layout layout;
    bool packed;
    size_t ends_offset;
    /* The header, the table, and then the sections, each after those that it contains. */
    struct part parts[MAX_PARTS];
    unsigned part_count;
};

static char folder[] = "/tmp/vmm-fuzz-XXXXXX";
static char disk_path[64];
static struct sample samples[4];

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void require(bool condition)
{
    if (!condition)
        abort();
}

static size_t u32_at(const struct sample *sample, size_t offset)
{
    uint32_t value;

    memcpy(&value, sample->sound + offset, sizeof(value));
    return value;
}

/* NOLINTNEXTLINE(misc-no-recursion): the metadata holds two more levels of sections */
static void find_sections(struct sample *sample, size_t offset)
{
    size_t count = u32_at(sample, offset + 12);

    for (offset += FRAME_BYTES; count--;) {
        size_t length = FRAME_BYTES + u32_at(sample, offset + 12);

        if (memcmp(sample->sound + offset + FRAME_BYTES, "VMMSTATE", 8) == 0)
            find_sections(sample, offset + FRAME_BYTES);
        if (memcmp(sample->sound + offset, "TDIR", 4) == 0)
            sample->directory_offset = offset + FRAME_BYTES;
        if (memcmp(sample->sound + offset, "TEND", 4) == 0)
            sample->ends_offset = offset + FRAME_BYTES;
        require(sample->part_count < MAX_PARTS);
        sample->parts[sample->part_count++] = (struct part){offset, length};
        offset += length + SUM_BYTES;
    }
}

static void load_sample(struct sample *sample, const char *fixture, const char *name)
{
    char source[PATH_MAX];
    struct layer *layer = NULL;
    gzFile packed;

    snprintf(source, sizeof(source), FIXTURES "/snapshots/%s/%s.gz", fixture, name);
    snprintf(sample->path, sizeof(sample->path), "%s/%c", folder, *fixture);
    mkdir(sample->path, 0700);
    snprintf(sample->path, sizeof(sample->path), "%s/%c/%s", folder, *fixture, name);
    sample->sound = malloc(MAX_FILE_BYTES);
    sample->changed = malloc(MAX_FILE_BYTES);
    sample->fd = open(sample->path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    packed = gzopen(source, "rb");
    require(packed && sample->sound && sample->changed && !layer_open(source, &layer, NULL));
    sample->size_bytes = (size_t)gzread(packed, sample->sound, MAX_FILE_BYTES);
    sample->layout = layer->layout;
    sample->packed = layer->metadata.packed;
    gzclose(packed);
    layer_close(layer);
    require(!pwrite_all(sample->fd, sample->sound, sample->size_bytes, 0));

    sample->parts[0] = (struct part){0, SNAPSHOT_HEADER_BYTES};
    sample->parts[1] = (struct part){sample->layout.table_offset,
                                     sample->layout.record_offset - sample->layout.table_offset};
    sample->part_count = 2;
    find_sections(sample, sample->layout.metadata_offset);
}

static void remove_folder(void)
{
    for (size_t i = 0; i < ARRAY_SIZE(samples); i++) {
        unlink(samples[i].path);
        *strrchr(samples[i].path, '/') = '\0';
        rmdir(samples[i].path);
    }
    unlink(disk_path);
    rmdir(folder);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    char first[32];
    int fd;

    (void)argc;
    (void)argv;
    require(mkdtemp(folder) && !atexit(remove_folder));
    snprintf(disk_path, sizeof(disk_path), "%s/disk", folder);
    fd = open(disk_path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    require(!ftruncate(fd, MIB));
    close(fd);
    snprintf(first, sizeof(first), "1-%s", arch_name);
    for (size_t i = 0; i < ARRAY_SIZE(samples); i++)
        load_sample(&samples[i], i < 2 ? first : "2-x86_64-lab", i % 2 ? "diff" : "base");
    return 0;
}

static void put_sum(uint8_t *to, uint64_t sum)
{
    memcpy(to, &sum, sizeof(sum));
}

static void seal(const struct sample *sample)
{
    const struct snapshot_layout *layout = &sample->layout;
    uint8_t *bytes = sample->changed;

    for (size_t block = 0, offset = layout->table_offset, end; block < layout->table_blocks;
         block++, offset = end) {
        end = sample->packed
                  ? layout->table_offset + u32_at(sample, sample->ends_offset + block * 4) *
                                               sizeof(struct table_record)
                  : offset + TABLE_BLOCK_BYTES;
        if (memcmp(bytes + offset, sample->sound + offset, end - offset) != 0)
            put_sum(bytes + sample->directory_offset + block * SUM_BYTES,
                    format_checksum(bytes + offset, end - offset, 0));
    }
    for (const struct part *part = sample->parts + 2; part < sample->parts + sample->part_count;
         part++)
        put_sum(bytes + part->offset + part->length,
                XXH3_64bits(bytes + part->offset, part->length));
    put_sum(bytes + 32, format_checksum(bytes + layout->metadata_offset,
                                        sample->size_bytes - layout->metadata_offset, 0));
    put_sum(bytes + 40, format_checksum(bytes + 8, 32, 0));
}

/* A change is four bytes: the file and the part, a 16-bit offset in that, and the new value. */
static void apply(unsigned file, const uint8_t *data, size_t size)
{
    struct sample *sample = &samples[file + (data[0] & WITH_DISK ? 2 : 0)];
    size_t tail = sample->layout.table_offset, tail_bytes = sample->size_bytes - tail;

    memcpy(sample->changed, sample->sound, SNAPSHOT_HEADER_BYTES);
    memcpy(sample->changed + tail, sample->sound + tail, tail_bytes);
    for (size_t i = 1; i + 4 <= size; i += 4) {
        const struct part *part = &sample->parts[data[i] / 2 % sample->part_count];
        size_t offset = (size_t)data[i + 1] << 8 | data[i + 2];

        if (data[i] % 2 == file)
            sample->changed[part->offset + offset % part->length] = data[i + 3];
    }
    if (!(data[0] & KEEP_CHECKSUMS))
        seal(sample);
    require(!pwrite_all(sample->fd, sample->changed, SNAPSHOT_HEADER_BYTES, 0) &&
            !pwrite_all(sample->fd, sample->changed + tail, tail_bytes, tail));
}

static bool reads_whole(const char *path)
{
    static uint8_t page[64 * KIB];
    struct image *image = NULL;
    int ret = image_open(path, &image, NULL);

    for (uint64_t i = 0, zero = 0; !ret && i < image->layers[0]->metadata.all_pages; i++)
        ret = image_read(image, i, 1, page, &zero, NULL);
    image_put(image);
    return !ret;
}

static void restore(const char *path, enum vmm_load load)
{
    struct vmm_disk disk = {.size = sizeof(disk), .path = disk_path, .cow = true};
    struct vmm_config config = {.size = sizeof(config), .disks = &disk, .disk_count = 1};
    struct vmm_restore options = {
        .size = sizeof(options), .path = path, .load = load, .paused = true, .no_prefetch = true};
    struct vmm_error error = {0};
    struct vmm *vm;

    if (!vmm_create(&config, &vm, NULL))
        require(!vmm_restore(vm, &options, &error) || error.message[0]);
    vmm_destroy(vm);
}

static void read_device(void *opaque, const struct vmm_device_info *device)
{
    *(size_t *)opaque += strlen(device->id) + (device->path ? strlen(device->path) : 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct vmm_snapshot_info info = {.size = sizeof(info)};
    const char *path = samples[size && data[0] & WITH_DISK ? 3 : 1].path;
    size_t text_bytes = 0;
    bool readable;

    if (!size)
        return 0;
    apply(0, data, size);
    apply(1, data, size);
    vmm_inspect(path, &info, read_device, &text_bytes, NULL);
    readable = reads_whole(path);
    require(vmm_verify(path, NULL, NULL) || readable);
    require(readable || size > 4);
    if ((data[0] & RESTORE) == RESTORE)
        restore(path, data[0] & EAGER ? VMM_LOAD_EAGER : VMM_LOAD_LAZY);
    return 0;
}
