/* A bucket that is a folder, perhaps a shared one. A lock file makes a conditional write atomic. */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/file.h"
#include "vmm/base/host.h"
#include "vmm/base/staged.h"
#include "vmm/base/util.h"
#include "vmm/store/bucket.h"
#include "vmm/store/seal.h"

#define LOCK_PATIENCE_MS 10000
#define MAX_TAGGED_BYTES MIB

struct folder {
    struct bucket bucket;
    char path[PATH_MAX - 2 * OBJECT_NAME_BYTES];
};

static const char *path_of(struct bucket *bucket, const char *name, char path[PATH_MAX])
{
    snprintf(path, PATH_MAX, "%s/%.*s", CONTAINER_OF(bucket, struct folder, bucket)->path,
             OBJECT_NAME_BYTES, name);
    return path;
}

static int folder_get(struct bucket *bucket, const char *name, struct portion portion,
                      struct bytes *out, struct tag *tag, struct vmm_error *err)
{
    char path[PATH_MAX];
    uint8_t digest[DIGEST_BYTES];
    uint64_t size_bytes;
    int fd = host_open_regular(path_of(bucket, name, path), &size_bytes, err), ret = 0;

    *out = (struct bytes){0};
    if (fd < 0)
        return fd;
    out->length = portion.range ? portion.most_bytes : size_bytes;
    if (out->length > portion.most_bytes || !range_within(portion.offset, out->length, size_bytes))
        ret = error_set(err, EBADMSG, "%s is damaged: it has the wrong length", path);
    else if (!(out->data = malloc(out->length + 1)))
        ret = error_no_memory(err);
    else if ((ret = pread_exact(fd, out->data, out->length, portion.offset)))
        ret = error_code(err, ret, "cannot read %s", path);
    close(fd);
    if (!ret && tag) {
        digest_of(out->data, out->length, digest);
        hex_of(digest, sizeof(digest), tag->text);
    }
    return ret;
}

/* Returns a descriptor that holds the lock, if the object is as expected. */
static int lock_if(struct bucket *bucket, const char *name, const struct tag *expected,
                   struct vmm_error *err)
{
    char path[PATH_MAX];
    struct bytes old;
    struct tag found = {""};
    int fd = host_open_path(path_of(bucket, "lock", path), O_RDWR | O_CREAT), ret = 0;

    for (unsigned ms = 0; !ret && (fd < 0 || flock(fd, LOCK_EX | LOCK_NB)); ms++) {
        if (fd < 0 || errno != EWOULDBLOCK || ms == LOCK_PATIENCE_MS)
            ret = error_errno(err, "cannot lock %s", path);
        usleep(1000);
    }
    if (!ret) {
        ret = folder_get(bucket, name, (struct portion){.most_bytes = MAX_TAGGED_BYTES}, &old,
                         &found, err);
        free(old.data);
        ret = ret == -ENOENT ? 0 : ret;
    }
    if (!ret && strcmp(found.text, expected->text) != 0)
        ret = error_set(err, ESTALE, "%s has changed", name);
    if (ret)
        close_fd(&fd);
    return ret ? ret : fd;
}

/* It wears the path down. */
static int make_lasting_folders(char *path)
{
    int ret = host_make_folders(path);

    for (char *slash; !ret && (slash = strrchr(path, '/'));) {
        *slash = '\0';

        int fd = host_open_path(path, O_RDONLY | O_DIRECTORY);

        fsync(fd);
        close_fd(&fd);
    }
    return ret;
}

static int folder_put(struct bucket *bucket, const char *name, struct bytes bytes,
                      const struct tag *expected, struct vmm_error *err)
{
    struct staged_file file = {0};
    char path[PATH_MAX], parent[PATH_MAX];
    int lock = -1, ret = 0;

    path_of(bucket, name, path);
    *strrchr(memcpy(parent, path, PATH_MAX), '/') = '\0';
    if (access(parent, F_OK) && make_lasting_folders(parent))
        return error_errno(err, "cannot make %s", parent);
    if (!(ret = staged_open(&file, path, false, err)) &&
        (ret = write_all(file.fd, bytes.data, bytes.length)))
        ret = error_code(err, ret, "cannot write %s", path);
    if (!ret)
        ret = staged_prepare(&file, true, err);
    if (!ret && expected && (lock = lock_if(bucket, name, expected, err)) < 0)
        ret = lock;
    if (!ret)
        ret = staged_publish(&file, err);
    close_fd(&lock);
    if (!ret)
        ret = staged_sync_folder(&file, err);
    staged_close(&file);
    return ret;
}

static int folder_remove(struct bucket *bucket, const char *name, struct vmm_error *err)
{
    char path[PATH_MAX];

    return unlink(path_of(bucket, name, path)) && errno != ENOENT
               ? error_errno(err, "cannot remove %s", path)
               : 0;
}

static int folder_list(struct bucket *bucket, const char *folder, struct listing *listing,
                       struct vmm_error *err)
{
    char path[PATH_MAX], name[PATH_MAX];
    DIR *entries = opendir(path_of(bucket, folder, path));
    struct stat status;
    int ret = 0;

    if (!entries)
        return errno == ENOENT ? 0 : error_errno(err, "cannot read %s", path);
    while (!ret) {
        errno = 0;

        const struct dirent *entry = readdir(entries);

        if (!entry && !errno)
            break;
        if (!entry || fstatat(dirfd(entries), entry->d_name, &status, 0)) {
            ret = errno == ENOENT ? 0 : error_errno(err, "cannot read %s", path);
            continue;
        }
        snprintf(name, sizeof(name), "%s/%s", folder, entry->d_name);
        if (!listing_add(listing, name, (uint64_t)status.st_size, status.st_mtime))
            ret = error_no_memory(err);
    }
    closedir(entries);
    return ret;
}

int bucket_open_folder(const char *path, struct bucket **bucket, struct vmm_error *err)
{
    static struct folder folder = {
        .bucket = {folder_get, folder_put, folder_remove, folder_list, .remote = false}};

    if (!*path ||
        (size_t)snprintf(folder.path, sizeof(folder.path), "%s", path) >= sizeof(folder.path))
        return error_set(err, EINVAL, "a store's folder has no name, or too long a one");
    *bucket = &folder.bucket;
    return 0;
}
