#include "guest/workload/spec.h"

#define COUNT(array)     (sizeof(array) / sizeof((array)[0]))
#define MAX_QUOTED_BYTES 32
#define MAX_VALUE        (1ULL << 52)
#define MIN_PAGE_BYTES   4096
#define MAX_PAGE_BYTES   (2ULL << 20)

enum kind {
    NUMBER,
    SIZE,
    DURATION,
    CHOICE,
};

/* The tables hold no pointers, so they need no relocation in a shared library. */
struct option {
    enum spec_workload workload;
    char key[12];
    size_t offset;
    enum kind kind;
    char choices[2][12];
};

struct unit {
    enum kind kind;
    char suffix[4];
    uint64_t scale;
};

struct word {
    const char *text;
    size_t length;
};

static const char workloads[][8] = {"hello", "idle", "echo", "memory"};

#define FIELD(name) offsetof(struct spec, name)
static const struct option options[] = {
    {SPEC_HELLO, "end", FIELD(reset), CHOICE, {"off", "reset"}},
    {SPEC_IDLE, "tick", FIELD(tick_ns), DURATION, {""}},
    {SPEC_ECHO, "bytes", FIELD(echo_bytes), SIZE, {""}},
    {SPEC_MEMORY, "size", FIELD(size_bytes), SIZE, {""}},
    {SPEC_MEMORY, "base", FIELD(base_gpa), SIZE, {""}},
    {SPEC_MEMORY, "page", FIELD(page_bytes), SIZE, {""}},
    {SPEC_MEMORY, "pattern", FIELD(random), CHOICE, {"sequential", "random"}},
    {SPEC_MEMORY, "access", FIELD(write), CHOICE, {"read", "write"}},
    {SPEC_MEMORY, "touch", FIELD(light), CHOICE, {"page", "line"}},
    {SPEC_MEMORY, "hot", FIELD(hot_bytes), SIZE, {""}},
    {SPEC_MEMORY, "readonly", FIELD(readonly_bytes), SIZE, {""}},
    {SPEC_MEMORY, "stride", FIELD(stride_bytes), SIZE, {""}},
    {SPEC_MEMORY, "cluster", FIELD(cluster), CHOICE, {"0", "1"}},
    {SPEC_MEMORY, "overlap", FIELD(overlap), CHOICE, {"0", "1"}},
    {SPEC_MEMORY, "fill", FIELD(fill), CHOICE, {"0", "1"}},
    {SPEC_MEMORY, "wait", FIELD(wait), CHOICE, {"0", "1"}},
    {SPEC_MEMORY, "passes", FIELD(passes), NUMBER, {""}},
    {SPEC_MEMORY, "seed", FIELD(seed), NUMBER, {""}},
    {SPEC_MEMORY, "rest", FIELD(rest_ns), DURATION, {""}},
    {SPEC_MEMORY, "progress", FIELD(progress_ns), DURATION, {""}},
    {SPEC_MEMORY, "floor", FIELD(floor_ns), DURATION, {""}},
};

static const struct unit units[] = {
    {NUMBER, "", 1},
    {SIZE, "", 1},
    {SIZE, "k", 1ULL << 10},
    {SIZE, "m", 1ULL << 20},
    {SIZE, "g", 1ULL << 30},
    {SIZE, "t", 1ULL << 40},
    {DURATION, "ns", 1},
    {DURATION, "us", 1000},
    {DURATION, "ms", 1000000},
    {DURATION, "s", 1000000000},
    {DURATION, "m", 60000000000},
};

static void say(struct spec_error *error, const char *text)
{
    while (*text && error->length + 1 < sizeof(error->text))
        error->text[error->length++] = *text++;
    error->text[error->length] = '\0';
}

static void quote(struct spec_error *error, const char *before, struct word word, const char *after)
{
    say(error, before);
    say(error, " '");
    for (size_t i = 0; i < word.length && i < MAX_QUOTED_BYTES; i++) {
        char letter[2] = "?";
        if (word.text[i] >= ' ' && word.text[i] <= '~')
            letter[0] = word.text[i];
        say(error, letter);
    }
    say(error, "'");
    say(error, after);
}

static bool refuse(struct spec_error *error, const char *text)
{
    say(error, text);
    return false;
}

/* Compares with a lower-case name, ignoring case. */
static bool is(struct word word, const char *name)
{
    for (size_t i = 0; i < word.length; i++) {
        int letter = (unsigned char)word.text[i];
        if (letter >= 'A' && letter <= 'Z')
            letter += 'a' - 'A';
        if (letter != (unsigned char)name[i])
            return false;
    }
    return name[word.length] == '\0';
}

/* Removes from `rest` everything up to and including `separator`, and returns what preceded it. */
static struct word take(struct word *rest, char separator)
{
    struct word head = {rest->text, 0};
    while (head.length < rest->length && rest->text[head.length] != separator)
        head.length++;
    size_t used = head.length + (head.length < rest->length);
    rest->text += used;
    rest->length -= used;
    return head;
}

static bool strip_suffix(struct word *word, const char *letter)
{
    if (word->length < 2 || !is((struct word){word->text + word->length - 1, 1}, letter))
        return false;
    word->length--;
    return true;
}

