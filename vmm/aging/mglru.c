#include "vmm/aging/mglru.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "vmm/base/file.h"
#include "vmm/base/host.h"
#include "vmm/base/util.h"

#define SWITCH_PATH  "/sys/kernel/mm/lru_gen/enabled"
#define CONTROL_PATH "/sys/kernel/debug/lru_gen"

#define SWITCH_CORE       1u
#define SWITCH_PAGE_WALKS 2u /* without these, a pass clears no accessed bits */
#define MAX_SWAPPINESS    200
#define MAX_SEARCHES      8

struct mglru {
    int fd;
    char path[PATH_MAX]; /* the cgroup's, as the listing has it */
    char *listing;
    size_t capacity;
};

/*
 * Older walks read only the process's page tables, so a guest's busiest pages look idle. Trying it
 * would take a running guest and would age the caller's whole cgroup, hence the version.
 */
static bool walks_see_guests(const char *release)
{
    return strverscmp(release, "6.12") >= 0;
}

static int open_control(struct vmm_error *err)
{
    struct utsname host;
    char text[32];
    int fd;

    if (!uname(&host) && !walks_see_guests(host.release))
        return error_set(err, ENOTSUP,
                         "MGLRU in Linux %s cannot see a guest's accesses; use Linux 6.12 or "
                         "later, or age page by page",
                         host.release);
    if (read_text_file(SWITCH_PATH, text, sizeof(text)))
        return error_set(err, ENOTSUP, "this kernel has no MGLRU; use one with CONFIG_LRU_GEN");
    if (!(strtoul(text, NULL, 16) & SWITCH_CORE))
        return error_set(err, ENOTSUP, "MGLRU is turned off; write y to " SWITCH_PATH);
    if (!(strtoul(text, NULL, 16) & SWITCH_PAGE_WALKS))
        return error_set(err, ENOTSUP,
                         "MGLRU does not walk page tables; write y to " SWITCH_PATH
                         ", on a CPU that sets accessed bits");
    fd = host_open_path(CONTROL_PATH, O_RDWR);
    if (fd < 0)
        return error_set(err, errno, "cannot open " CONTROL_PATH ": %s; %s", strerrordesc_np(errno),
                         errno == ENOENT ? "mount debugfs" : "run as root");
    return fd;
}

int mglru_probe(struct vmm_error *err)
{
    int fd = open_control(err);

    if (fd < 0)
        return fd;
    close_fd(&fd);
    return 0;
}

void mglru_close(struct mglru *mglru)
{
    if (!mglru)
        return;
    close_fd(&mglru->fd);
    free(mglru->listing);
    free(mglru);
}

/* "SEQUENCE AGE_MS ANON FILE", the oldest first. */
static void parse_generation(char *line, struct mglru_node *node)
{
    memmove(node->pages + 1, node->pages, sizeof(node->pages) - sizeof(node->pages[0]));
    node->youngest = strtoull(line, &line, 10);
    strtoull(line, &line, 10);
    node->pages[0] = strtoull(line, NULL, 10);
    node->generations += node->generations < MGLRU_MAX_GENERATIONS;
}

bool mglru_parse(char *listing, const char *cgroup_path, struct mglru_view *view)
{
    struct mglru_node *node = NULL;
    bool ours = false;

    view->node_count = 0;
    for (char *line; (line = strsep(&listing, "\n")) && *line;) {
        if (strncmp(line, "memcg ", 6) == 0) {
            const char *path = strchr(line, '/');

            /* A removed cgroup stays listed while it has pages, ahead of a new one of its name. */
            ours = path && strcmp(path, cgroup_path) == 0;
            node = NULL;
            if (ours) {
                view->cgroup_id = strtoull(line + 6, NULL, 10);
                view->node_count = 0;
            }
        } else if (ours && strncmp(line, " node ", 6) == 0) {
            if (view->node_count == MGLRU_MAX_NODES)
                break;
            node = &view->nodes[view->node_count++];
            *node = (struct mglru_node){.id = (unsigned)strtoul(line + 6, NULL, 10)};
        } else if (node) {
            parse_generation(line, node);
        }
    }
    return view->node_count != 0;
}

