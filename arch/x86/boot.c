/* Loads a guest and enters it, by PVH or by Linux's 64-bit boot protocol. */
#include <asm/bootparam.h>
#include <asm/processor-flags.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "arch/loader.h"
#include "arch/x86/x86.h"
#include "vmm/common/cmdline.h"

#define PVH_MAGIC       0x336ec578
#define MEMORY_RAM      1
#define MEMORY_RESERVED 2
#define MAX_MAP_ENTRIES (2 + MEMORY_MAX_REGIONS)
#define LOADER_UNKNOWN  0xff

#define SETUP_HEADER_OFFSET  0x1f1
#define BZIMAGE_MIN_PROTOCOL 0x20c
#define BZIMAGE_ENTRY_OFFSET 0x200
#define SECTOR_BYTES         512

#define TABLE_BYTES      4096
#define TABLE_ENTRIES    512
#define PRESENT_WRITABLE 0x03
#define LARGE_PAGE       0x80
#define EFER_LONG_MODE   0x500

/* Selectors 0x10 and 0x18 are the ones that Linux's boot protocol names. */
#define CODE_SELECTOR 0x10
#define DATA_SELECTOR 0x18
#define TASK_SELECTOR 0x20
#define GDT_CODE_32   0x00cf9b000000ffff
#define GDT_CODE_64   0x00af9b000000ffff
#define GDT_DATA      0x00cf93000000ffff
#define GDT_TASK      0x00008b0000000067

struct pvh_boot_info {
    uint32_t magic, version, flags, module_count;
    uint64_t modules_gpa, cmdline_gpa, rsdp_gpa, memory_map_gpa;
    uint32_t memory_map_entries, reserved;
    struct {
        uint64_t gpa, size_bytes, cmdline_gpa, reserved;
    } initrd;
    struct map_entry {
        uint64_t gpa, size_bytes;
        uint32_t type, reserved;
    } map[MAX_MAP_ENTRIES];
};

/* Under hardware-reduced ACPI, Linux reboots by jumping to the BIOS. This is all of ours. */
static const uint8_t reset_code[] = {
    0xb0, I8042_RESET,        /* mov $I8042_RESET, %al */
    0xe6, I8042_COMMAND_PORT, /* out %al, $I8042_COMMAND_PORT */
};

static struct kvm_segment segment_from(const uint64_t *gdt, uint16_t selector)
{
    uint64_t entry = gdt[selector / sizeof(*gdt)];
    uint8_t in_pages = entry >> 55 & 1;

    return (struct kvm_segment){.limit = in_pages ? UINT32_MAX : (uint16_t)entry,
                                .selector = selector,
                                .type = entry >> 40 & 0xf,
                                .s = entry >> 44 & 1,
                                .present = 1,
                                .l = entry >> 53 & 1,
                                .db = entry >> 54 & 1,
                                .g = in_pages};
}

/* A top table, a table of gigabytes, and four of 2 MiB pages. */
static void write_page_tables(uint8_t *low)
{
    uint64_t *top = (uint64_t *)(low + PAGE_TABLES_GPA);
    uint64_t *gigabytes = top + TABLE_ENTRIES, *pages = gigabytes + TABLE_ENTRIES;

    top[0] = (PAGE_TABLES_GPA + TABLE_BYTES) | PRESENT_WRITABLE;
    for (uint64_t i = 0; i < 4; i++)
        gigabytes[i] = (PAGE_TABLES_GPA + (2 + i) * TABLE_BYTES) | PRESENT_WRITABLE;
    for (uint64_t i = 0; i < 4 * GIB / (2 * MIB); i++)
        pages[i] = i * 2 * MIB | LARGE_PAGE | PRESENT_WRITABLE;
}

int boot_set_mode(int vcpu_fd, uint8_t *low, bool long_mode, struct vmm_error *err)
{
    const uint64_t gdt[] = {0, 0, long_mode ? GDT_CODE_64 : GDT_CODE_32, GDT_DATA, GDT_TASK, 0};
    struct kvm_sregs sregs;
    int ret = kvm_ioctl(vcpu_fd, KVM_GET_SREGS, &sregs, err);

    if (ret)
        return ret;
    memcpy(low + GDT_GPA, gdt, sizeof(gdt));
    sregs.gdt = (struct kvm_dtable){.base = GDT_GPA, .limit = sizeof(gdt) - 1};
    sregs.idt = (struct kvm_dtable){0};
    sregs.cs = segment_from(gdt, CODE_SELECTOR);
    sregs.ds = sregs.es = sregs.fs = sregs.gs = sregs.ss = segment_from(gdt, DATA_SELECTOR);
    sregs.tr = segment_from(gdt, TASK_SELECTOR);
    sregs.cr0 = X86_CR0_PE | X86_CR0_ET;
    if (long_mode) {
        write_page_tables(low);
        sregs.cr0 |= X86_CR0_PG;
        sregs.cr3 = PAGE_TABLES_GPA;
        sregs.cr4 = X86_CR4_PAE;
        sregs.efer = EFER_LONG_MODE;
    }
    return kvm_ioctl(vcpu_fd, KVM_SET_SREGS, &sregs, err);
}

