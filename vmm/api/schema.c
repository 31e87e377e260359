#include "vmm/api/schema.h"

#include "vmm/api/support.h"

#include <ctype.h>
#include <errno.h>
#include <iconv.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define UTF8_BOM "\xef\xbb\xbf"

/* The parser recurses, so depth is measured first. */
static bool too_deep(const char *text, size_t length)
{
    bool quoted = false;
    int depth = 0;

    for (size_t i = 0; i < length && depth <= MAX_JSON_DEPTH; i++) {
        if (quoted && text[i] == '\\')
            i++;
        else if (text[i] == '"')
            quoted = !quoted;
        else if (!quoted)
            depth += (text[i] == '{' || text[i] == '[') - (text[i] == '}' || text[i] == ']');
    }
    return depth > MAX_JSON_DEPTH;
}

/* For the slips that come from other formats. The parser stopped just before `position`. */
static const char *syntax_hint(const char *text, size_t position)
{
    if (position && (text[position - 1] == '/' || text[position - 1] == '#'))
        return "; JSON has no comments";
    if (!position || (text[position - 1] != '}' && text[position - 1] != ']'))
        return "";
    while (--position && isspace((unsigned char)text[position - 1]))
        continue;
    return position && text[position - 1] == ',' ? "; remove the comma before it" : "";
}

static json_t *parse_utf8(const char *text, size_t length, const char *what, struct vmm_error *err)
{
    json_error_t problem;

    if (length >= strlen(UTF8_BOM) && !memcmp(text, UTF8_BOM, strlen(UTF8_BOM))) {
        text += strlen(UTF8_BOM);
        length -= strlen(UTF8_BOM);
    }
    if (!length) {
        fail(err, -EINVAL, "%s is empty; it must be a JSON object", what);
        return NULL;
    }
    if (too_deep(text, length)) {
        fail(err, -EINVAL, "%s is nested more than %d levels deep", what, MAX_JSON_DEPTH);
        return NULL;
    }

    json_t *value = json_loadb(text, length, JSON_REJECT_DUPLICATES, &problem);

    if (!value)
        fail(err, -EINVAL, "%s is not valid JSON: line %d, column %d: %s%s", what, problem.line,
             problem.column, problem.text, syntax_hint(text, (size_t)problem.position));
    return value;
}

/* JSON begins with an ASCII character, so a zero byte beside it gives UTF-16 away. */
static const char *wide_encoding(const char *text, size_t length)
{
    if (length < 2)
        return NULL;
    if (!memcmp(text, "\xff\xfe", 2) || (text[0] && !text[1]))
        return "UTF-16LE";
    return !memcmp(text, "\xfe\xff", 2) || (!text[0] && text[1]) ? "UTF-16BE" : NULL;
}

json_t *schema_parse(const char *text, size_t length, const char *what, struct vmm_error *err)
{
    const char *encoding = wide_encoding(text, length);

    if (!encoding)
        return parse_utf8(text, length, what, err);

    iconv_t converter = iconv_open("UTF-8", encoding);
    bool usable = (intptr_t)converter != -1;
    size_t room = 2 * length;
    char *narrow = malloc(room), *in = (char *)text, *out = narrow;
    json_t *value = NULL;

    if (usable && narrow && iconv(converter, &in, &length, &out, &room) != (size_t)-1)
        value = parse_utf8(narrow, (size_t)(out - narrow), what, err);
    else
        fail(err, -EINVAL, "%s cannot be read as %s; save it as UTF-8", what, encoding);
    if (usable)
        iconv_close(converter);
    free(narrow);
    return value;
}

int schema_refuse(const char *feature, struct vmm_error *err)
{
    return fail(err, -ENOTSUP, "vmm does not support %s", feature);
}

static bool asks_for_nothing(const json_t *value)
{
    if (json_is_string(value))
        return choice_index("|None", json_string_value(value)) >= 0;
    return json_is_false(value) || (json_is_array(value) && !json_array_size(value)) ||
           (json_is_object(value) && !json_object_size(value));
}

static bool holds_texts(json_t *object)
{
    const char *key;
    json_t *value;

    json_object_foreach (object, key, value) {
        if (!json_is_string(value))
            return false;
    }
    return json_is_object(object);
}

static int check_number(const json_t *value, const struct field *field, const char *path,
                        struct vmm_error *err)
{
    int64_t number = json_integer_value(value), max = field->max ? field->max : INT64_MAX;

    if (json_is_integer(value) && number >= field->min && number <= max)
        return 0;

    const char *hint = json_is_string(value) ? ", without quotes" : "";

    if (!field->max)
        return fail(err, -EINVAL, "%s must be a whole number, at least %" PRId64 "%s", path,
                    field->min, hint);
    return fail(err, -EINVAL, "%s must be a whole number from %" PRId64 " to %" PRId64 "%s", path,
                field->min, max, hint);
}

static int check_object(json_t *object, const struct field *fields, const char *path,
                        struct vmm_error *err);

static int check_list(json_t *list, const struct field *field, const char *path,
                      struct vmm_error *err)
{
    char item[192];