static bool parse_quantity(struct word word, enum kind kind, uint64_t *value)
{
    uint64_t digits = 0;
    uint64_t divisor = 1;
    bool fraction = false;
    size_t used = 0;

    for (; used < word.length; used++) {
        char letter = word.text[used];
        if (letter == '.' && used && !fraction && kind != NUMBER) {
            fraction = true;
            continue;
        }
        if (letter < '0' || letter > '9')
            break;
        digits = digits * 10 + (uint64_t)(letter - '0');
        divisor *= fraction ? 10 : 1;
        if (digits > MAX_VALUE || divisor > MAX_VALUE)
            return false;
    }
    struct word suffix = {word.text + used, word.length - used};
    if (kind == SIZE && strip_suffix(&suffix, "b"))
        strip_suffix(&suffix, "i");
    for (size_t i = 0; used && i < COUNT(units); i++) {
        if (units[i].kind != kind || !is(suffix, units[i].suffix))
            continue;
        if (__builtin_mul_overflow(digits, units[i].scale, value))
            return false;
        *value /= divisor;
        return *value <= MAX_VALUE;
    }
    return false;
}

static bool parse_value(const struct option *option, struct word word, uint64_t *value,
                        struct spec_error *error)
{
    static const char examples[][32] = {
        [NUMBER] = "a whole number",
        [SIZE] = "a size such as 64M",
        [DURATION] = "a duration such as 500ms",
    };

    if (option->kind == CHOICE) {
        *value = is(word, option->choices[1]);
        if (*value || is(word, option->choices[0]))
            return true;
    } else if (parse_quantity(word, option->kind, value)) {
        return true;
    }
    say(error, option->key);
    quote(error, " cannot be", word, "; use ");
    if (option->kind != CHOICE)
        return refuse(error, examples[option->kind]);
    say(error, option->choices[0]);
    say(error, " or ");
    return refuse(error, option->choices[1]);
}

static bool parse_option(struct word value, struct spec *spec, struct spec_error *error)
{
    struct word key = take(&value, '=');

    for (const struct option *option = options; option < options + COUNT(options); option++) {
        if (option->workload == spec->workload && is(key, option->key))
            return parse_value(option, value, (uint64_t *)((char *)spec + option->offset), error);
    }
    say(error, workloads[spec->workload]);
    quote(error, " has no key", key, "; its keys are:");
    for (const struct option *option = options; option < options + COUNT(options); option++) {
        if (option->workload == spec->workload) {
            say(error, " ");
            say(error, option->key);
        }
    }
    return false;
}

static bool parse_workload(struct word word, struct spec *spec, struct spec_error *error)
{
    struct word name = take(&word, ',');
    size_t index = 0;

    while (index < COUNT(workloads) && !is(name, workloads[index]))
        index++;
    if (index == COUNT(workloads)) {
        quote(error, "unknown workload", name, "; the workloads are:");
        for (index = 0; index < COUNT(workloads); index++) {
            say(error, " ");
            say(error, workloads[index]);
        }
        return false;
    }
    spec->workload = (enum spec_workload)index;
    while (word.length) {
        if (!parse_option(take(&word, ','), spec, error))
            return false;
    }
    return true;
}

static bool check_geometry(const struct spec *spec, struct spec_error *error)
{
    uint64_t page = spec->page_bytes;

    if (page < MIN_PAGE_BYTES || page > MAX_PAGE_BYTES || (page & (page - 1)))
        return refuse(error, "page must be a power of two from 4K to 2M");
    if ((spec->size_bytes | spec->base_gpa | spec->hot_bytes | spec->readonly_bytes |
         spec->stride_bytes) &
        (page - 1))
        return refuse(error, "size, base, hot, readonly and stride must be whole pages, like 64M");
    if (spec->hot_bytes && spec->stride_bytes)
        return refuse(error, "hot and stride both choose the pages to touch; give only one");
    if (spec->size_bytes && spec->hot_bytes > spec->size_bytes)
        return refuse(error, "hot must not exceed size");
    if (spec->hot_bytes && spec->readonly_bytes > spec->hot_bytes)
        return refuse(error, "readonly must not exceed hot");
    return true;
}

bool spec_parse(const char *text, struct spec *spec, struct spec_error *error)
{
    struct word line = {text, 0};

    *spec = (struct spec){.cpus = 1, .page_bytes = MIN_PAGE_BYTES, .write = 1, .fill = 1};
    error->length = 0;
    while (text[line.length]) {
        if (++line.length == SPEC_MAX_BYTES)
            return refuse(error, "the command line is too long");
    }
    if (!parse_workload(take(&line, ' '), spec, error))
        return false;
    while (line.length) {
        struct word value = take(&line, ' ');
        if (is(take(&value, '='), "cpus") && (!parse_quantity(value, NUMBER, &spec->cpus) ||
                                              !spec->cpus || spec->cpus > SPEC_MAX_CPUS))
            return refuse(error, "cpus must be from 1 to 255");
    }
    return check_geometry(spec, error);
}
