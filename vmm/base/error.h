/* Errors: a negative errno and a sentence. `err` may always be NULL. Any thread. */
#pragma once

#include <errno.h>

#include "libvmm.h"

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

void error_write(struct vmm_error *err, int code, const char *format, ...) PRINTF_LIKE(3);
void error_write_errno(struct vmm_error *err, int code, const char *format, ...) PRINTF_LIKE(3);

/* Negates an errno of either sign; never 0. Inline, so that analysers see the result. */
static inline int error_negative(int code)
{
    if (code < 0)
        return code;
    code = -code;
    return code < 0 ? code : -EIO;
}

/* Fills `err` and yields the negative code: `return error_set(err, EINVAL, "...")`. */
#define error_set(err, code, ...) ERROR_WITH(error_write, err, code, __VA_ARGS__)

/* The same, with ": " and the code's description appended. */
#define error_code(err, code, ...) ERROR_WITH(error_write_errno, err, code, __VA_ARGS__)

/* error_code() for the current errno. */
#define error_errno(err, ...) error_code(err, errno, __VA_ARGS__)

#define ERROR_WITH(writer, err, code, ...)                                                         \
    ({                                                                                             \
        int error_result_ = error_negative(code);                                                  \
        writer(err, error_result_, __VA_ARGS__);                                                   \
        error_result_;                                                                             \
    })

#define error_no_memory(err) error_set(err, ENOMEM, "out of memory")

/* Puts "CONTEXT: " before the message that is already there. */
void error_prefix(struct vmm_error *err, const char *format, ...) PRINTF_LIKE(2);

/* Hands on a stored error and returns its code. */
int error_copy(struct vmm_error *err, const struct vmm_error *from);

/* Replaces control characters, so that outside text cannot forge a line or drive a terminal. */
void text_sanitize(char *text);
