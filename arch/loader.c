#include "arch/loader.h"

#include <elf.h>
#include <inttypes.h>
#include <string.h>

#include "vmm/base/util.h"

#define ARM64_MAGIC_OFFSET  0x38
#define ZBOOT_MAGIC_OFFSET  4
#define XEN_NOTE_PVH_ENTRY  18
#define MAX_NOTE_BYTES      (64 * KIB)
#define MAX_PROGRAM_HEADERS 256
#define INITRD_ALIGNMENT    (64 * KIB) /* the largest page that a guest may use */

bool kernel_read(const struct kernel *kernel, uint64_t offset, void *buffer, size_t length)
{
    if (!range_within(offset, length, kernel->file->size_bytes))
        return false;
    memcpy(buffer, kernel->file->data + offset, length);
    return true;
}

static bool has_magic(const struct kernel *kernel, uint64_t offset, const char magic[4])
{
    char found[4];

    return kernel_read(kernel, offset, found, sizeof(found)) &&
           memcmp(found, magic, sizeof(found)) == 0;
}

int kernel_truncated(const struct kernel *kernel, struct vmm_error *err)
{
    return error_set(err, ENOEXEC, "the kernel %s is truncated; copy it again", kernel->file->name);
}

int kernel_add_segment(struct kernel *kernel, struct kernel_segment segment, uint64_t memory_bytes,
                       struct vmm_error *err)
{
    memory_bytes = max_u64(memory_bytes, segment.file_bytes);
    if (!range_within(segment.file_offset, segment.file_bytes, kernel->file->size_bytes))
        return kernel_truncated(kernel, err);
    if (segment.gpa < kernel->min_gpa ||
        !range_within(segment.gpa, memory_bytes, kernel->limit_gpa))
        return error_set(err, ENOEXEC,
                         "the kernel %s loads at %#" PRIx64 ", but must fit between %#" PRIx64
                         " and %#" PRIx64,
                         kernel->file->name, segment.gpa, kernel->min_gpa, kernel->limit_gpa);
    if (kernel->segment_count == KERNEL_MAX_SEGMENTS)
        return error_set(err, ENOEXEC, "the kernel %s has more than %d segments",
                         kernel->file->name, KERNEL_MAX_SEGMENTS);
    kernel->segments[kernel->segment_count++] = segment;
    kernel->end_gpa = max_u64(kernel->end_gpa, segment.gpa + memory_bytes);
    return 0;
}

static void find_pvh_entry(struct kernel *kernel, const Elf64_Phdr *notes)
{
    uint64_t offset = notes->p_offset, limit = min_u64(notes->p_filesz, MAX_NOTE_BYTES);
    Elf64_Nhdr note;
    uint32_t entry;

    while (offset - notes->p_offset < limit && kernel_read(kernel, offset, &note, sizeof(note))) {
        uint64_t name = offset + sizeof(note), value = name + align_up(note.n_namesz, 4);

        if (note.n_type == XEN_NOTE_PVH_ENTRY && has_magic(kernel, name, "Xen") &&
            kernel_read(kernel, value, &entry, sizeof(entry))) {
            kernel->pvh = true;
            kernel->entry_gpa = entry;
        }
        offset = value + align_up(note.n_descsz, 4);
    }
}

static bool read_phdr(const struct kernel *kernel, uint64_t table, uint64_t index, Elf64_Phdr *phdr)
{
    Elf32_Phdr narrow;

    if (!kernel->elf32)
        return kernel_read(kernel, table + index * sizeof(*phdr), phdr, sizeof(*phdr));
    if (!kernel_read(kernel, table + index * sizeof(narrow), &narrow, sizeof(narrow)))
        return false;
    *phdr = (Elf64_Phdr){.p_type = narrow.p_type,
                         .p_offset = narrow.p_offset,
                         .p_paddr = narrow.p_paddr,
                         .p_filesz = narrow.p_filesz,
                         .p_memsz = narrow.p_memsz};
    return true;
}

static int parse_elf(struct kernel *kernel, struct vmm_error *err)
{
    const char *name = kernel->file->name;
    union {
        Elf64_Ehdr wide;
        Elf32_Ehdr narrow;
    } header;
    uint64_t table, count;
    int ret = 0;

    if (!kernel_read(kernel, 0, &header, sizeof(header)))
        return kernel_truncated(kernel, err);
    kernel->elf32 = header.wide.e_ident[EI_CLASS] != ELFCLASS64;
    kernel->entry_gpa = header.wide.e_entry;
    table = kernel->elf32 ? header.narrow.e_phoff : header.wide.e_phoff;
    count = kernel->elf32 ? header.narrow.e_phnum : header.wide.e_phnum;

    for (uint64_t i = 0; !ret && i < min_u64(count, MAX_PROGRAM_HEADERS); i++) {
        Elf64_Phdr phdr;

        if (!read_phdr(kernel, table, i, &phdr))
            return kernel_truncated(kernel, err);
        if (phdr.p_type == PT_INTERP)
            return error_set(err, ENOEXEC, "%s is a program, not a kernel", name);
        if (phdr.p_type == PT_NOTE)
            find_pvh_entry(kernel, &phdr);
        if (phdr.p_type == PT_LOAD && phdr.p_memsz)
            ret = kernel_add_segment(
                kernel, (struct kernel_segment){phdr.p_paddr, phdr.p_offset, phdr.p_filesz},
                phdr.p_memsz, err);
    }
    if (!ret && kernel->elf32 && !kernel->pvh)
        return error_set(err, ENOEXEC, "the kernel %s is 32-bit and has no PVH note", name);
    if (!ret && (kernel->entry_gpa < kernel->min_gpa || kernel->entry_gpa >= kernel->end_gpa))
        return error_set(err, ENOEXEC,
                         "the kernel %s starts at %#" PRIx64 ", where it loads nothing", name,
                         kernel->entry_gpa);
    return ret;
}

