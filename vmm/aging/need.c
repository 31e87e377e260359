#include "vmm/aging/need.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vmm/aging/cgroup.h"
#include "vmm/base/file.h"
#include "vmm/base/host.h"
#include "vmm/base/util.h"

/* Pressure begins when less than this share is available, and is full at a quarter of that. */
#define COMFORT_SHARE     8
#define MAX_COMFORT_BYTES (16 * GIB)
#define FLOOR_SHARE       4
#define STEP_SHARE        16
/*
 * Or when tasks stall for more than the first share of the time, and grows up to the second. Stalls
 * outlast their cause, as while swapped pages return, so they alone never make it high.
 */
#define LEAST_STALL        0.001
#define FULL_STALL         0.1
#define MAX_STALL_PRESSURE 0.25
/* Stalls are averaged over about this long. */
#define STALL_WINDOW_NS (2 * NS_PER_SEC)
#define MAX_LEVELS      16

struct stalls {
    uint64_t read_ns, total_us;
    double share;
};

struct need {
    char cgroup[PATH_MAX]; /* empty without cgroup v2 */
    struct stalls host, levels[MAX_LEVELS];
};

int need_create(struct need **need, struct vmm_error *err)
{
    if (!host_memory_bytes("MemAvailable:"))
        return error_set(err, ENOTSUP, "reclaiming by need reads /proc/meminfo; mount /proc");
    *need = calloc(1, sizeof(**need));
    if (!*need)
        return error_no_memory(err);
    cgroup_find_own((*need)->cgroup, NULL);
    return 0;
}

static double between(double value, double none, double full)
{
    double share = (value - none) / (full - none);

    return share < 0 ? 0 : share > 1 ? 1 : share;
}

struct shortage need_judge(const struct supply *supply)
{
    uint64_t comfort = min_u64(supply->total_bytes / COMFORT_SHARE, MAX_COMFORT_BYTES) + 1;
    double pressure =
        between((double)supply->available_bytes, (double)comfort, (double)comfort / FLOOR_SHARE);
    /* With plenty free, whoever stalls is up against a limit of their own. */
    double stall = supply->free_bytes < comfort
                       ? MAX_STALL_PRESSURE * between(supply->stall_share, LEAST_STALL, FULL_STALL)
                       : 0;

    return (struct shortage){stall > pressure ? stall : pressure, comfort / STEP_SHARE + 1};
}

static uint64_t number_after(const char *text, const char *key)
{
    const char *found = strstr(text, key);

    return found ? strtoull(found + strlen(key), NULL, 10) : 0;
}

/* The text is empty if there is no such file. */
static const char *read_in(const char *folder, const char *name, char *text, size_t capacity)
{
    char path[PATH_MAX + 32];

    snprintf(path, sizeof(path), "%s/%s", folder, name);
    return read_text_file(path, text, capacity) ? "" : text;
}

static double follow_stalls(struct stalls *stalls, const char *folder, const char *name)
{
    char text[256];
    uint64_t total_us = number_after(read_in(folder, name, text, sizeof(text)), "total=");
    uint64_t now_ns = monotonic_ns();
    double elapsed_ns = (double)(now_ns - stalls->read_ns);

    if (stalls->read_ns && total_us >= stalls->total_us)
        stalls->share = (stalls->share * STALL_WINDOW_NS +
                         (double)((total_us - stalls->total_us) * NS_PER_US)) /
                        (STALL_WINDOW_NS + elapsed_ns);
    stalls->read_ns = now_ns;
    stalls->total_us = total_us;
    return stalls->share;
}

static struct shortage read_host(struct need *need)
{
    char buffer[4096];
    const char *text = read_in("/proc", "meminfo", buffer, sizeof(buffer));
    struct supply supply = {
        (number_after(text, "MemTotal:") - number_after(text, "Hugetlb:")) * KIB,
        number_after(text, "MemFree:") * KIB, number_after(text, "MemAvailable:") * KIB,
        follow_stalls(&need->host, "/proc/pressure", "memory")};

    return supply.total_bytes ? need_judge(&supply) : (struct shortage){0};
}

static struct shortage read_cgroup(const char *folder, struct stalls *stalls)
{
    static const char *const limits[] = {"memory.max", "memory.high"};
    struct supply supply = {.total_bytes = UINT64_MAX};
    char buffer[4096];

    for (size_t i = 0; i < ARRAY_SIZE(limits); i++) {
        uint64_t bytes = number_after(read_in(folder, limits[i], buffer, sizeof(buffer)), "");

        supply.total_bytes = bytes ? min_u64(bytes, supply.total_bytes) : supply.total_bytes;
    }
    if (supply.total_bytes == UINT64_MAX)
        return (struct shortage){0};

    uint64_t used = number_after(read_in(folder, "memory.current", buffer, sizeof(buffer)), "");
    const char *text = read_in(folder, "memory.stat", buffer, sizeof(buffer));
    uint64_t room = supply.total_bytes + number_after(text, "\nactive_file ") +
                    number_after(text, "\ninactive_file ");

    supply.free_bytes = supply.total_bytes - min_u64(supply.total_bytes, used);
    supply.available_bytes = room - min_u64(room, used);
    supply.stall_share = follow_stalls(stalls, folder, "memory.pressure");
    return need_judge(&supply);
}

struct shortage need_read(struct need *need)
{
    struct shortage worst = read_host(need);
    char folder[PATH_MAX];

    memcpy(folder, need->cgroup, sizeof(folder));
    for (int i = 0; i < MAX_LEVELS && strlen(folder) >= strlen(CGROUP_MOUNT); i++) {
        struct shortage level = read_cgroup(folder, &need->levels[i]);

        worst = level.pressure > worst.pressure ? level : worst;
        *strrchr(folder, '/') = '\0';
    }
    return worst;
}
