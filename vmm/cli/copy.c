#include "vmm/cli/copy.h"

#include "vmm/api/support.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_DEPTH  256
#define PIPE_BYTES (1 << 20)

/* Its arguments are the destination and the name in the stream. */
static const char unpack_script[] =
    "[ \"$2\" != ./. ] || mkdir -p \"$1\" || exit\n"
    "[ ! -d \"$1\" ] || { cd \"$1\" && exec tar -xof -; } || exit\n"
    "case $1 in */) mkdir -p \"$1\" && cd \"$1\" && exec tar -xof -; exit;; esac\n"
    "mkdir -p \"${1%/*}/\" && stage=$(mktemp -d \"${1%/*}/.vmm-cp.XXXXXX\") || exit\n"
    "(cd \"$stage\" && tar -xof -) && mv -f \"$stage/$2\" \"$1\"\n"
    "status=$?; rm -rf \"$stage\"; exit $status\n";

/* Its arguments are the folder and the name in it. */
static const char pack_script[] = "[ -e \"$1/$2\" ] || [ -L \"$1/$2\" ] || { echo there is no such "
                                  "file or folder >&2; exit 1; }\n"
                                  "cd \"$1\" && exec tar -cf - \"$2\"\n";

struct split {
    char folder[PATH_MAX];
    char member[NAME_MAX + 3]; /* "./NAME", which no program takes for an option */
    const char *name;          /* "." for a folder's contents */
};

static int split_path(const char *path, struct split *split, struct vmm_error *err)
{
    size_t end = strlen(path), start;

    while (end > 1 && path[end - 1] == '/')
        end--;
    for (start = end; start && path[start - 1] != '/';)
        start--;
    if (!*path || end >= PATH_MAX - 2 || end - start > NAME_MAX)
        return fail(err, -EINVAL, "a path is empty or too long");
    if (end - start == 2 && !strncmp(path + start, "..", 2))
        start = end;
    snprintf(split->folder, sizeof(split->folder), "%s%.*s", *path == '/' ? "" : "./", (int)start,
             path);
    snprintf(split->member, sizeof(split->member), "./%.*s", start == end ? 1 : (int)(end - start),
             start == end ? "." : path + start);
    split->name = split->member + 2;
    return 0;
}

/* The host's tar and the guest's script are at the two ends of a pipe. */
static int start_tar(struct transfer *transfer, const char *const *tar, bool inward,
                     struct vmm_error *err)
{
    int ends[2];

    if (pipe2(ends, O_CLOEXEC))
        return fail_errno(err, "cannot make a pipe");
    fcntl(ends[0], F_SETPIPE_SZ, PIPE_BYTES);
    *transfer = (struct transfer){{.argv = tar,
                                   .package = "tar",
                                   .input = inward ? -1 : ends[0],
                                   .output = inward ? ends[1] : -1},
                                  ends[!inward],
                                  inward};

    int result = helper_start(&transfer->tar, err);

    close(ends[inward]);
    if (result)
        close(transfer->pipe);
    return result;
}

static int run_script(struct transfer *transfer, guest_runner *run, void *vm,
                      const char *const *script, struct vmm_error *err)
{
    struct vmm_error host_err;
    int status = 0, complaints = complaints_open(err);
    bool inward = transfer->inward;
    struct vmm_command command = {.size = sizeof(command),
                                  .argv = script,
                                  .stdin_fd = inward ? transfer->pipe : -1,
                                  .stdout_fd = inward ? -1 : transfer->pipe,
                                  .stderr_fd = complaints};
    int result = complaints < 0 ? complaints : run(vm, &command, &status, err);
    bool guest_spoke = lseek(complaints, 0, SEEK_CUR) > 0;

    close(transfer->pipe);
    if ((result && guest_spoke) || (!result && status))
        result = complaints_tell(complaints, "in the guest", status, false, err);
    if (complaints >= 0)
        close(complaints);
    if (!helper_finish(&transfer->tar, &host_err))
        return result;
    /* When one end fails so does the other, and then the sender usually knows the cause. */
    if (host_err.code != -EPIPE && (!result || inward || (status && !guest_spoke)))
        return fail(err, host_err.code, "%s", host_err.message);
    return result;
}

int copy_begin(struct inward_copy *copy, struct vmm_error *err)
{
    struct split from;
    struct stat status;

    if (lstat(copy->source, &status))
        return fail_errno(err, "cannot copy %s", copy->source);
    if (split_path(copy->source, &from, err))
        return err->code;

    const char *const tar[] = {"tar", "-cf-",      "-b128",     "--no-unquote",
                               "-C",  from.folder, from.member, NULL};

    return start_tar(&copy->transfer, tar, true, err);
}

int copy_finish(struct inward_copy *copy, guest_runner *run, void *vm, struct vmm_error *err)
{
    struct split from;
    char to[PATH_MAX + 2];

    snprintf(to, sizeof(to), "%s%s", *copy->destination == '/' ? "" : "./", copy->destination);
    split_path(copy->source, &from, err);

    const char *const script[] = {VMM_GUEST_SHELL, "-c", unpack_script, "sh", to,
                                  from.member,     NULL};

    if (run_script(&copy->transfer, run, vm, script, err))
        return fail(err, err->code, "cannot copy %s: %s", copy->source, err->message);
    return 0;
}

/* ---- From the private folder in which a guest's stream is unpacked ---- */

static int open_folder(int parent, const char *name)
{
    return openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
}

static int place(int from, const char *name, int to, const char *new_name, unsigned depth,
                 struct vmm_error *err);