/* NULL if it is no kernel. */
static const char *architecture_of(const struct kernel *kernel)
{
    uint16_t machine;

    if (kernel->elf && kernel_read(kernel, offsetof(Elf64_Ehdr, e_machine), &machine, 2))
        return machine == EM_X86_64 || machine == EM_386 ? "x86-64"
               : machine == EM_AARCH64                   ? "arm64"
                                                         : "another architecture";
    if (has_magic(kernel, BZIMAGE_MAGIC_OFFSET, "HdrS"))
        return "x86-64";
    return has_magic(kernel, ARM64_MAGIC_OFFSET, "ARMd") ? "arm64" : NULL;
}

int kernel_open(struct kernel *kernel, const char *host, struct vmm_error *err)
{
    static const struct {
        const char *magic, *program;
    } packers[] = {{"\x28\xb5\x2f\xfd", "zstd"},
                   {"\3757zXZ", "xz"},
                   {"BZh", "bzip2"},
                   {"\x04\x22\x4d\x18", "lz4"},
                   {"\x02\x21\x4c\x18", "lz4"}};
    const char *name = kernel->file->name, *architecture;

    kernel->elf = has_magic(kernel, 0, ELFMAG);
    architecture = architecture_of(kernel);
    if (!architecture && has_magic(kernel, ZBOOT_MAGIC_OFFSET, "zimg"))
        return error_set(err, ENOEXEC,
                         "the kernel %s is packed for EFI firmware (zboot); give the Image that is "
                         "inside it",
                         name);
    for (size_t i = 0; !architecture && i < ARRAY_SIZE(packers); i++)
        if (has_magic(kernel, 0, packers[i].magic))
            return error_set(err, ENOEXEC,
                             "the kernel %s is compressed with %s; unpack it with '%s -d'", name,
                             packers[i].program, packers[i].program);
    if (!architecture)
        return error_set(err, ENOEXEC,
                         "%s is not a kernel, or is truncated; give a bzImage, an ELF or an arm64 "
                         "Image",
                         name);
    if (strcmp(architecture, host) != 0)
        return error_set(err, ENOEXEC, "the kernel %s is for %s, and this host is %s", name,
                         architecture, host);
    return kernel->elf ? parse_elf(kernel, err) : 0;
}

int kernel_load(const struct kernel *kernel, const struct boot_file *initrd,
                struct guest_memory *memory, uint64_t *initrd_gpa, struct vmm_error *err)
{
    const struct memory_region *ram = &memory->regions[0];
    uint64_t initrd_bytes = align_up(initrd->size_bytes, INITRD_ALIGNMENT);
    uint64_t end_gpa = align_up(kernel->end_gpa, INITRD_ALIGNMENT) + initrd_bytes;
    uint64_t top_gpa =
        align_down(min_u64(ram->gpa + ram->size_bytes, kernel->initrd_limit_gpa), INITRD_ALIGNMENT);
    int ret = 0;

    if (end_gpa - ram->gpa > memory->size_bytes)
        return error_set(err, ENOMEM,
                         "too little memory: loading %s%s takes %" PRIu64
                         " MiB, and the VM has %" PRIu64 "; give it more",
                         kernel->file->name, initrd_bytes ? " and its initrd" : "",
                         div_round_up(end_gpa - ram->gpa, MIB), memory->size_bytes / MIB);
    if (initrd_bytes && end_gpa > top_gpa)
        return error_set(err, EFBIG, "the initrd %s is too large for this kernel", initrd->name);
    for (unsigned i = 0; !ret && i < kernel->segment_count; i++) {
        const struct kernel_segment *segment = &kernel->segments[i];

        ret = memory_write(memory, segment->gpa, kernel->file->data + segment->file_offset,
                           segment->file_bytes);
    }
    *initrd_gpa = initrd_bytes ? top_gpa - initrd_bytes : 0;
    if (!ret && initrd_bytes)
        ret = memory_write(memory, *initrd_gpa, initrd->data, initrd->size_bytes);
    return ret ? error_code(err, ret, "cannot write to guest memory") : 0;
}
