ENTRY(first_entry)

PHDRS {
    text PT_LOAD FLAGS(5);
    data PT_LOAD FLAGS(6);
}

SECTIONS {
    . = 0x80000000 + 1M;
    .text : { *(.text .text.*) } :text
    .rodata : { *(.rodata .rodata.*) }
    .tables ALIGN(4K) : { *(.tables) } :data
    .data : { *(.data .data.*) }
    .bss : { *(.bss .bss.* COMMON) }
    image_end = .;
    /DISCARD/ : { *(.note.* .eh_frame .comment) }
}
