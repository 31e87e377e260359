#include "vmm/cli/plot.h"

#include <stdbool.h>
#include <stdint.h>

#define PANEL_WIDTH  380
#define HEIGHT       380
#define AREA_LEFT    60
#define AREA_WIDTH   290
#define AREA_TOP     70
#define AREA_BOTTOM  300
#define LEGEND_STEP  180
#define MAX_Y_TICKS  6
#define MIN_TICK_GAP 22
#define ANY          SIZE_MAX

/* Told apart by the colour-blind too. */
static const char *const colours[] = {"#d55e00", "#e69f00", "#0072b2", "#009e73", "#cc79a7"};

struct axes {
    double x_span; /* in doublings */
    double y_step, y_top;
};

static const char *colour_of(size_t series)
{
    return colours[series % (sizeof(colours) / sizeof(colours[0]))];
}

static bool matches(const struct plot_point *point, size_t panel, size_t series)
{
    return (panel == ANY || point->panel == panel) && (series == ANY || point->series == series);
}

static bool has_points(const struct plot *plot, size_t panel, size_t series)
{
    for (size_t i = 0; i < plot->point_count; i++) {
        if (matches(&plot->points[i], panel, series))
            return true;
    }
    return false;
}

/* log2 at powers of two, and linear between them. */
static double doublings(unsigned x)
{
    int whole = 31 - __builtin_clz(x);

    return whole + (double)x / (1U << whole) - 1;
}

static struct axes fit_axes(const struct plot *plot, size_t panel)
{
    static const double growth[] = {2, 2.5, 2}; /* 1, 2, 5, 10... */
    struct axes axes = {.x_span = 1, .y_step = 1, .y_top = 0};
    double highest = 1;

    for (const struct plot_point *p = plot->points; p < plot->points + plot->point_count; p++) {
        if (p->panel == panel && doublings(p->x) > axes.x_span)
            axes.x_span = doublings(p->x);
        if (p->panel == panel && p->y > highest)
            highest = p->y;
    }
    for (size_t i = 0; axes.y_step * MAX_Y_TICKS < highest; i++)
        axes.y_step *= growth[i % 3];
    while (axes.y_top < highest)
        axes.y_top += axes.y_step;
    return axes;
}

static double x_pixel(const struct axes *axes, unsigned x)
{
    return AREA_LEFT + AREA_WIDTH * doublings(x) / axes->x_span;
}

static double y_pixel(const struct axes *axes, double y)
{
    return AREA_BOTTOM - (AREA_BOTTOM - AREA_TOP) * y / axes->y_top;
}

static void draw_axes(const struct plot *plot, size_t panel, const struct axes *axes, FILE *file)
{
    double unit = axes->y_top >= 2e6 ? 1e6 : axes->y_top >= 2e3 ? 1e3 : 1;
    const char *suffix = unit == 1e6 ? "M" : unit == 1e3 ? "k" : "";
    double free_from = 0;

    fprintf(file, "<text x='%d' y='%d' font-weight='bold'>%s</text>\n", AREA_LEFT, AREA_TOP - 14,
            plot->panels[panel].title);
    fprintf(file, "<text x='%d' y='%d' text-anchor='middle'>%s</text>\n",
            AREA_LEFT + AREA_WIDTH / 2, AREA_BOTTOM + 36, plot->panels[panel].x_label);
    for (int tick = 0; tick * axes->y_step <= axes->y_top; tick++) {
        double y = y_pixel(axes, tick * axes->y_step);

        fprintf(file, "<path d='M%d %.1fh%d' stroke='#ddd'/>\n", AREA_LEFT, y, AREA_WIDTH);
        fprintf(file, "<text x='%d' y='%.1f' text-anchor='end'>%g%s</text>\n", AREA_LEFT - 8, y + 4,
                tick * axes->y_step / unit, tick ? suffix : "");
    }
    for (const struct plot_point *p = plot->points; p < plot->points + plot->point_count; p++) {
        if (p->panel != panel || x_pixel(axes, p->x) < free_from)
            continue;
        fprintf(file, "<text x='%.1f' y='%d' text-anchor='middle'>%u</text>\n", x_pixel(axes, p->x),
                AREA_BOTTOM + 18, p->x);
        free_from = x_pixel(axes, p->x) + MIN_TICK_GAP;
    }
}

static void draw_series(const struct plot *plot, size_t panel, size_t series,
                        const struct axes *axes, FILE *file)
{
    const struct plot_point *last = NULL;

    for (const struct plot_point *p = plot->points; p < plot->points + plot->point_count; p++) {
        if (!matches(p, panel, series))
            continue;
        if (last)
            fprintf(file, "<path d='M%.1f %.1fL%.1f %.1f' stroke='%s' stroke-width='2'/>\n",
                    x_pixel(axes, last->x), y_pixel(axes, last->y), x_pixel(axes, p->x),
                    y_pixel(axes, p->y), colour_of(series));
        fprintf(file,
                "<circle cx='%.1f' cy='%.1f' r='3.5' fill='%s'><title>%s, %u: %.0f</title>"
                "</circle>\n",
                x_pixel(axes, p->x), y_pixel(axes, p->y), colour_of(series), plot->series[series],
                p->x, p->y);
        last = p;
    }
}

void plot_write(const struct plot *plot, FILE *file)
{
    int width = 0;
    int left = 0;

    for (size_t panel = 0; panel < plot->panel_count; panel++)
        width += has_points(plot, panel, ANY) ? PANEL_WIDTH : 0;
    fprintf(file,
            "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' viewBox='0 0 %d %d' "
            "font-family='sans-serif' font-size='12'>\n"
            "<rect width='100%%' height='100%%' fill='white'/>\n"
            "<text x='%d' y='26' font-size='15'>%s</text>\n",
            width, HEIGHT, width, HEIGHT, AREA_LEFT, plot->title);

    for (size_t panel = 0; panel < plot->panel_count; panel++) {
        if (!has_points(plot, panel, ANY))
            continue;
        struct axes axes = fit_axes(plot, panel);
        fprintf(file, "<g transform='translate(%d)'>\n", left);
        draw_axes(plot, panel, &axes, file);
        for (size_t series = 0; series < plot->series_count; series++)
            draw_series(plot, panel, series, &axes, file);
        fputs("</g>\n", file);
        left += PANEL_WIDTH;
    }

    left = AREA_LEFT;
    for (size_t series = 0; series < plot->series_count; series++) {
        if (!has_points(plot, ANY, series))
            continue;
        fprintf(file, "<rect x='%d' y='%d' width='16' height='4' fill='%s'/>\n", left, HEIGHT - 22,
                colour_of(series));
        fprintf(file, "<text x='%d' y='%d'>%s</text>\n", left + 22, HEIGHT - 16,
                plot->series[series]);
        left += LEGEND_STEP;
    }
    fputs("</svg>\n", file);
}
