/* Line charts, side by side, as one SVG file. All text is the program's own and is not escaped. */
#pragma once

#include <stddef.h>
#include <stdio.h>

struct plot_panel {
    const char *title;
    const char *x_label;
};

/* A series' points come in ascending order of x, which is at least 1 and drawn logarithmically. */
struct plot_point {
    size_t panel, series;
    unsigned x;
    double y;
};

struct plot {
    const char *title;
    const struct plot_panel *panels;
    size_t panel_count;
    const char *const *series;
    size_t series_count;
    const struct plot_point *points;
    size_t point_count;
};

/* Panels and series without points are left out. The caller checks `file` for errors. */
void plot_write(const struct plot *plot, FILE *file);
