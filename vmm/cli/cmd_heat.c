/* vmm heat and vmm reclaim. */
#include "vmm/api/routes.h"
#include "vmm/cli/client.h"
#include "vmm/cli/output.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TEXT_COLUMNS 64
#define TEXT_CELLS   (16 * TEXT_COLUMNS)
#define SVG_COLUMNS  128
#define SVG_CELLS    (32 * SVG_COLUMNS)
#define SVG_CELL     6 /* in pixels, like the rest */
#define SVG_LEFT     72
#define SVG_TOP      40
#define SVG_MARGIN   16

enum kind {
    HOT,
    COLD,
    EVICTED,
    UNUSED,
    KINDS
};

static const struct {
    const char *key, *name;
    char letter;
    int ansi_colour;
    unsigned char rgb[3];
} kinds[KINDS] = {
    {"hot_bytes", "hot", '#', 31, {213, 62, 30}},
    {"cold_bytes", "cold", '-', 36, {86, 160, 215}},
    {"evicted_bytes", "evicted", 'e', 35, {70, 60, 110}},
    {"unused_bytes", "unused", '.', 90, {232, 232, 232}},
};

/* Returns the cell's size. */
static uint64_t read_cell(const json_t *cell, uint64_t bytes[KINDS])
{
    uint64_t total = 0;

    for (size_t kind = 0; kind < KINDS; kind++)
        total += bytes[kind] = get_number(cell, kinds[kind].key);
    return total;
}

static void print_letter(char letter, enum kind kind, bool colour)
{
    if (colour)
        printf("\033[%dm%c\033[m", kinds[kind].ansi_colour, letter);
    else
        putchar(letter);
}

/* A working set is often a few pages here and there, so any heat at all shows. */
static void print_cell(const uint64_t bytes[KINDS], uint64_t total, bool colour)
{
    enum kind most = UNUSED;

    for (enum kind kind = COLD; kind < UNUSED; kind++)
        most = bytes[kind] > bytes[most] ? kind : most;
    if (!bytes[HOT])
        print_letter(kinds[most].letter, most, colour);
    else if (2 * bytes[HOT] < total)
        print_letter(most == EVICTED ? 'E' : '+', HOT, colour);
    else
        print_letter(kinds[HOT].letter, HOT, colour);
}

static void print_map(const json_t *heat)
{
    const json_t *cells = json_object_get(heat, "cells");
    const char *plain = getenv("NO_COLOR");
    bool colour = is_screen() && !(plain && *plain);
    size_t count = json_array_size(cells);
    uint64_t offset = 0, bytes[KINDS];

    for (size_t i = 0; i < count; i++) {
        uint64_t total = read_cell(json_array_get(cells, i), bytes);

        if (i % TEXT_COLUMNS == 0)
            printf("%10s  ", SIZE_TEXT(offset));
        print_cell(bytes, total, colour);
        if ((i + 1) % TEXT_COLUMNS == 0 || i + 1 == count)
            putchar('\n');
        offset += total;
    }
    putchar('\n');
    for (enum kind kind = HOT; kind < KINDS; kind++) {
        print_letter(kinds[kind].letter, kind, colour);
        printf(" %s %s%s", kinds[kind].name, size_in(heat, kinds[kind].key).text,
               kind == UNUSED ? "\n" : "   ");
    }
    print_letter('+', HOT, colour);
    printf(" partly hot   ");
    print_letter('E', HOT, colour);
    printf(" partly hot, mostly evicted   (a cell is %s)\n", SIZE_TEXT(count ? offset / count : 0));
}

static void write_xml_text(FILE *file, const char *text)
{
    for (; *text; text++)
        fprintf(file, strchr("<>&\"'", *text) ? "&#%d;" : "%c", *text);
}

/* Its colour is the mix of what it holds. */
static void write_cell(FILE *file, size_t x, size_t y, size_t side, const uint64_t bytes[KINDS],
                       uint64_t total)
{
    fprintf(file, "<rect x=\"%zu\" y=\"%zu\" width=\"%zu\" height=\"%zu\" fill=\"#", x, y, side,
            side);
    for (size_t channel = 0; channel < 3; channel++) {
        uint64_t sum = 0;

        for (size_t kind = 0; kind < KINDS; kind++)
            sum += bytes[kind] * kinds[kind].rgb[channel];
        fprintf(file, "%02x", total ? (unsigned)(sum / total) : 0xffU);
    }
    fputs("\"/>\n", file);
}

