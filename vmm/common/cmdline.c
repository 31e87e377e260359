#include "vmm/common/cmdline.h"

#include <stdio.h>
#include <string.h>

/* The kernel's isspace() is Latin-1's. */
#define SPACES " \t\n\v\f\r\xa0"

static bool is_word(const char *start, const char *end, const char *word)
{
    return (size_t)(end - start) == strlen(word) && !strncmp(start, word, strlen(word));
}

/* Returns the first of the kernel's arguments that is `word`, or else the end of them. */
static const char *seek(const char *rest, const char *word)
{
    for (const char *end; *(rest += strspn(rest, SPACES)); rest = end) {
        bool quoted = false;

        for (end = rest; *end && (quoted || !strchr(SPACES, *end)); end++)
            quoted ^= *end == '"';
        if (quoted || is_word(rest, end, word) || is_word(rest, end, "--") ||
            is_word(rest, end, "\"--\""))
            break;
    }
    return rest;
}

bool cmdline_has(const char *cmdline, const char *word)
{
    return seek(cmdline, word) != seek(cmdline, "--");
}

char *cmdline_insert(const char *cmdline, const char *words)
{
    const char *rest = seek(cmdline, "--");
    char *result;

    if (asprintf(&result, "%.*s%s%s%s%s", (int)(rest - cmdline), cmdline,
                 *words && rest > cmdline && !strchr(SPACES, rest[-1]) ? " " : "", words,
                 *words && *rest ? " " : "", rest) < 0)
        return NULL;
    return result;
}
