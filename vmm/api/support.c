#include "vmm/api/support.h"

#include <ctype.h>
#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define LONGEST_WORD 48

int fail(struct vmm_error *err, int code, const char *format, ...)
{
    struct vmm_error made = {.code = code};
    va_list args;

    va_start(args, format);
    vsnprintf(made.message, sizeof(made.message), format, args);
    va_end(args);
    make_printable(made.message);
    *err = made;
    return code;
}

int fail_errno(struct vmm_error *err, const char *format, ...)
{
    int number = errno ? errno : EIO;
    char what[sizeof(err->message) - 64];
    va_list args;

    va_start(args, format);
    vsnprintf(what, sizeof(what), format, args);
    va_end(args);
    return fail(err, -number, "%s: %s", what, strerror(number));
}

/* The length of the UTF-8 sequence at `text`, or 0 if it is malformed or a control character. */
static size_t printable_length(const unsigned char *text)
{
    static const uint32_t least[] = {0, 0, 0xa0, 0x800, 0x10000};

    if (text[0] < 0x80)
        return text[0] >= ' ' && text[0] != 0x7f;
    if (text[0] < 0xc0 || text[0] >= 0xf8)
        return 0;

    size_t length = 2 + (size_t)(text[0] >= 0xe0) + (size_t)(text[0] >= 0xf0);
    uint32_t point = text[0] & (0x7fU >> length);

    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        point = point << 6 | (text[i] & 0x3f);
    }
    if (point < least[length] || point > 0x10ffff || (point >= 0xd800 && point <= 0xdfff))
        return 0;
    return length;
}

void make_printable(char *text)
{
    while (*text) {
        size_t length = printable_length((const unsigned char *)text);

        if (length)
            text += length;
        else
            *text++ = '?';
    }
}

static size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* Insertions, deletions, replacements and swaps of neighbours, whatever the case. */
static size_t edit_distance(const char *a, size_t a_length, const char *b, size_t b_length)
{
    unsigned char cost[LONGEST_WORD + 1][LONGEST_WORD + 1] = {0};

    for (size_t i = 0; i <= a_length; i++) {
        for (size_t j = 0; j <= b_length; j++) {
            size_t best = i + j;

            if (i && j) {
                bool differ = tolower((unsigned char)a[i - 1]) != tolower((unsigned char)b[j - 1]);

                best = smaller(cost[i - 1][j], cost[i][j - 1]) + 1;
                best = smaller(best, (size_t)cost[i - 1][j - 1] + differ);
            }
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = smaller(best, (size_t)cost[i - 2][j - 2] + 1);
            cost[i][j] = (unsigned char)best;
        }
    }
    return cost[a_length][b_length];
}

void suggestion_offer(struct suggestion *suggestion, const char *known)
{
    size_t typed_length = strlen(suggestion->typed), known_length = strlen(known);

    if (typed_length > LONGEST_WORD || known_length > LONGEST_WORD)
        return;

    size_t distance = edit_distance(suggestion->typed, typed_length, known, known_length);
    bool part = typed_length >= 3 && strstr(known, suggestion->typed);

    if (distance > 1 + typed_length / 4 && !part)
        return;
    if (!suggestion->best || distance < suggestion->distance) {
        suggestion->best = known;
        suggestion->distance = distance;
    }
}

const char *suggestion_text(struct suggestion *suggestion, const char *prefix)
{
    if (!suggestion->best)
        return "";
    snprintf(suggestion->text, sizeof(suggestion->text), "; did you mean %s%s?", prefix,
             suggestion->best);
    return suggestion->text;
}

int choice_index(const char *choices, const char *word)
{
    for (int index = 0;; index++) {
        size_t length = strcspn(choices, "|");

        if (strlen(word) == length && !strncmp(choices, word, length))
            return index;
        if (!choices[length])
            return -1;
        choices += length + 1;
    }
}

uint64_t now_ms(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

int write_fully(int fd, const void *data, size_t length)
{
    const char *next = data;

    while (length) {
        ssize_t written = write(fd, next, length);

        if (written >= 0) {
            next += written;
            length -= (size_t)written;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            return -errno;
        }
    }
    return 0;
}
