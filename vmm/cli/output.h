/* What the commands print: JSON for scripts, and sizes and tables for people. */
#pragma once

#include "vmm/api/schema.h"

struct size_text {
    char text[16];
};

/* Such as "1.5 GiB". */
struct size_text size_text(uint64_t bytes);
#define SIZE_TEXT(bytes) (size_text(bytes).text)

/* A size in a reply, or "-" where that is null or absent. */
struct size_text size_in(const json_t *object, const char *key);

/* A text in a reply, or "-". */
const char *text_in(const json_t *object, const char *key);

/* Of the NAME column for a list of VMs. */
int name_width(const json_t *vms);

/* Whether stdout is a terminal that understands colours and cursor movements. */
bool is_screen(void);

/* One object and a newline, on stdout. */
void print_json(const json_t *value);

/* A line for each entry of a list that append_device() made. */
void print_devices(const json_t *devices);

/* What --json prints for a job that has left no report of its own. */
json_t *failure_report(const char *message);
