#include "arch/x86/kernel.h"

#include <asm/bootparam.h>
#include <elf.h>
#include <inttypes.h>
#include <string.h>

#include "arch/x86/layout.h"

#define LINUX_CMDLINE_BYTES 2047
#define XEN_NOTE_PVH_ENTRY  18

#define BZIMAGE_MAGIC_OFFSET 0x202
#define BZIMAGE_MIN_PROTOCOL 0x20c
#define BZIMAGE_ENTRY_OFFSET 0x200
#define SECTOR_BYTES         512
#define ARM64_MAGIC_OFFSET   0x38
#define ZBOOT_MAGIC_OFFSET   4

static bool read_at(const struct boot_file *file, uint64_t offset, void *buffer, size_t length)
{
    if (!range_within(offset, length, file->size_bytes))
        return false;
    memcpy(buffer, file->data + offset, length);
    return true;
}

static bool has_magic(const struct boot_file *file, uint64_t offset, const char magic[4])
{
    return range_within(offset, 4, file->size_bytes) && memcmp(file->data + offset, magic, 4) == 0;
}

static int truncated(const struct boot_file *file, struct vmm_error *err)
{
    return error_set(err, ENOEXEC, "the kernel %s is truncated; copy it again", file->name);
}

static int add_segment(const struct boot_file *file, struct kernel *kernel,
                       struct kernel_segment segment, uint64_t memory_bytes, struct vmm_error *err)
{
    memory_bytes = max_u64(memory_bytes, segment.file_bytes);
    if (!range_within(segment.file_offset, segment.file_bytes, file->size_bytes))
        return truncated(file, err);
    if (segment.gpa < KERNEL_MIN_GPA || !range_within(segment.gpa, memory_bytes, LOW_RAM_END_GPA))
        return error_set(err, ENOEXEC,
                         "the kernel %s loads at %#" PRIx64 ", but must fit between 1 MiB and "
                         "3 GiB",
                         file->name, segment.gpa);
    if (kernel->segment_count == KERNEL_MAX_SEGMENTS)
        return error_set(err, ENOEXEC, "the kernel %s has more than %d segments", file->name,
                         KERNEL_MAX_SEGMENTS);
    kernel->segments[kernel->segment_count++] = segment;
    kernel->end_gpa = max_u64(kernel->end_gpa, segment.gpa + memory_bytes);
    return 0;
}

static int parse_bzimage(const struct boot_file *file, struct kernel *kernel, struct vmm_error *err)
{
    struct setup_header header;
    struct kernel_segment code;

    if (!read_at(file, SETUP_HEADER_OFFSET, &header, sizeof(header)))
        return truncated(file, err);
    if (header.version < BZIMAGE_MIN_PROTOCOL || !(header.xloadflags & XLF_KERNEL_64))
        return error_set(err, ENOEXEC, "the kernel %s is 32-bit or older than Linux 3.8",
                         file->name);
    code.gpa = header.pref_address;
    code.file_offset = (uint64_t)((header.setup_sects ? header.setup_sects : 4) + 1) * SECTOR_BYTES;
    /* The header counts 16-byte units, of which the last may be partial. */
    if (code.file_offset + max_u64(header.syssize, 1) * 16 - 15 > file->size_bytes)
        return truncated(file, err);
    code.file_bytes = file->size_bytes - code.file_offset;

    kernel->entry_gpa = code.gpa + BZIMAGE_ENTRY_OFFSET;
    kernel->initrd_limit_gpa = (uint64_t)header.initrd_addr_max + 1;
    kernel->max_cmdline_bytes = min_u64(header.cmdline_size, LINUX_CMDLINE_BYTES);
    /* The header ends where its jump lands. */
    kernel->setup_header_bytes =
        min_u64(sizeof(header), BZIMAGE_MAGIC_OFFSET - SETUP_HEADER_OFFSET + (header.jump >> 8));
    return add_segment(file, kernel, code, header.init_size, err);
}

static void find_pvh_entry(const struct boot_file *file, const Elf64_Phdr *notes,
                           struct kernel *kernel)
{
    uint64_t offset = notes->p_offset, limit = min_u64(notes->p_filesz, 64 * KIB);
    Elf64_Nhdr note;
    uint32_t entry;