/* With `to` negative, only looks. */
/* NOLINTNEXTLINE(misc-no-recursion): MAX_DEPTH bounds it */
static int place_contents(int from, const char *name, int to, unsigned depth, struct vmm_error *err)
{
    int fd = open_folder(from, name), result = 0;
    DIR *folder = fd < 0 ? NULL : fdopendir(fd);

    if (!folder)
        return fail_errno(err, "cannot read the folder %s", name);
    for (struct dirent *entry; !result && (entry = readdir(folder));)
        if (choice_index(".|..", entry->d_name) < 0)
            result = place(fd, entry->d_name, to, entry->d_name, depth + 1, err);
    closedir(folder);
    return result;
}

/* Moves it, or merges it into a folder that is there. With `to` negative, only looks. */
/* NOLINTNEXTLINE(misc-no-recursion): MAX_DEPTH bounds it */
static int place(int from, const char *name, int to, const char *new_name, unsigned depth,
                 struct vmm_error *err)
{
    struct stat status;

    if (fstatat(from, name, &status, AT_SYMLINK_NOFOLLOW))
        return fail_errno(err, "the guest has not sent %s", name);
    if (!S_ISDIR(status.st_mode) && !S_ISREG(status.st_mode) && !S_ISLNK(status.st_mode))
        return fail(err, -EINVAL, "%s is not a file, a folder or a link", name);
    if (depth > MAX_DEPTH)
        return fail(err, -ELOOP, "its folders are nested more than %d deep", MAX_DEPTH);
    if (to < 0) {
        bool folder = S_ISDIR(status.st_mode);
        mode_t mode = (status.st_mode & ACCESSPERMS) | (folder ? S_IRWXU : 0);

        if (mode != (status.st_mode & ALLPERMS) && fchmodat(from, name, mode, 0))
            return fail_errno(err, "cannot set the mode of %s", name);
        return folder ? place_contents(from, name, -1, depth, err) : 0;
    }

    int existing = S_ISDIR(status.st_mode) ? open_folder(to, new_name) : -1;

    if (existing < 0)
        return renameat(from, name, to, new_name) ? fail_errno(err, "cannot make %s", new_name) : 0;

    int result = place_contents(from, name, existing, depth, err);

    close(existing);
    return result;
}

/* What is left may be of any depth and mode, which rm and chmod deal with. */
static void remove_stage(const char *stage)
{
    const char *const argv[] = {"sh", "-c", "chmod -R u+rwX \"$0\"; rm -rf \"$0\"", stage, NULL};
    struct helper helper = {.argv = argv, .package = "dash", .input = -1, .output = -1};
    struct vmm_error ignored;

    if (rmdir(stage) && !helper_start(&helper, &ignored))
        helper_finish(&helper, &ignored);
}

/* tar is safe in an empty folder of its own. Only the name that was asked for leaves that. */
static int fetch(guest_runner *run, void *vm, const struct split *from, const struct split *to,
                 struct vmm_error *err)
{
    char stage[PATH_MAX + 32], inner[PATH_MAX + NAME_MAX + 64];

    snprintf(stage, sizeof(stage), "%s/.vmm-cp.XXXXXX", to->folder);
    if (!mkdtemp(stage))
        return fail_errno(err, "cannot write in %s", to->folder);
    /* One level down, since a stream sets the mode of its ".". */
    snprintf(inner, sizeof(inner), "%s/in", stage);

    const char *const tar[] = {"tar",
                               "-xf-",
                               "-b128",
                               "-B",
                               "--no-same-owner",
                               "--no-same-permissions",
                               "--no-unquote",
                               "--warning=no-timestamp",
                               "-C",
                               inner,
                               NULL};
    const char *const script[] = {VMM_GUEST_SHELL, "-c",         pack_script, "sh",
                                  from->folder,    from->member, NULL};
    struct transfer transfer = {0};
    int result = mkdir(inner, ACCESSPERMS) ? fail_errno(err, "cannot make %s", inner)
                                           : start_tar(&transfer, tar, false, err);

    if (!result)
        result = run_script(&transfer, run, vm, script, err);

    int target = open(to->folder, O_PATH | O_DIRECTORY | O_CLOEXEC);

    if (!result && target < 0)
        result = fail_errno(err, "cannot open %s", to->folder);
    if (!result)
        result = place(AT_FDCWD, inner, -1, NULL, 0, err);
    if (strcmp(from->name, ".") != 0)
        snprintf(inner + strlen(inner), sizeof(inner) - strlen(inner), "/%s", from->name);
    if (!result)
        result = place(AT_FDCWD, inner, target, to->name, 0, err);
    if (target >= 0)
        close(target);
    snprintf(inner, sizeof(inner), "%s/in", stage);
    rmdir(inner);
    remove_stage(stage);
    return result;
}

int copy_from_guest(guest_runner *run, void *vm, const char *source, const char *destination,
                    struct vmm_error *err)
{
    struct split from = {.name = ""}, to = {.name = ""};
    struct stat status;
    char path[PATH_MAX + NAME_MAX + 2];

    if (split_path(source, &from, err))
        return err->code;

    bool into = (!stat(destination, &status) && S_ISDIR(status.st_mode)) ||
                (*destination && destination[strlen(destination) - 1] == '/');

    snprintf(path, sizeof(path), "%s%s%s", destination, into ? "/" : "", into ? from.name : "");
    if (split_path(path, &to, err) || fetch(run, vm, &from, &to, err))
        return fail(err, err->code, "cannot copy %s: %s", source, err->message);
    return 0;
}
