#include "vmm/common/cmdline.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

/* The kernel's isspace() is Latin-1's. */
#define SPACES " \t\n\v\f\r\xa0"

static bool is_word(const char *start, const char *end, const char *word)
{
    return (size_t)(end - start) == strlen(word) && !strncmp(start, word, strlen(word));
}

char *cmdline_insert(const char *cmdline, const char *words)
{
    const char *rest = cmdline;
    char *result;

    for (const char *end; *(rest += strspn(rest, SPACES)); rest = end) {
        bool quoted = false;

        for (end = rest; *end && (quoted || !strchr(SPACES, *end)); end++)
            quoted ^= *end == '"';
        if (quoted || is_word(rest, end, "--") || is_word(rest, end, "\"--\""))
            break;
    }
    if (asprintf(&result, "%.*s%s%s%s%s", (int)(rest - cmdline), cmdline,
                 *words && rest > cmdline && !strchr(SPACES, rest[-1]) ? " " : "", words,
                 *words && *rest ? " " : "", rest) < 0)
        return NULL;
    return result;
}
