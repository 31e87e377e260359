/* What both architectures do with an untrusted kernel file: recognise it, read an ELF, copy it. */
#pragma once

#include "vmm/core/arch.h"

#define KERNEL_MAX_SEGMENTS  16
#define KERNEL_CMDLINE_BYTES 2047 /* Linux's limit on both */
#define BZIMAGE_MAGIC_OFFSET 0x202

struct kernel {
    /* The architecture fills these in first. */
    const struct boot_file *file;
    uint64_t min_gpa, limit_gpa; /* where a segment may lie */
    uint64_t initrd_limit_gpa;

    bool elf, elf32;
    bool pvh;
    uint64_t entry_gpa;
    uint64_t end_gpa; /* of all the memory that it needs in order to start */
    unsigned segment_count;
    struct kernel_segment {
        uint64_t gpa, file_offset, file_bytes;
    } segments[KERNEL_MAX_SEGMENTS];
};

/*
 * Refuses all but kernels for `host`, which is "x86-64" or "arm64". An ELF is parsed whole;
 * otherwise the file has the magic number of the architecture's own format, and the rest is its
 * job.
 */
int kernel_open(struct kernel *kernel, const char *host, struct vmm_error *err);

/* False if the file ends too soon. */
bool kernel_read(const struct kernel *kernel, uint64_t offset, void *buffer, size_t length);
int kernel_truncated(const struct kernel *kernel, struct vmm_error *err);

/* Checks that it lies within the file and may lie there in memory. */
int kernel_add_segment(struct kernel *kernel, struct kernel_segment segment, uint64_t memory_bytes,
                       struct vmm_error *err);

/* Copies the kernel to the first region of memory, and the initrd to as high there as it may go. */
int kernel_load(const struct kernel *kernel, const struct boot_file *initrd,
                struct guest_memory *memory, uint64_t *initrd_gpa, struct vmm_error *err);