static uint32_t make_memory_map(const struct guest_memory *memory, struct map_entry *map)
{
    uint32_t count = 0;

    map[count++] = (struct map_entry){0, FIRMWARE_GPA, MEMORY_RAM, 0};
    map[count++] =
        (struct map_entry){FIRMWARE_GPA, KERNEL_MIN_GPA - FIRMWARE_GPA, MEMORY_RESERVED, 0};
    for (unsigned i = 0; i < memory->region_count; i++) {
        const struct memory_region *region = &memory->regions[i];
        uint64_t gpa = max_u64(region->gpa, KERNEL_MIN_GPA);

        map[count++] =
            (struct map_entry){gpa, region->gpa + region->size_bytes - gpa, MEMORY_RAM, 0};
    }
    return count;
}

static void write_pvh_info(const struct vm *vm, const struct boot_image *image, uint64_t initrd_gpa,
                           uint8_t *low)
{
    struct pvh_boot_info info = {
        .magic = PVH_MAGIC,
        .version = 1,
        .module_count = image->initrd.data != NULL,
        .modules_gpa = BOOT_INFO_GPA + offsetof(struct pvh_boot_info, initrd),
        .cmdline_gpa = CMDLINE_GPA,
        .rsdp_gpa = ACPI_GPA,
        .memory_map_gpa = BOOT_INFO_GPA + offsetof(struct pvh_boot_info, map),
        .initrd = {.gpa = initrd_gpa, .size_bytes = image->initrd.size_bytes},
    };

    info.memory_map_entries = make_memory_map(vm->memory, info.map);
    memcpy(low + BOOT_INFO_GPA, &info, sizeof(info));
}

static void write_zero_page(const struct vm *vm, const struct boot_image *image,
                            const struct setup_header *header, uint64_t initrd_gpa, uint8_t *low)
{
    struct boot_params *params = (struct boot_params *)(low + BOOT_INFO_GPA);
    struct map_entry map[MAX_MAP_ENTRIES];

    params->hdr = *header;
    params->hdr.boot_flag = 0xaa55;
    memcpy(&params->hdr.header, "HdrS", sizeof(params->hdr.header));
    params->hdr.type_of_loader = LOADER_UNKNOWN;
    params->hdr.cmd_line_ptr = CMDLINE_GPA;
    params->hdr.ramdisk_image = (uint32_t)initrd_gpa;
    params->hdr.ramdisk_size = (uint32_t)image->initrd.size_bytes;
    params->acpi_rsdp_addr = ACPI_GPA;
    params->e820_entries = (uint8_t)make_memory_map(vm->memory, map);
    for (unsigned i = 0; i < params->e820_entries; i++)
        params->e820_table[i] =
            (struct boot_e820_entry){map[i].gpa, map[i].size_bytes, map[i].type};
}

/* Kernels without ACPI learn of virtio devices here. What follows "--" is for init. */
static int write_cmdline(const struct vm *vm, const char *cmdline, size_t max_bytes, char *text,
                         struct vmm_error *err)
{
    char devices[(MAX_SLOTS + 1) * 48] = " ", *whole;
    size_t length = 0;

    for (const struct device_slot *slot = vm->slots; slot < vm->slots + vm->slot_count; slot++)
        if (slot->kind == SLOT_VIRTIO)
            length +=
                (size_t)snprintf(devices + length, sizeof(devices) - length,
                                 " virtio_mmio.device=4K@%#" PRIx64 ":%u", slot->base, slot->irq);
    /* Common in other monitors' examples, these two leave interrupts to a PIC that ACPI denies. */
    if (!cmdline_has(cmdline, "acpi=off"))
        length += (size_t)snprintf(devices + length, sizeof(devices) - length, "%s%s",
                                   cmdline_has(cmdline, "noapic") ? " apic" : "",
                                   cmdline_has(cmdline, "i8042.nopnp") ? " i8042.nopnp=0" : "");
    if (strlen(cmdline) + length > max_bytes)
        return error_set(err, E2BIG,
                         "the command line is too long: it has %zu bytes, the devices add %zu, and "
                         "the kernel takes %zu",
                         strlen(cmdline), length, max_bytes);
    whole = cmdline_insert(cmdline, devices + 1);
    if (!whole)
        return error_no_memory(err);
    snprintf(text, max_bytes + 1, "%s", whole);
    free(whole);
    return 0;
}

