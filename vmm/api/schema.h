/* JSON from outside: parsing it within limits, and checking it against a table of its fields. */
#pragma once

#include <jansson.h>
#include <libvmm.h>

#define MAX_JSON_DEPTH 16

enum field_type {
    FIELD_TEXT,
    FIELD_BOOL,
    FIELD_NUMBER, /* whole */
    FIELD_OBJECT,
    FIELD_LABELS,  /* an object of any texts */
    FIELD_TEXTS,   /* a list of them */
    FIELD_LIST,    /* of objects */
    FIELD_LACKING, /* known from Firecracker; refused unless it is false, empty or "None" */
};

/* A table of fields ends with a zeroed one. */
struct field {
    const char *name;
    enum field_type type;
    bool required;
    int64_t min, max;           /* of a number, or a list's length; a max of 0 sets no bound */
    const char *choices;        /* of a text: "one|two" */
    const struct field *fields; /* of an object, or of a list's objects */
    const char *feature;        /* what is lacking */
};

/* Takes UTF-8 or UTF-16 with or without a BOM. Errors begin with `what`. NULL if it fails. */
json_t *schema_parse(const char *text, size_t length, const char *what, struct vmm_error *err);

/* Checks an object and all below it. A null counts as absent, and is removed. */
int schema_check(json_t *object, const struct field *fields, struct vmm_error *err);

/* Removes the first key that is not among `fields`, and fails to say which. 0 if there is none. */
int schema_drop_unknown(json_t *object, const struct field *fields, struct vmm_error *err);

/* Refuses a feature by its name. */
int schema_refuse(const char *feature, struct vmm_error *err);

/* For checked objects. What is absent reads as NULL, 0 or false. */
const char *get_text(const json_t *object, const char *key);
uint64_t get_number(const json_t *object, const char *key);
bool get_bool(const json_t *object, const char *key);
bool text_is(const json_t *object, const char *key, const char *text);

/* The entry of a list whose `key` is `id`, or NULL. */
json_t *find_entry(const json_t *list, const char *key, const char *id);

/* These take over `value`, and leave the key out if that is NULL. */
void put_json(json_t *object, const char *key, json_t *value);
void put_number(json_t *object, const char *key, uint64_t value);

/* A JSON string of any bytes, with what is not printable replaced. JSON's null for NULL. */
json_t *printable_json(const char *text);
