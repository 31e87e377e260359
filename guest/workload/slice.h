/*
 * One CPU's part of the memory workload: a run of pages or, when CPUs overlap, its own words in
 * every page. Nobody else writes there, so it always knows what each word must hold.
 */
#pragma once

#include "guest/workload/spec.h"
#include "guest/workload/walk.h"

struct slice {
    const struct spec *spec;
    struct walk walk;
    uint64_t first_page;
    uint64_t first_word;
    uint64_t touched_end_word; /* words from here to end_word stay in generation 0 */
    uint64_t end_word;
    uint64_t pass;
    uint64_t position;
    uint64_t touches; /* this and bad_pages are atomic: CPU 0 reads them at any time */
    uint64_t bad_pages;
};

/* Powers off with an error if the options leave the CPU without a page. */
void slice_init(struct slice *slice, const struct spec *spec, uint64_t total_pages, unsigned cpu);
void slice_fill(const struct slice *slice);
/* Checks the next page of the pass and, if it is to be written, advances its generation. */
void slice_touch(struct slice *slice);
/* Checks every word of the slice, hot or not. */
void slice_verify(struct slice *slice);
