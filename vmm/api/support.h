/* Helpers for the whole executable, which sees nothing of the library's own. Any thread. */
#pragma once

#include <libvmm.h>

#define COUNT(array)          (sizeof(array) / sizeof((array)[0]))
#define MEBIBYTE              (UINT64_C(1) << 20)
#define PRINTF_LIKE(at, from) __attribute__((format(printf, at, from)))

/* Fills `err` with one printable line and returns `code`. An argument may be err->message. */
int fail(struct vmm_error *err, int code, const char *format, ...) PRINTF_LIKE(3, 4);

/* The same for errno, whose text is appended. */
int fail_errno(struct vmm_error *err, const char *format, ...) PRINTF_LIKE(2, 3);

/* Replaces control characters and broken UTF-8, so that text is safe in JSON and on a terminal. */
void make_printable(char *text);

/* Finds the known word that a mistyped one is nearest to. Set `typed`, then offer each. */
struct suggestion {
    const char *typed;
    const char *best; /* NULL while nothing is near */
    size_t distance;
    char text[96];
};

void suggestion_offer(struct suggestion *suggestion, const char *known);

/* "; did you mean PREFIXbest?", or "". */
const char *suggestion_text(struct suggestion *suggestion, const char *prefix);

/* The position of `word` in "one|two|three", or -1. */
int choice_index(const char *choices, const char *word);

uint64_t now_ms(void);

/* Writes everything to a descriptor that may be non-blocking. Safe in a signal handler. */
int write_fully(int fd, const void *data, size_t length);
