/* What every unit test includes. */
#pragma once

#include <dirent.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "libvmm.h"

#define UNUSED __attribute__((unused))

/* Both need a `struct vmm_error error` in scope, which `call` is given. */
#define assert_ok(call)                                                                            \
    do {                                                                                           \
        if ((call) < 0)                                                                            \
            fail_msg("%s: %s", #call, error.message);                                              \
    } while (0)

#define assert_refused(call, words)                                                                \
    do {                                                                                           \
        assert_true((call) < 0);                                                                   \
        if (!strstr(error.message, words))                                                         \
            fail_msg("%s said \"%s\", not \"%s\"", #call, error.message, words);                   \
    } while (0)

static inline int count_entries(const char *folder)
{
    DIR *listing = opendir(folder);
    int count = 0;

    assert_non_null(listing);
    while (readdir(listing))
        count++;
    closedir(listing);
    return count;
}
