/* Loads an Image or an ELF and enters it as Linux asks: at EL1, with the device tree in x0. */
#include <string.h>

#include "arch/arm64/arm64.h"
#include "arch/loader.h"

#define FDT_BYTES          (256 * KIB)
#define OLD_TEXT_OFFSET    0x80000
#define IMAGE_BIG_ENDIAN   0x1
#define INITRD_WINDOW      (32 * GIB)
#define PE_SECTION_BYTES   40
#define PE_RAW_DATA_OFFSET 16

struct image_header {
    uint32_t code[2];
    uint64_t text_offset, image_size, flags, reserved[3];
    uint32_t magic, pe_offset;
};

struct pe_header {
    char magic[4];
    uint16_t machine, section_count;
    uint32_t unused[3];
    uint16_t optional_bytes, flags;
};

/* An Image does not give its file's size, but its EFI header does, if it has one. */
static bool is_whole(const struct kernel *kernel, uint64_t pe_offset)
{
    struct {
        uint32_t size_bytes, offset;
    } last;
    struct pe_header pe;

    if (!pe_offset || !kernel_read(kernel, pe_offset, &pe, sizeof(pe)) ||
        memcmp(pe.magic, "PE\0", sizeof(pe.magic)) != 0 || !pe.section_count)
        return true;
    return kernel_read(kernel,
                       pe_offset + sizeof(pe) + pe.optional_bytes +
                           (uint64_t)(pe.section_count - 1) * PE_SECTION_BYTES + PE_RAW_DATA_OFFSET,
                       &last, sizeof(last)) &&
           range_within(last.offset, last.size_bytes, kernel->file->size_bytes);
}

static int parse_image(struct kernel *kernel, struct vmm_error *err)
{
    struct image_header header;

    if (!kernel_read(kernel, 0, &header, sizeof(header)) || !is_whole(kernel, header.pe_offset))
        return kernel_truncated(kernel, err);
    if (header.flags & IMAGE_BIG_ENDIAN)
        return error_set(err, ENOEXEC, "the kernel %s is big-endian", kernel->file->name);
    kernel->entry_gpa = IMAGE_GPA + (header.image_size ? header.text_offset : OLD_TEXT_OFFSET);
    return kernel_add_segment(
        kernel, (struct kernel_segment){kernel->entry_gpa, 0, kernel->file->size_bytes},
        header.image_size, err);
}

static int describe(struct vm *vm, const struct boot_image *image, uint64_t initrd_gpa,
                    struct vmm_error *err)
{
    struct memory_span tree;
    int ret;

    if (strlen(image->cmdline) > KERNEL_CMDLINE_BYTES)
        return error_set(err, E2BIG,
                         "the command line is too long: it has %zu bytes, and the kernel takes %d",
                         strlen(image->cmdline), KERNEL_CMDLINE_BYTES);
    ret = memory_acquire(vm->memory, FDT_GPA, FDT_BYTES, MEMORY_WRITE, &tree);
    if (ret)
        return error_code(err, ret, "cannot write to guest memory");
    ret = fdt_write(vm, image, initrd_gpa, tree.host, tree.length, err);
    memory_release(vm->memory, &tree);
    return ret;
}

int arch_boot(struct vm *vm, const struct boot_image *image, struct vmm_error *err)
{
    struct kernel kernel = {.file = &image->kernel,
                            .min_gpa = KERNEL_MIN_GPA,
                            .limit_gpa = RAM_GPA + INITRD_WINDOW,
                            .initrd_limit_gpa = RAM_GPA + INITRD_WINDOW};
    uint64_t initrd_gpa = 0, fdt_gpa = FDT_GPA;
    int ret = kernel_open(&kernel, "arm64", err);

    if (!ret && !kernel.elf)
        ret = parse_image(&kernel, err);
    if (!ret)
        ret = kernel_load(&kernel, &image->initrd, vm->memory, &initrd_gpa, err);
    if (!ret)
        ret = describe(vm, image, initrd_gpa, err);
    if (!ret)
        ret = panic_prepare(vm, image->cmdline, err);
    if (!ret)
        ret = register_set(&vm->vcpus[0], CORE_REGISTER(pc), &kernel.entry_gpa, err);
    return ret ? ret : register_set(&vm->vcpus[0], CORE_REGISTER(regs[0]), &fdt_gpa, err);
}