    if (!json_is_array(list))
        return fail(err, -EINVAL, "%s must be a list", path);
    if (field->max && json_array_size(list) > (size_t)field->max)
        return fail(err, -E2BIG, "%s may hold at most %" PRId64 " entries", path, field->max);
    for (size_t i = 0; i < json_array_size(list); i++) {
        snprintf(item, sizeof(item), "%.160s[%zu]", path, i);
        if (check_object(json_array_get(list, i), field->fields, item, err))
            return err->code;
    }
    return 0;
}

static int check_value(json_t *value, const struct field *field, const char *path,
                       struct vmm_error *err)
{
    const char *text = json_string_value(value);

    switch (field->type) {
    case FIELD_TEXT:
        if (!text)
            return fail(err, -EINVAL, "%s must be a string", path);
        if (field->choices && choice_index(field->choices, text) < 0)
            return fail(err, -EINVAL, "%s must be one of %s, not '%s'", path, field->choices, text);
        return field->required && !*text ? fail(err, -EINVAL, "%s must not be empty", path) : 0;
    case FIELD_BOOL:
        return json_is_boolean(value) ? 0 : fail(err, -EINVAL, "%s must be true or false", path);
    case FIELD_NUMBER:
        return check_number(value, field, path, err);
    case FIELD_OBJECT:
        return check_object(value, field->fields, path, err);
    case FIELD_LABELS:
        return holds_texts(value) ? 0 : fail(err, -EINVAL, "%s must be an object of strings", path);
    case FIELD_TEXTS:
        for (size_t i = 0; i < json_array_size(value); i++)
            if (!json_is_string(json_array_get(value, i)))
                return fail(err, -EINVAL, "each of %s must be a string", path);
        return json_is_array(value) ? 0 : fail(err, -EINVAL, "%s must be a list", path);
    case FIELD_LIST:
        return check_list(value, field, path, err);
    case FIELD_LACKING:
        break;
    }
    if (asks_for_nothing(value))
        return 0;
    schema_refuse(field->feature, err);
    return fail(err, err->code, "%s; leave out %s", err->message, path);
}

static int check_keys(json_t *object, const struct field *fields, const char *path,
                      struct vmm_error *err)
{
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
        struct suggestion suggestion = {.typed = json_object_iter_key(at)};
        const struct field *field = fields;

        while (field->name && strcmp(field->name, suggestion.typed) != 0)
            field++;
        if (field->name)
            continue;
        for (field = fields; field->name; field++)
            suggestion_offer(&suggestion, field->name);
        fail(err, -EINVAL, "unknown field '%.100s'%s%s%s", suggestion.typed, *path ? " in " : "",
             path, suggestion_text(&suggestion, ""));
        json_object_del(object, suggestion.typed);
        return err->code;
    }
    return 0;
}

int schema_drop_unknown(json_t *object, const struct field *fields, struct vmm_error *err)
{
    return check_keys(object, fields, "", err);
}

/* A division in a script gives 512.0 for 512. Beyond 2^53 that could be another number. */
static void make_whole(json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    double number = json_real_value(value);

    if (json_is_real(value) && number >= 0 && number < 0x1p53 && number == (double)(int64_t)number)
        put_number(object, key, (uint64_t)number);
}

static int check_object(json_t *object, const struct field *fields, const char *path,
                        struct vmm_error *err)
{
    char inner[192];

    if (!json_is_object(object))
        return fail(err, -EINVAL, "%s must be a JSON object", *path ? path : "the top level");
    if (check_keys(object, fields, path, err))
        return err->code;
    for (const struct field *field = fields; field->name; field++) {
        make_whole(object, field->name);

        json_t *value = json_object_get(object, field->name);
        /* Generated clients send "" for a choice that was not made. */
        bool given =
            value && !json_is_null(value) && !(field->choices && text_is(object, field->name, ""));

        snprintf(inner, sizeof(inner), "%.128s%s%s", path, *path ? "." : "", field->name);
        if (!given && field->required)
            return fail(err, -EINVAL, "the field %s is missing", inner);
        if (given && check_value(value, field, inner, err))
            return err->code;
        if (!given || field->type == FIELD_LACKING)
            json_object_del(object, field->name);
    }
    return 0;
}

int schema_check(json_t *object, const struct field *fields, struct vmm_error *err)
{
    return check_object(object, fields, "", err);
}

const char *get_text(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

uint64_t get_number(const json_t *object, const char *key)
{
    return (uint64_t)json_integer_value(json_object_get(object, key));
}

bool get_bool(const json_t *object, const char *key)
{
    return json_is_true(json_object_get(object, key));
}

bool text_is(const json_t *object, const char *key, const char *text)
{
    const char *value = get_text(object, key);

    return value && text && !strcmp(value, text);
}

json_t *find_entry(const json_t *list, const char *key, const char *id)
{
    for (size_t i = 0; i < json_array_size(list); i++) {
        if (text_is(json_array_get(list, i), key, id))
            return json_array_get(list, i);
    }
    return NULL;
}

void put_json(json_t *object, const char *key, json_t *value)
{
    json_object_set_new(object, key, value);
}

void put_number(json_t *object, const char *key, uint64_t value)
{
    put_json(object, key, json_integer(value > INT64_MAX ? INT64_MAX : (json_int_t)value));
}

json_t *printable_json(const char *text)
{
    char *copy = text ? strdup(text) : NULL;

    if (!copy)
        return json_null();
    make_printable(copy);

    json_t *value = json_string(copy);

    free(copy);
    return value;
}
