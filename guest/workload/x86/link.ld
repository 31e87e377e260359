ENTRY(pvh_start)

PHDRS {
    text PT_LOAD FLAGS(5);
    data PT_LOAD FLAGS(6);
    note PT_NOTE FLAGS(4);
}

SECTIONS {
    . = 1M;
    .text : { *(.tss) *(.text .text.*) } :text
    .note.pvh : { KEEP(*(.note.pvh)) } :text :note
    .rodata : { *(.rodata .rodata.*) } :text
    /* Page tables get pages of their own: shadow paging traps every write to such a page. */
    .tables ALIGN(4K) : { *(.tables) } :data
    .data ALIGN(4K) : { *(.data .data.*) }
    .bss : { *(.bss .bss.* COMMON) }
    image_end = .;
    /DISCARD/ : { *(.note.* .eh_frame .comment) }
}
