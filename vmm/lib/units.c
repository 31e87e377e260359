/* Sizes and durations as people write them. The locale plays no part. */
#include <string.h>
#include <strings.h>

#include "vmm/base/error.h"
#include "vmm/base/util.h"

#define MAX_DIGITS 19

struct unit {
    const char *name;
    uint64_t scale;
};

/* A decimal number, exactly: digits / divisor. */
struct decimal {
    uint64_t digits, divisor;
};

/* Returns what follows the number and any spaces, or NULL if there is no number. */
static const char *parse_decimal(const char *text, struct decimal *number)
{
    bool in_fraction = false;
    unsigned count = 0;

    *number = (struct decimal){0, 1};
    for (text += strspn(text, " ");; text++) {
        if (*text == '.' && !in_fraction) {
            in_fraction = true;
        } else if (*text >= '0' && *text <= '9' && count < MAX_DIGITS) {
            number->digits = number->digits * 10 + (uint64_t)(*text - '0');
            number->divisor *= in_fraction ? 10 : 1;
            count++;
        } else {
            return count ? text + strspn(text, " ") : NULL;
        }
    }
}

static int scale(const char *text, struct decimal number, uint64_t unit, uint64_t *result,
                 struct vmm_error *err)
{
    unsigned __int128 value = (unsigned __int128)number.digits * unit / number.divisor;

    if (value > INT64_MAX)
        return error_set(err, ERANGE, "'%s' is too large", text);
    if (number.digits && !value)
        return error_set(err, ERANGE, "'%s' is too small", text);
    *result = (uint64_t)value;
    return 0;
}

static uint64_t size_unit(const char *suffix)
{
    static const char prefixes[] = "kmgt";
    const char *prefix = strchr(prefixes, *suffix | 0x20);

    if (strcasecmp(suffix, "b") == 0)
        return 1;
    if (!prefix ||
        (suffix[1] && strcasecmp(suffix + 1, "b") != 0 && strcasecmp(suffix + 1, "ib") != 0))
        return 0;
    return KIB << (10 * (prefix - prefixes));
}

int vmm_parse_size(const char *text, uint64_t bare_unit, uint64_t *bytes, struct vmm_error *err)
{
    struct decimal number;
    const char *suffix = parse_decimal(text, &number);
    uint64_t unit = 0;

    if (suffix)
        unit = *suffix ? size_unit(suffix) : bare_unit;
    if (suffix && !*suffix && !unit)
        return error_set(err, EINVAL, "'%s' needs a unit, such as %sM or %sG", text, text, text);
    if (!unit)
        return error_set(err, EINVAL, "'%s' is not a size; write it like 512M or 1.5G", text);
    return scale(text, number, unit, bytes, err);
}

int vmm_parse_duration(const char *text, uint64_t *ms, struct vmm_error *err)
{
    static const struct unit units[] = {{"ms", 1}, {"s", 1000}, {"m", 60000}, {"h", 3600000}};
    struct decimal number;
    const char *suffix = parse_decimal(text, &number);

    for (size_t i = 0; suffix && i < ARRAY_SIZE(units); i++)
        if (strcasecmp(suffix, units[i].name) == 0)
            return scale(text, number, units[i].scale, ms, err);
    return error_set(err, EINVAL, "'%s' is not a duration; write it like 500ms, 30s or 5m", text);
}
