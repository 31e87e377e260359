#include "vmm/cli/detour.h"

#include "vmm/cli/porter.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define DETOUR(name, ...)                                                                          \
    int real_##name(__VA_ARGS__) __asm__("__real_" #name);                                         \
    int detour_##name(__VA_ARGS__) __asm__("__wrap_" #name);                                       \
    int detour_##name(__VA_ARGS__)

static bool confined;
static _Thread_local struct vmm_error outcome;

void detour_begin(void)
{
    confined = true;
}

const char *detour_reason(void)
{
    return outcome.code == -EACCES && *outcome.message ? outcome.message : NULL;
}

/* Landlock answers a link between folders with EXDEV. */
static bool is_refusal(int result)
{
    return result < 0 && confined && (errno == EACCES || errno == EXDEV);
}

/* The descriptor that the path stands for, or -1. */
static int own_descriptor(const char *path)
{
    static const char *const folders[] = {"/proc/self/fd/", "/dev/fd/"};
    const char *number = basename(path);

    for (size_t i = 0; i < sizeof(folders) / sizeof(folders[0]); i++)
        if (number == path + strlen(folders[i]) && !strncmp(path, folders[i], strlen(folders[i])))
            return (int)strtol(number, NULL, 10);
    return -1;
}

static int ask(struct errand *errand, int at, const char *path)
{
    errand->folder = open_place(at, path, errand->name);
    if (errand->folder < 0)
        return -1;

    int result = porter_run(errand, &outcome), saved = errno;

    close(errand->folder);
    errno = saved;
    return result;
}

static int open_elsewhere(int at, const char *path, int flags, unsigned mode)
{
    struct errand errand = {ERRAND_REOPEN, -1, own_descriptor(path), (unsigned)flags, mode, "", ""};
    char real[PATH_MAX + 2];
    struct stat status;

    if (errand.file >= 0)
        return porter_run(&errand, NULL);
    errand.kind = ERRAND_OPEN;
    if (at != AT_FDCWD || flags & O_NOFOLLOW || !realpath(path, real))
        return ask(&errand, at, path);
    if (!stat(real, &status) && S_ISDIR(status.st_mode))
        memcpy(real + strlen(real), "/.", 3);
    return ask(&errand, at, real);
}

static unsigned mode_among(int flags, va_list rest)
{
    return flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, unsigned) : 0;
}

DETOUR(openat64, int at, const char *path, int flags, ...)
{
    va_list rest;

    va_start(rest, flags);

    unsigned mode = mode_among(flags, rest);
    int fd = real_openat64(at, path, flags, mode);

    va_end(rest);
    return is_refusal(fd) && !(flags & O_PATH) ? open_elsewhere(at, path, flags, mode) : fd;
}

DETOUR(open64, const char *path, int flags, ...)
{
    va_list rest;

    va_start(rest, flags);

    int fd = detour_openat64(AT_FDCWD, path, flags, mode_among(flags, rest));

    va_end(rest);
    return fd;
}

/* The library links and renames only within a folder. */
static int move_elsewhere(struct errand *errand, const char *from, int at, const char *to)
{
    snprintf(errand->text, sizeof(errand->text), "%s", from);
    return ask(errand, at, to);
}

DETOUR(linkat, int from_at, const char *from, int at, const char *to, int flags)
{
    int result = real_linkat(from_at, from, at, to, flags), file = own_descriptor(from);

    if (!is_refusal(result))
        return result;
    return move_elsewhere(
        &(struct errand){.kind = file < 0 ? ERRAND_LINK : ERRAND_NAME_FILE, .file = file}, from, at,
        to);
}

DETOUR(renameat, int from_at, const char *from, int at, const char *to)
{
    int result = real_renameat(from_at, from, at, to);

    return is_refusal(result)
               ? move_elsewhere(&(struct errand){.kind = ERRAND_RENAME, .file = -1}, from, at, to)
               : result;
}

DETOUR(unlinkat, int at, const char *path, int flags)
{
    int result = real_unlinkat(at, path, flags);

    return is_refusal(result) && !flags
               ? ask(&(struct errand){.kind = ERRAND_UNLINK, .file = -1}, at, path)
               : result;
}

DETOUR(unlink, const char *path)
{
    return detour_unlinkat(AT_FDCWD, path, 0);
}

DETOUR(mkdir, const char *path, mode_t mode)
{
    int result = real_mkdir(path, mode);

    return is_refusal(result)
               ? move_elsewhere(&(struct errand){.kind = ERRAND_MAKE_FOLDER, .file = -1}, path,
                                AT_FDCWD, "/")
               : result;
}

DETOUR(bind, int fd, const struct sockaddr *address, socklen_t length)
{
    const char *path = ((const struct sockaddr_un *)address)->sun_path;
    int result = real_bind(fd, address, length);

    return is_refusal(result) && address->sa_family == AF_UNIX && *path
               ? ask(&(struct errand){.kind = ERRAND_BIND, .file = fd}, AT_FDCWD, path)
               : result;
}
