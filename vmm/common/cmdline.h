/* Linux's command line, split as the kernel splits it. */
#pragma once

#include <stdbool.h>

/* Whether one of the kernel's own arguments is exactly `word`. */
bool cmdline_has(const char *cmdline, const char *word);

/*
 * Returns a copy, for free(), with `words` after the kernel's own arguments: before a lone "--",
 * which begins init's, and before an argument whose quote is never closed. NULL if memory ran out.
 */
char *cmdline_insert(const char *cmdline, const char *words);