static void write_svg(FILE *file, const json_t *heat)
{
    const json_t *cells = json_object_get(heat, "cells");
    size_t count = json_array_size(cells), rows = (count + SVG_COLUMNS - 1) / SVG_COLUMNS;
    size_t width = (size_t)SVG_COLUMNS * SVG_CELL, bottom = SVG_TOP + rows * SVG_CELL + SVG_MARGIN;
    uint64_t offset = 0, bytes[KINDS];

    fprintf(file,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%zu\" height=\"%zu\" "
            "font-family=\"sans-serif\" font-size=\"12\" shape-rendering=\"crispEdges\">\n"
            "<rect width=\"100%%\" height=\"100%%\" fill=\"white\"/>\n"
            "<text x=\"%d\" y=\"26\" font-size=\"15\">",
            SVG_LEFT + width + SVG_MARGIN, bottom + 12 + SVG_MARGIN, SVG_LEFT);
    write_xml_text(file, text_in(heat, "name"));
    fprintf(file, ": %s of guest memory</text>\n", size_in(heat, "memory_bytes").text);
    for (size_t i = 0; i < count; i++) {
        uint64_t total = read_cell(json_array_get(cells, i), bytes);
        size_t y = SVG_TOP + i / SVG_COLUMNS * SVG_CELL;

        if (i % ((size_t)4 * SVG_COLUMNS) == 0)
            fprintf(file, "<text x=\"%d\" y=\"%zu\" text-anchor=\"end\">%s</text>\n", SVG_LEFT - 6,
                    y + 9, SIZE_TEXT(offset));
        write_cell(file, SVG_LEFT + i % SVG_COLUMNS * SVG_CELL, y, SVG_CELL, bytes, total);
        offset += total;
    }
    for (size_t kind = 0; kind < KINDS; kind++) {
        size_t x = SVG_LEFT + kind * width / KINDS;
        uint64_t pure[KINDS] = {0};

        pure[kind] = 1;
        write_cell(file, x, bottom, 12, pure, 1);
        fprintf(file, "<text x=\"%zu\" y=\"%zu\">%s %s</text>\n", x + 18, bottom + 11,
                kinds[kind].name, size_in(heat, kinds[kind].key).text);
    }
    fputs("</svg>\n", file);
}

static int save_svg(const char *path, const json_t *heat, struct vmm_error *err)
{
    FILE *file = fopen(path, "we");

    if (!file)
        return fail_errno(err, "cannot write %s", path);
    write_svg(file, heat);

    bool failed = ferror(file);

    return fclose(file) || failed ? fail_errno(err, "cannot write %s", path) : 0;
}

struct heat_options {
    const char *svg_path;
    unsigned cells;
    bool json;
};

#define OPTION(member) offsetof(struct heat_options, member)

static const struct flag heat_flags[] = {
    {"svg", "FILE", flag_text, OPTION(svg_path), "draw the map in this file", 0},
    {"cells", "N", flag_count, OPTION(cells), "slices of memory (default 1024, or 4096 with --svg)",
     0},
    {"json", NULL, flag_set, OPTION(json), "print JSON", 0},
    {0},
};

static int heat(int argc, char **argv)
{
    struct heat_options options = {0};
    const char *vm = parse_arguments(&heat_command, argc, argv, &options).operands[0];
    struct vmm_error err;
    char path[32];
    json_t *reply;

    if (options.cells > MAX_HEAT_CELLS)
        usage_error(&heat_command, "--cells: a map has at most %d", MAX_HEAT_CELLS);
    if (!options.cells)
        options.cells = options.svg_path ? SVG_CELLS : TEXT_CELLS;
    snprintf(path, sizeof(path), "/heat?cells=%u", options.cells);
    if (client_call(vm, "GET", path, NULL, &reply, &err))
        return report_error(&err);

    int result = options.svg_path ? save_svg(options.svg_path, reply, &err) : 0;

    if (options.json)
        print_json(reply);
    else if (!options.svg_path)
        print_map(reply);
    json_decref(reply);
    return result ? report_error(&err) : EXIT_SUCCESS;
}

const struct command heat_command = {
    .name = "heat",
    .usage = "VM [OPTIONS]",
    .summary = "Show which of a VM's memory is in use",
    .details = "The VM must have been started with --aging, --reclaim or --reclaim-after.",
    .flags = heat_flags,
    .min_operands = 1,
    .max_operands = 1,
    .run = heat,
};

static int reclaim(int argc, char **argv)
{
    bool json = false;
    struct arguments arguments = parse_arguments(&reclaim_command, argc, argv, &json);
    const char *size = arguments.operands[1];
    struct vmm_error err;
    uint64_t bytes = 0;

    if (size && vmm_parse_size(size, 0, &bytes, &err))
        usage_error(&reclaim_command, "%s", err.message);
    if (size && !bytes)
        usage_error(&reclaim_command,
                    "SIZE must be more than zero; leave it out for all that is idle");

    json_t *body = json_object(), *reply;

    if (size)
        put_number(body, "bytes", bytes);
    if (client_call(arguments.operands[0], "PUT", "/reclaim", body, &reply, &err))
        return report_error(&err);
    if (json)
        print_json(reply);
    else
        printf("reclaimed %s\n", size_in(reply, "reclaimed_bytes").text);
    json_decref(reply);
    return EXIT_SUCCESS;
}

const struct command reclaim_command = {
    .name = "reclaim",
    .usage = "VM [SIZE] [--json]",
    .summary = "Give a VM's coldest memory back to the host",
    .details = "Without a SIZE it evicts all that is idle.\n"
               "The VM must have been started with --aging, --reclaim or --reclaim-after.",
    .flags = json_flags,
    .min_operands = 1,
    .max_operands = 2,
    .run = reclaim,
};