static int read_listing(struct mglru *mglru, struct vmm_error *err)
{
    size_t length = 0;
    ssize_t n;

    do {
        if (length + 1 >= mglru->capacity) {
            size_t capacity = 2 * mglru->capacity + 16 * KIB;
            char *larger = realloc(mglru->listing, capacity);

            if (!larger)
                return error_no_memory(err);
            mglru->listing = larger;
            mglru->capacity = capacity;
        }
        n = pread(mglru->fd, mglru->listing + length, mglru->capacity - 1 - length, (off_t)length);
        if (n < 0)
            return error_errno(err, "cannot read " CONTROL_PATH);
        length += (size_t)n;
    } while (n);
    mglru->listing[length] = '\0';
    return 0;
}

int mglru_read(struct mglru *mglru, struct mglru_view *view, struct vmm_error *err)
{
    int ret = read_listing(mglru, err);

    /* The listing can skip a cgroup while others come and go. */
    if (!ret && !mglru_parse(mglru->listing, mglru->path, view))
        return error_set(err, EBUSY, "MGLRU does not list cgroup %s", mglru->path);
    return ret;
}

/*
 * The listing has paths from the top of the host's hierarchy, which a container cannot see, and
 * every container may have a cgroup of our name. A neighbour with a unique name shows which is
 * ours. Leaves the path empty if the listing skipped it.
 */
static int find_path(struct mglru *mglru, const struct cgroup *cgroup, struct vmm_error *err)
{
    char marker[CGROUP_NAME_BYTES];
    int ret = cgroup_make_marker(cgroup, marker, err);
    const char *found, *line;

    if (ret)
        return ret;
    ret = read_listing(mglru, err);
    cgroup_remove_marker(cgroup, marker);
    if (ret || !(found = strstr(mglru->listing, marker)))
        return ret;
    line = memrchr(mglru->listing, '\n', (size_t)(found - mglru->listing));
    line = strchr(line ? line : mglru->listing, '/');
    snprintf(mglru->path, sizeof(mglru->path), "%.*s%s", (int)(found - line), line, cgroup->name);
    return 0;
}

int mglru_open(const struct cgroup *cgroup, struct mglru **out, struct vmm_error *err)
{
    struct mglru *mglru = calloc(1, sizeof(*mglru));
    int ret;

    if (!mglru)
        return error_no_memory(err);
    mglru->fd = open_control(err);
    ret = mglru->fd < 0 ? mglru->fd : 0;
    for (int i = 0; !ret && !mglru->path[0] && i < MAX_SEARCHES; i++)
        ret = find_path(mglru, cgroup, err);
    if (!ret && !mglru->path[0])
        ret = error_set(err, EBUSY, "MGLRU does not list cgroup %s", cgroup->path);
    if (ret)
        mglru_close(mglru);
    else
        *out = mglru;
    return ret;
}

static int command(struct mglru *mglru, char verb, const struct mglru_view *view, unsigned node,
                   uint64_t sequence, struct vmm_error *err)
{
    char text[96];
    /* Without swappiness both verbs pass guest memory over. The last 1 forces a full scan. */
    int length = snprintf(text, sizeof(text), "%c %" PRIu64 " %u %" PRIu64 " %d%s", verb,
                          view->cgroup_id, node, sequence, MAX_SWAPPINESS, verb == '+' ? " 1" : "");

    /* Newer kernels say EEXIST if their own reclaim has just opened that generation. */
    if (write(mglru->fd, text, (size_t)length) < 0 && errno != EEXIST)
        return error_errno(err, "MGLRU refused '%s'", text);
    return 0;
}

int mglru_age(struct mglru *mglru, const struct mglru_view *view, struct vmm_error *err)
{
    int ret = 0;

    for (unsigned i = 0; !ret && i < view->node_count; i++)
        ret = command(mglru, '+', view, view->nodes[i].id, view->nodes[i].youngest, err);
    return ret;
}

int mglru_evict(struct mglru *mglru, const struct mglru_view *view, unsigned kept,
                struct vmm_error *err)
{
    int ret = 0;

    for (unsigned i = 0; !ret && i < view->node_count; i++)
        if (view->nodes[i].generations > kept)
            ret = command(mglru, '-', view, view->nodes[i].id, view->nodes[i].youngest - kept, err);
    return ret;
}
