/* Turns the MMU on and calls C, at EL1 with interrupts masked for good: they only end a WFI. */
#define MAIR_DEVICE_NORMAL 0xff04 /* attribute 0 is Device-nGnRE, 1 is write-back */
#define TCR_48_BITS  0x80803510   /* 4 KiB granule, cached and shared walks, no TTBR1 */
#define TCR_IPS_SHIFT 32
#define PARANGE_48_BITS 5
#define SCTLR_MMU_ON 0x30d01805   /* I, C, M and the reserved ones */
#define TABLE_ENTRY  0x3
#define DEVICE_BLOCK 0x0060000000000401
#define NORMAL_BLOCK 0x705
#define RAM_START_GIB 2

    .text
    .globl first_entry, secondary_entry
    /* x0 is the device tree. */
first_entry:
    bl enable_mmu
    ldr x1, =first_stack_end
    mov sp, x1
    b guest_main

    /* x0 is the CPU's number in the top byte, and the end of its stack. */
secondary_entry:
    bl enable_mmu
    and x1, x0, #(1 << 56) - 1
    mov sp, x1
    lsr x0, x0, #56
    b secondary_main

enable_mmu:
    msr daifset, #0xf
    ldr x1, =vectors
    msr vbar_el1, x1
    ldr x1, =MAIR_DEVICE_NORMAL
    msr mair_el1, x1
    mrs x2, id_aa64mmfr0_el1
    and x2, x2, #0xf
    mov x3, #PARANGE_48_BITS
    cmp x2, x3
    csel x2, x2, x3, lo
    ldr x1, =TCR_48_BITS
    orr x1, x1, x2, lsl #TCR_IPS_SHIFT
    msr tcr_el1, x1
    ldr x1, =page_map
    msr ttbr0_el1, x1
    tlbi vmalle1
    dsb nsh
    isb
    ldr x1, =SCTLR_MMU_ON
    msr sctlr_el1, x1
    isb
    ret
    .ltorg

    .balign 2048
vectors:
    .rept 16
    .balign 128
    mrs x0, esr_el1
    mrs x1, elr_el1
    b guest_exception
    .endr

    /* The first 512 GiB, one to one. platform_init() adds the rest. */
    .section .tables, "aw"
    .globl page_map
page_map:
    .quad gib_table + TABLE_ENTRY
    .fill 511, 8, 0
gib_table:
    .set gib, 0
    .rept 512
    .if gib < RAM_START_GIB
    .quad gib << 30 | DEVICE_BLOCK
    .else
    .quad gib << 30 | NORMAL_BLOCK
    .endif
    .set gib, gib + 1
    .endr

    .bss
    .balign 16
    .skip 8192
first_stack_end:

    .section .note.GNU-stack, "", %progbits
