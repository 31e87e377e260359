/* Recognises an untrusted kernel file, and says what to copy where and how to enter it. */
#pragma once

#include "vmm/core/arch.h"

#define KERNEL_MAX_SEGMENTS 16

/* Where a bzImage, and the zero page, keep Linux's setup header. */
#define SETUP_HEADER_OFFSET 0x1f1

struct kernel {
    bool pvh; /* or else Linux's 64-bit boot protocol */
    uint64_t entry_gpa;
    uint64_t end_gpa; /* of all the memory that it needs in order to start */
    uint64_t initrd_limit_gpa;
    size_t max_cmdline_bytes;
    size_t setup_header_bytes; /* 0 unless it is a bzImage */
    unsigned segment_count;
    struct kernel_segment {
        uint64_t gpa, file_offset, file_bytes;
    } segments[KERNEL_MAX_SEGMENTS];
};

/* On success every segment lies within the file, and in memory between 1 MiB and end_gpa. */
int kernel_parse(const struct boot_file *file, struct kernel *kernel, struct vmm_error *err);
