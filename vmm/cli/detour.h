/*
 * The linker sends the program's and the library's calls on paths here (see detour_args in
 * meson.build). Once files are confined, one that the kernel refuses is put to the porter.
 */
#pragma once

void detour_begin(void);

/* Why the porter has just refused this thread a snapshot's base, or NULL. */
const char *detour_reason(void);
