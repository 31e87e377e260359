#include "vmm/cli/detach.h"

#include "vmm/api/sockets.h"
#include "vmm/api/support.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define KEPT_BYTES   (4 * MEBIBYTE)
#define TRIM_MS      5000
#define KEPT_SECONDS (24 * 60 * 60)

static const char *const suffixes[] = {LOG_SUFFIX, ENDING_SUFFIX};

static struct {
    int ready_fd;
    int fds[COUNT(suffixes)];
} self = {-1, {-1, -1}};

static int path_beside(const char *socket_path, const char *suffix, char path[PATH_MAX])
{
    return snprintf(path, PATH_MAX, "%s%s", socket_path, suffix) < PATH_MAX ? 0 : -ENAMETOOLONG;
}

int detach_path(const char *vm, const char *suffix, char path[PATH_MAX], struct vmm_error *err)
{
    char named[PATH_MAX];

    if (!strchr(vm, '/') && (sockets_check_name(vm, err) || sockets_path_of(vm, false, named, err)))
        return err->code;
    return path_beside(strchr(vm, '/') ? vm : named, suffix, path)
               ? fail(err, -ENAMETOOLONG, "the path of the control socket is too long")
               : 0;
}

int detach_begin(struct vmm_error *err)
{
    char name[VMM_MAX_NAME + 1];
    int ends[2], status = 0;
    pid_t child = pipe2(ends, O_CLOEXEC) ? -1 : fork();

    if (child < 0)
        return fail_errno(err, "cannot start a process");
    close(ends[!!child]);
    if (!child) {
        self.ready_fd = ends[1];
        setsid();
        return 0;
    }

    ssize_t length = TEMP_FAILURE_RETRY(read(ends[0], name, sizeof(name)));

    if (length > 0)
        _exit(dprintf(STDOUT_FILENO, "%.*s\n", (int)length, name) < 0);
    TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
    _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
}

static void remove_old_files(void)
{
    char path[PATH_MAX];
    struct vmm_error ignored;
    struct stat status;
    DIR *folder = sockets_folder(path, false, &ignored) ? NULL : opendir(path);

    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        const char *dot = strrchr(entry->d_name, '.');

        if (!dot || choice_index(LOG_SUFFIX "|" ENDING_SUFFIX, dot) < 0)
            continue;
        snprintf(path, sizeof(path), "%.*s", (int)(dot - entry->d_name), entry->d_name);
        if (strstr(path, SOCKET_SUFFIX) && faccessat(dirfd(folder), path, F_OK, 0) &&
            !fstatat(dirfd(folder), entry->d_name, &status, 0) &&
            time(NULL) - status.st_mtime > KEPT_SECONDS)
            unlinkat(dirfd(folder), entry->d_name, 0);
    }
    if (folder)
        closedir(folder);
}

static bool is_our_output(const char *path)
{
    struct stat file, output;

    return !stat(path, &file) && !fstat(STDOUT_FILENO, &output) && file.st_dev == output.st_dev &&
           file.st_ino == output.st_ino;
}

/* A monitor that replaces a detached one has that one's log as its output, and carries both on. */
int detach_open(const char *socket_path, int *log, struct vmm_error *err)
{
    char path[PATH_MAX];
    bool successor = !path_beside(socket_path, LOG_SUFFIX, path) && is_our_output(path);

    for (size_t i = 0; i < COUNT(suffixes) && !path_beside(socket_path, suffixes[i], path); i++) {
        if (!successor && (self.ready_fd >= 0 || i))
            unlink(path);
        if ((successor || self.ready_fd >= 0) &&
            (self.fds[i] =
                 open(path, O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW | O_CLOEXEC, 0600)) < 0)
            return fail_errno(err, "cannot make %s", path);
    }
    *log = self.ready_fd >= 0 ? self.fds[0] : -1;
    if (self.ready_fd >= 0)
        remove_old_files();
    return 0;
}

void detach_ready(const char *name)
{
    int nothing = self.ready_fd < 0 ? -1 : open("/dev/null", O_RDONLY | O_CLOEXEC);

    if (self.ready_fd < 0)
        return;
    dup2(nothing, STDIN_FILENO);
    dup2(self.fds[0], STDOUT_FILENO);
    dup2(self.fds[0], STDERR_FILENO);
    write_fully(self.ready_fd, name, strlen(name));
    close(self.ready_fd);
    close(nothing);
}

int detach_trim(void)
{
    struct stat status;

    if (self.fds[0] < 0)
        return -1;
    if (!fstat(self.fds[0], &status) && (uint64_t)status.st_blocks * 512 > 2 * KEPT_BYTES)
        fallocate(self.fds[0], FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
                  (off_t)(((uint64_t)status.st_size - KEPT_BYTES) / MEBIBYTE * MEBIBYTE));
    return TRIM_MS;
}

void detach_rename(const char *from, const char *to)
{
    char old[PATH_MAX], new[PATH_MAX];

    for (size_t i = 0; i < COUNT(suffixes); i++)
        if (!path_beside(from, suffixes[i], old) && !path_beside(to, suffixes[i], new))
            rename(old, new);
}

void detach_record(const json_t *ending)
{
    if (self.fds[1] >= 0 && !ftruncate(self.fds[1], 0))
        json_dumpfd(ending, self.fds[1], 0);
}