    while (offset - notes->p_offset < limit && read_at(file, offset, &note, sizeof(note))) {
        uint64_t name = offset + sizeof(note), value = name + align_up(note.n_namesz, 4);

        if (note.n_type == XEN_NOTE_PVH_ENTRY && has_magic(file, name, "Xen") &&
            read_at(file, value, &entry, sizeof(entry))) {
            kernel->pvh = true;
            kernel->entry_gpa = entry;
        }
        offset = value + align_up(note.n_descsz, 4);
    }
}

/* Reads a program header of either class. */
static bool read_phdr(const struct boot_file *file, bool wide, uint64_t offset, Elf64_Phdr *phdr)
{
    Elf32_Phdr narrow;

    if (wide)
        return read_at(file, offset, phdr, sizeof(*phdr));
    if (!read_at(file, offset, &narrow, sizeof(narrow)))
        return false;
    *phdr = (Elf64_Phdr){.p_type = narrow.p_type,
                         .p_offset = narrow.p_offset,
                         .p_paddr = narrow.p_paddr,
                         .p_filesz = narrow.p_filesz,
                         .p_memsz = narrow.p_memsz};
    return true;
}

static int parse_elf(const struct boot_file *file, struct kernel *kernel, struct vmm_error *err)
{
    union {
        Elf64_Ehdr wide;
        Elf32_Ehdr narrow;
    } header;
    uint64_t offset, count, stride;
    bool wide;
    int ret = 0;

    if (!read_at(file, 0, &header, sizeof(header)))
        return truncated(file, err);
    wide = header.wide.e_ident[EI_CLASS] == ELFCLASS64;
    if (header.wide.e_machine != EM_X86_64 && header.wide.e_machine != EM_386)
        return error_set(err, ENOEXEC, "the kernel %s is for %s, and this host is x86-64",
                         file->name,
                         header.wide.e_machine == EM_AARCH64 ? "arm64" : "another architecture");
    offset = wide ? header.wide.e_phoff : header.narrow.e_phoff;
    count = min_u64(wide ? header.wide.e_phnum : header.narrow.e_phnum, 256);
    stride = wide ? sizeof(Elf64_Phdr) : sizeof(Elf32_Phdr);
    kernel->entry_gpa = header.wide.e_entry;

    for (uint64_t i = 0; !ret && i < count; i++) {
        Elf64_Phdr phdr;

        if (!read_phdr(file, wide, offset + i * stride, &phdr))
            return truncated(file, err);
        if (phdr.p_type == PT_INTERP)
            return error_set(err, ENOEXEC, "%s is a program, not a kernel", file->name);
        if (phdr.p_type == PT_NOTE)
            find_pvh_entry(file, &phdr, kernel);
        if (phdr.p_type == PT_LOAD && phdr.p_memsz)
            ret = add_segment(file, kernel,
                              (struct kernel_segment){phdr.p_paddr, phdr.p_offset, phdr.p_filesz},
                              phdr.p_memsz, err);
    }
    if (!ret && !wide && !kernel->pvh)
        return error_set(err, ENOEXEC, "the kernel %s is 32-bit and has no PVH note", file->name);
    if (!ret && (kernel->entry_gpa < KERNEL_MIN_GPA || kernel->entry_gpa >= kernel->end_gpa))
        return error_set(err, ENOEXEC,
                         "the kernel %s starts at %#" PRIx64 ", where it loads nothing", file->name,
                         kernel->entry_gpa);
    return ret;
}

int kernel_parse(const struct boot_file *file, struct kernel *kernel, struct vmm_error *err)
{
    *kernel = (struct kernel){.initrd_limit_gpa = LOW_RAM_END_GPA,
                              .max_cmdline_bytes = LINUX_CMDLINE_BYTES};
    if (has_magic(file, 0, ELFMAG))
        return parse_elf(file, kernel, err);
    if (has_magic(file, BZIMAGE_MAGIC_OFFSET, "HdrS"))
        return parse_bzimage(file, kernel, err);
    if (has_magic(file, ARM64_MAGIC_OFFSET, "ARMd") || has_magic(file, ZBOOT_MAGIC_OFFSET, "zimg"))
        return error_set(err, ENOEXEC, "the kernel %s is for arm64, and this host is x86-64",
                         file->name);
    return error_set(err, ENOEXEC, "%s is not a kernel, or is truncated; give a bzImage or an ELF",
                     file->name);
}
