#include "vmm/base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void text_sanitize(char *text)
{
    for (unsigned char *c = (unsigned char *)text; *c; c++) {
        bool utf8_c1_control = c[0] == 0xc2 && c[1] >= 0x80 && c[1] <= 0x9f;

        if (utf8_c1_control)
            c[0] = c[1] = '?';
        else if (*c < ' ' || *c == 0x7f)
            *c = '?';
    }
}

__attribute__((format(printf, 4, 0))) static void
compose(struct vmm_error *err, int code, const char *cause, const char *format, va_list args)
{
    /* Arguments may point into err->message, so build the text elsewhere. */
    char text[sizeof(err->message)];
    size_t cause_length = cause ? strlen(cause) + 2 : 0;
    size_t length;

    /* A long path gives way to the cause, within reason. */
    vsnprintf(text, sizeof(text) - (cause_length < 256 ? cause_length : 256), format, args);
    length = strlen(text);
    if (cause)
        snprintf(text + length, sizeof(text) - length, ": %s", cause);
    text_sanitize(text);
    err->code = code;
    memcpy(err->message, text, strlen(text) + 1);
}

void error_write(struct vmm_error *err, int code, const char *format, ...)
{
    va_list args;

    if (!err)
        return;
    va_start(args, format);
    compose(err, code, NULL, format, args);
    va_end(args);
}

void error_write_errno(struct vmm_error *err, int code, const char *format, ...)
{
    const char *cause = strerrordesc_np(-code);
    va_list args;

    if (!err)
        return;
    va_start(args, format);
    compose(err, code, cause ? cause : "unknown error", format, args);
    va_end(args);
}

void error_prefix(struct vmm_error *err, const char *format, ...)
{
    va_list args;

    if (!err)
        return;
    va_start(args, format);
    compose(err, err->code, err->message, format, args);
    va_end(args);
}

int error_copy(struct vmm_error *err, const struct vmm_error *from)
{
    if (err)
        *err = *from;
    return from->code;
}
