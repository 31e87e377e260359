/* Loads a guest and enters it, by PVH or by Linux's 64-bit boot protocol. */
#include <asm/bootparam.h>
#include <asm/processor-flags.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "arch/x86/kernel.h"
#include "arch/x86/x86.h"

#define PVH_MAGIC       0x336ec578
#define MEMORY_RAM      1
#define MEMORY_RESERVED 2
#define MAX_MAP_ENTRIES (2 + MEMORY_MAX_REGIONS)
#define LOADER_UNKNOWN  0xff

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
                            const struct kernel *kernel, uint64_t initrd_gpa, uint8_t *low)
{
    struct boot_params *params = (struct boot_params *)(low + BOOT_INFO_GPA);
    struct map_entry map[MAX_MAP_ENTRIES];

    params->hdr.boot_flag = 0xaa55;
    memcpy(&params->hdr.header, "HdrS", sizeof(params->hdr.header));
    if (kernel->setup_header_bytes)
        memcpy(&params->hdr, image->kernel.data + SETUP_HEADER_OFFSET, kernel->setup_header_bytes);
    params->hdr.type_of_loader = LOADER_UNKNOWN;
    params->hdr.cmd_line_ptr = CMDLINE_GPA;
    params->hdr.ramdisk_image = image->initrd.data ? (uint32_t)initrd_gpa : 0;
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
    const char *for_init = strstr(cmdline, " -- ");
    char devices[MAX_SLOTS * 48] = "";
    size_t length = 0;

    if (!for_init)
        for_init = cmdline + strlen(cmdline);
    for (const struct device_slot *slot = vm->slots; slot < vm->slots + vm->slot_count; slot++)
        if (slot->kind == SLOT_VIRTIO)
            length +=
                (size_t)snprintf(devices + length, sizeof(devices) - length,
                                 " virtio_mmio.device=4K@%#" PRIx64 ":%u", slot->base, slot->irq);
    if (strlen(cmdline) + length > max_bytes)
        return error_set(err, E2BIG,
                         "the command line is too long: it has %zu bytes, the devices add %zu, and "
                         "the kernel takes %zu",
                         strlen(cmdline), length, max_bytes);
    snprintf(text, max_bytes + 1, "%.*s%s%s", (int)(for_init - cmdline), cmdline, devices,
             for_init);
    return 0;
}

/* Copies the kernel, and the initrd to as high as it may go. */
static int load_files(struct vm *vm, const struct boot_image *image, const struct kernel *kernel,
                      uint64_t *initrd_gpa, struct vmm_error *err)
{
    uint64_t initrd_bytes = align_up(image->initrd.size_bytes, TABLE_BYTES);
    uint64_t needed_bytes = align_up(kernel->end_gpa, TABLE_BYTES) + initrd_bytes;
    uint64_t top_gpa = min_u64(vm->memory->regions[0].size_bytes,
                               align_down(kernel->initrd_limit_gpa, TABLE_BYTES));
    int ret = 0;

    if (needed_bytes > vm->memory->size_bytes)
        return error_set(err, ENOMEM,
                         "too little memory: loading %s%s takes %" PRIu64
                         " MiB, and the VM has %" PRIu64 "; give it more",
                         image->kernel.name, initrd_bytes ? " and its initrd" : "",
                         div_round_up(needed_bytes, MIB), vm->memory->size_bytes / MIB);
    if (initrd_bytes && needed_bytes > top_gpa)
        return error_set(err, EFBIG, "the initrd %s does not fit below %" PRIu64 " MiB",
                         image->initrd.name, top_gpa / MIB);
    for (unsigned i = 0; !ret && i < kernel->segment_count; i++) {
        const struct kernel_segment *segment = &kernel->segments[i];

        ret = memory_write(vm->memory, segment->gpa, image->kernel.data + segment->file_offset,
                           segment->file_bytes);
    }
    *initrd_gpa = top_gpa - initrd_bytes;
    if (!ret && initrd_bytes)
        ret = memory_write(vm->memory, *initrd_gpa, image->initrd.data, image->initrd.size_bytes);
    return ret ? error_code(err, ret, "cannot write to guest memory") : 0;
}

static int prepare_entry(struct vm *vm, const struct boot_image *image, const struct kernel *kernel,
                         uint64_t initrd_gpa, uint8_t *low, struct vmm_error *err)
{
    struct kvm_regs regs = {.rip = kernel->entry_gpa, .rflags = X86_EFLAGS_FIXED};
    int ret = write_cmdline(vm, image->cmdline, kernel->max_cmdline_bytes,
                            (char *)low + CMDLINE_GPA, err);

    if (kernel->pvh) {
        write_pvh_info(vm, image, initrd_gpa, low);
        regs.rbx = BOOT_INFO_GPA;
    } else {
        write_zero_page(vm, image, kernel, initrd_gpa, low);
        regs.rsi = BOOT_INFO_GPA;
    }
    mptable_write(vm, low);
    if (!ret)
        ret = acpi_write(vm, low, err);
    if (!ret)
        ret = boot_set_mode(vm->vcpus[0].fd, low, !kernel->pvh, err);
    return ret ? ret : kvm_ioctl(vm->vcpus[0].fd, KVM_SET_REGS, &regs, err);
}

int arch_boot(struct vm *vm, const struct boot_image *image, struct vmm_error *err)
{
    struct memory_span low;
    struct kernel kernel;
    uint64_t initrd_gpa = 0;
    int ret = kernel_parse(&image->kernel, &kernel, err);

    if (!ret)
        ret = load_files(vm, image, &kernel, &initrd_gpa, err);
    if (ret)
        return ret;
    ret = memory_acquire(vm->memory, 0, KERNEL_MIN_GPA, MEMORY_WRITE, &low);
    if (ret)
        return error_code(err, ret, "cannot write to guest memory");
    ret = prepare_entry(vm, image, &kernel, initrd_gpa, low.host, err);
    memory_release(vm->memory, &low);
    return ret;
}