static int parse_bzimage(struct kernel *kernel, struct setup_header *header, struct vmm_error *err)
{
    uint64_t size_bytes = kernel->file->size_bytes;
    struct kernel_segment code;
    size_t header_bytes;

    if (!kernel_read(kernel, SETUP_HEADER_OFFSET, header, sizeof(*header)))
        return kernel_truncated(kernel, err);
    if (header->version < BZIMAGE_MIN_PROTOCOL || !(header->xloadflags & XLF_KERNEL_64))
        return error_set(err, ENOEXEC, "the kernel %s is 32-bit or older than Linux 3.8",
                         kernel->file->name);
    /* The header ends where its jump lands. */
    header_bytes = BZIMAGE_MAGIC_OFFSET - SETUP_HEADER_OFFSET + (header->jump >> 8);
    if (header_bytes < sizeof(*header))
        memset((uint8_t *)header + header_bytes, 0, sizeof(*header) - header_bytes);

    code.gpa = header->pref_address;
    code.file_offset =
        (uint64_t)((header->setup_sects ? header->setup_sects : 4) + 1) * SECTOR_BYTES;
    /* The size is in 16-byte units, of which the last may be partial. */
    if (code.file_offset + max_u64(header->syssize, 1) * 16 - 15 > size_bytes)
        return kernel_truncated(kernel, err);
    code.file_bytes = size_bytes - code.file_offset;
    kernel->entry_gpa = code.gpa + BZIMAGE_ENTRY_OFFSET;
    kernel->initrd_limit_gpa = (uint64_t)header->initrd_addr_max + 1;
    return kernel_add_segment(kernel, code, header->init_size, err);
}

static int prepare_entry(struct vm *vm, const struct boot_image *image, const struct kernel *kernel,
                         const struct setup_header *header, uint8_t *low, struct vmm_error *err)
{
    struct kvm_regs regs = {.rip = kernel->entry_gpa, .rflags = X86_EFLAGS_FIXED};
    uint64_t initrd_gpa = 0;
    int ret = kernel_load(kernel, &image->initrd, vm->memory, &initrd_gpa, err);

    if (!ret)
        ret = write_cmdline(vm, image->cmdline, min_u64(header->cmdline_size, KERNEL_CMDLINE_BYTES),
                            (char *)low + CMDLINE_GPA, err);
    if (!ret)
        ret = acpi_write(vm, low, err);
    if (ret)
        return ret;
    mptable_write(vm, low);
    memcpy(low + RESET_VECTOR_GPA, reset_code, sizeof(reset_code));
    if (kernel->pvh) {
        write_pvh_info(vm, image, initrd_gpa, low);
        regs.rbx = BOOT_INFO_GPA;
    } else {
        write_zero_page(vm, image, header, initrd_gpa, low);
        regs.rsi = BOOT_INFO_GPA;
    }
    ret = boot_set_mode(vm->vcpus[0].fd, low, !kernel->pvh, err);
    return ret ? ret : kvm_ioctl(vm->vcpus[0].fd, KVM_SET_REGS, &regs, err);
}

int arch_boot(struct vm *vm, const struct boot_image *image, struct vmm_error *err)
{
    struct kernel kernel = {.file = &image->kernel,
                            .min_gpa = KERNEL_MIN_GPA,
                            .limit_gpa = LOW_RAM_END_GPA,
                            .initrd_limit_gpa = LOW_RAM_END_GPA};
    struct setup_header header = {.cmdline_size = KERNEL_CMDLINE_BYTES};
    struct memory_span low;
    int ret = kernel_open(&kernel, "x86-64", err);

    if (!ret && !kernel.elf)
        ret = parse_bzimage(&kernel, &header, err);
    if (ret)
        return ret;
    ret = memory_acquire(vm->memory, 0, KERNEL_MIN_GPA, MEMORY_WRITE, &low);
    if (ret)
        return error_code(err, ret, "cannot write to guest memory");
    ret = prepare_entry(vm, image, &kernel, &header, low.host, err);
    memory_release(vm->memory, &low);
    return ret ? ret : panic_prepare(vm, image->cmdline, err);
}
