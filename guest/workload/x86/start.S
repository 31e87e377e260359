/*
 * From the PVH entry, or a start-up IPI, to ring 3 in as few instructions as possible: some hosts
 * interpret ring 0. Ring 3 has the I/O ports, all memory and interrupts off, and comes back only
 * to halt or to write an MSR.
 */
#define XEN_ELFNOTE_PHYS32_ENTRY 18
#define CR0_LONG_MODE 0x80000033 /* PG, NE, ET, MP, PE */
#define CR4_PAE       0x20
#define MSR_EFER      0xc0000080
#define EFER_LME      0x100
#define USER_RFLAGS   0x3002 /* IOPL 3 */
#define KERNEL_CS     0x08
#define KERNEL_DS     0x10
#define USER_DS       0x1b
#define USER_CS       0x23
#define TABLE_ENTRY   0x27 /* present, writable, user, accessed */
#define LARGE_PAGE    0xe7 /* and dirty, so that the MMU never writes to the tables */
#define LAPIC_ID      0xfee00020
#define STACK_BYTES   8192
#define MAX_CPUS      255
#define TSS_ADDRESS   0x100000 /* link.ld puts it first */

    .section .note.pvh, "a", @note
    .balign 4
    .long 4, 8, XEN_ELFNOTE_PHYS32_ENTRY
    .asciz "Xen"
    .quad pvh_start

.macro enter_long_mode
    mov $CR4_PAE, %eax
    mov %eax, %cr4
    mov $page_map, %eax
    mov %eax, %cr3
    mov $MSR_EFER, %ecx
    mov $EFER_LME, %eax
    xor %edx, %edx
    wrmsr
    mov $CR0_LONG_MODE, %eax
    mov %eax, %cr0
    ljmpl $KERNEL_CS, $long_mode
.endm

    .text
    .code32
    .globl pvh_start
pvh_start:
    lgdt gdt_pointer
    mov $first_frame, %esp
    enter_long_mode

    /* Copied to a page below 1 MiB. */
    .code16
    .globl trampoline, trampoline_end
trampoline:
    lgdtl %cs:gdt_pointer - trampoline
    mov $secondary_frame, %esp
    enter_long_mode
gdt_pointer:
    .word gdt_end - gdt - 1
    .long gdt
trampoline_end:

    .code64
long_mode:
    mov %esp, %esp
    mov $KERNEL_DS, %eax
    mov %eax, %ss
    lidt idt_pointer
    mov $16, %eax
    lock xadd %eax, next_tss_selector
    ltr %ax
    iretq

first_in_ring3:
    mov %ebx, %edi
    call guest_main

secondary_in_ring3:
    mov $LAPIC_ID, %eax
    mov (%rax), %edi
    shr $24, %edi
    imul $STACK_BYTES, %rdi, %rsp
    add secondary_stacks_gpa, %rsp
    call secondary_main

    /*
     * void ring0_halt(void) and void ring0_write_msr(uint32_t msr, uint32_t value)
     *
     * The way in is an invalid opcode, since SYSCALL does not leave ring 3 on software-based KVM.
     * The caller brings the frame to return with, so all CPUs can share a stack that nobody reads.
     */
    .globl ring0_halt, ring0_write_msr
ring0_halt:
    xor %edi, %edi
ring0_write_msr:
    mov %rsp, %rax
    push $USER_DS
    push %rax
    push $USER_RFLAGS
    push $USER_CS
    push $1f
    mov %rsp, %r8
    ud2
1:  ret

    .globl call_entry, wake_entry
call_entry:
    mov %edi, %ecx
    jrcxz 1f
    mov %esi, %eax
    xor %edx, %edx
    wrmsr
    jmp wake_entry
1:  sti
    hlt
    /* Interrupts arrive only at the HLT above, so their handler simply ends the call. */
wake_entry:
    mov %r8, %rsp
    iretq

    /* Other exceptions are handled in ring 3, on the CPU's own stack. A stub every 16 bytes. */
    .balign 16
    .globl exception_entries
exception_entries:
    .set vector, 0
    .rept 32
    .balign 16
    mov $vector, %edi
    jmp exception
    .set vector, vector + 1
    .endr
exception:
    /* The frame ends at a 16-byte boundary, so the alignment tells whether it has an error code. */
    or $8, %rsp
    pop %rsi
    call guest_exception

    .section .tss, "a"
tss:
    .long 0
    .quad ring0_stack_end
    .fill 45, 2, 0
    .word io_bitmap - tss
    /* Allows every port below 0x400. Software-based KVM does not honour IOPL, and QEMU's emulator
       ignores this bitmap once KVM has reloaded the TSS as busy, so it takes both. */
io_bitmap:
    .fill 0x400 / 8, 1, 0
    .byte 0xff
tss_end:

    .data
    .balign 8
gdt:
    .quad 0
    .quad 0x00af9b000000ffff /* KERNEL_CS */
    .quad 0x00cf93000000ffff /* KERNEL_DS */
    .quad 0x00cff3000000ffff /* USER_DS */
    .quad 0x00affb000000ffff /* USER_CS */
    /* Loading a TSS marks its descriptor busy, so each CPU takes its own. */
tss_descriptors:
    .rept MAX_CPUS
    .quad 0x0000890000000000 | TSS_ADDRESS << 16 | (tss_end - tss - 1), 0
    .endr
gdt_end:
next_tss_selector:
    .quad tss_descriptors - gdt
first_frame:
    .quad first_in_ring3, USER_CS, USER_RFLAGS, first_stack_end, USER_DS
secondary_frame:
    .quad secondary_in_ring3, USER_CS, USER_RFLAGS, 0, USER_DS
idt_pointer:
    .word 64 * 16 - 1
    .quad idt

    /* The first 4 GiB, one to one. platform_init() adds the rest. */
    .section .tables, "aw"
    .globl page_map
page_map:
    .quad gib_table + TABLE_ENTRY
    .fill 511, 8, 0
gib_table:
    .irp gib, 0, 1, 2, 3
    .quad low_directories + \gib * 4096 + TABLE_ENTRY
    .endr
    .fill 508, 8, 0
low_directories:
    .set block, 0
    .rept 4 * 512
    .quad block << 21 | LARGE_PAGE
    .set block, block + 1
    .endr

    .bss
    .balign 16
    .skip STACK_BYTES
first_stack_end:
    .skip 128
ring0_stack_end:

    .section .note.GNU-stack, "", @progbits
