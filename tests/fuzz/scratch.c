#include "tests/fuzz/scratch.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "vmm/api/schema.h"
#include "vmm/api/support.h"

static char folder[PATH_MAX];
static int home = -1;

static void remove_folder(void)
{
    rmdir(folder);
}

/* The text is judged after parsing, since a slash has several spellings. */
bool scratch_escapes(const char *json, size_t length)
{
    struct vmm_error err;
    json_t *value = schema_parse(json, length, "it", &err);
    char *plain = value ? json_dumps(value, 0) : NULL;
    bool found = value && (!plain || strchr(plain, '/'));

    free(plain);
    json_decref(value);
    return found;
}

void scratch_open(struct monitor *monitor)
{
    const char *parent = getenv("TMPDIR");
    struct vmm_error err;

    if (home < 0) {
        snprintf(folder, sizeof(folder), "%s/vmm-fuzz-XXXXXX", parent ? parent : "/tmp");
        home = open(".", O_PATH | O_CLOEXEC);
        if (home < 0 || !mkdtemp(folder) || atexit(remove_folder))
            abort();
    }
    if (chdir(folder) || close(creat("kernel", 0600)) || close(creat("disk", 0600)) ||
        monitor_init(monitor, "fuzz", &err))
        abort();
    monitor->host.halt_poll_ns = -2; /* which vmm_create() refuses */
}

void scratch_close(struct monitor *monitor)
{
    DIR *listing = opendir(".");

    if (!listing || monitor->vm)
        abort();
    monitor_destroy(monitor);
    for (struct dirent *entry; (entry = readdir(listing));)
        unlink(entry->d_name);
    closedir(listing);
    if (fchdir(home))
        abort();
}

void check_message(const char *message)
{
    char *copy = message && *message ? strdup(message) : NULL;

    if (!copy)
        abort();
    make_printable(copy);
    if (strcmp(copy, message) != 0)
        abort();
    free(copy);
}
