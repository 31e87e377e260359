/* Gathers the guest's variables into one section. */
SECTIONS
{
    .bss.apart : { *(.bss.apart) }
    workload_state : { *(.data .data.* .bss .bss.* COMMON) }
}
