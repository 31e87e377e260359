#include "vmm/cli/image.h"

#include "vmm/cli/spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#define DEFAULT_SPACE_BYTES (8192 * MEBIBYTE)
#define MIN_SPACE_BYTES     (16 * MEBIBYTE)
#define CACHE_VERSION       "1"
#define MAX_TOOL_WORDS      5
#define WALK_FDS            64
#define MILLION             1000000

/* skopeo's ways to name a file or a folder, which is followed by an optional ":TAG". */
#define LOCAL_TRANSPORTS "oci|oci-archive|docker-archive|dir"
#define OTHER_TRANSPORTS "docker|docker-daemon|containers-storage"

void key_add(struct cache_key *key, const void *data, size_t length)
{
    XXH128_hash_t sum = XXH3_128bits_withSeed(data, length, key->low);

    *key = (struct cache_key){sum.low64 ^ key->high, sum.high64};
}

void key_add_text(struct cache_key *key, const char *text)
{
    key_add(key, text ? text : "", text ? strlen(text) + 1 : 0);
}

static void key_add_status(struct cache_key *key, const struct stat *status)
{
    const int64_t facts[] = {(int64_t)status->st_ino, status->st_size,
                             status->st_mtim.tv_sec,  status->st_mtim.tv_nsec,
                             status->st_ctim.tv_sec,  status->st_ctim.tv_nsec};

    key_add(key, facts, sizeof(facts));
}

bool key_add_file(struct cache_key *key, const char *path)
{
    struct stat status;

    if (stat(path, &status))
        return false;
    key_add_status(key, &status);
    return true;
}

const char *key_text(const struct cache_key *key, char text[KEY_BYTES])
{
    snprintf(text, KEY_BYTES, "%016" PRIx64 "%016" PRIx64, key->high, key->low);
    return text;
}

static struct timespec seal_of(const struct stat *status)
{
    return (struct timespec){status->st_size / MILLION, status->st_size % MILLION * 1000};
}

bool cache_is_sound(const char *path)
{
    struct stat status;

    return !stat(path, &status) && status.st_mtim.tv_sec == seal_of(&status).tv_sec &&
           status.st_mtim.tv_nsec == seal_of(&status).tv_nsec;
}

int cache_seal(const char *path)
{
    struct stat status;

    return stat(path, &status)
               ? -1
               : utimensat(AT_FDCWD, path, (struct timespec[]){{0}, seal_of(&status)}, 0);
}

PRINTF_LIKE(3, 4)
static int make_path(char path[PATH_MAX], struct vmm_error *err, const char *format, ...)
{
    va_list words;

    va_start(words, format);

    int length = vsnprintf(path, PATH_MAX, format, words);

    va_end(words);
    return length < PATH_MAX ? 0 : fail(err, -ENAMETOOLONG, "a path of the image is too long");
}

static int cache_folder(char folder[PATH_MAX], struct vmm_error *err)
{
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");

    if (cache && *cache == '/')
        return make_path(folder, err, "%s/vmm/" CACHE_VERSION, cache);
    if (home && *home == '/')
        return make_path(folder, err, "%s/.cache/vmm/" CACHE_VERSION, home);
    return fail(err, -ENOENT, "images need a cache; set HOME or XDG_CACHE_HOME");
}

int image_tool(const char *const *words, struct vmm_error *err)
{
    char program[PATH_MAX], tool[PATH_MAX], cache[PATH_MAX];
    const char *argv[MAX_TOOL_WORDS + 6] = {"python3", "-BES", tool, "3", cache};
    struct helper helper = {
        .argv = argv, .package = "python3", .input = -1, .output = STDOUT_FILENO, .talks = true};

    if (!realpath("/proc/self/exe", program))
        return fail_errno(err, "cannot find this program's folder");

    const char *folder = dirname(program);

    if (cache_folder(cache, err) || make_path(tool, err, "%s/../guest/image", folder) ||
        (access(tool, F_OK) && make_path(tool, err, "%s/../lib/vmm/image", folder)))
        return err->code;
    if (access(tool, F_OK))
        return fail(err, -ENOENT, "%s is missing; install all of vmm", tool);
    for (size_t i = 0; words[i]; i++)
        argv[5 + i] = words[i];
    return helper_start(&helper, err) ? err->code : helper_finish(&helper, err);
}

/* `source` becomes the file or folder that it is read from, or "" for none on this host. */
static int resolve(const char *reference, char name[PATH_MAX], char source[PATH_MAX],
                   struct vmm_error *err)
{
    char copy[PATH_MAX], *tag = copy;
    struct stat status;

    if (make_path(copy, err, "%s", reference))
        return err->code;

    const char *transport = strsep(&tag, ":");

    *source = '\0';
    if (tag && choice_index(OTHER_TRANSPORTS, transport) >= 0)
        return make_path(name, err, "%s", reference);
    if (tag && choice_index(LOCAL_TRANSPORTS, transport) >= 0) {
        const char *path = strcmp(transport, "dir") != 0 ? strsep(&tag, ":") : strsep(&tag, "");

        return realpath(path, source) ? make_path(name, err, "%s:%s%s%s", transport, source,
                                                  tag ? ":" : "", tag ? tag : "")
                                      : fail_errno(err, "cannot find the image %s", path);
    }
    if (!realpath(reference, source))
        return fail(err, -ENOENT,
                    "there is no folder %s; for an image in a registry, write docker://%s",
                    reference, reference);
    if (!stat(source, &status) && !S_ISDIR(status.st_mode))
        return fail(err, -ENOTDIR, "%s is not a folder; write docker-archive:%s or oci-archive:%s",
                    reference, reference, reference);
    return make_path(name, err, "%s", source);
}

int image_name(const char *reference, char name[PATH_MAX], struct vmm_error *err)
{
    char source[PATH_MAX];

    return resolve(reference, name, source, err);
}

static struct cache_key walked;

static int add_walked(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)path, (void)place;
    if (kind != FTW_NS)
        key_add_status(&walked, status);
    return 0;
}

/* A guest of the first release knows nothing of images, and is its user's to replace. */
static int find_guest(struct boot_options *guest, const char *cache, struct vmm_error *err)
{
    char folder[PATH_MAX], mark[PATH_MAX];

    if (guest->own_kernel)
        return guest->boot.initrd ? 0
                                  : fail(err, -EINVAL,
                                         "with --image, --kernel needs the --initrd "
                                         "that vmm-make-guest has made for it");
    boot_default_folder(folder);
    if (make_path(mark, err, "%s/initrd", folder))
        return err->code;
    if (!access(mark, F_OK) && !boot_knows_images(mark) &&
        (make_path(folder, err, "%s/guest", cache) || make_path(mark, err, "%s/initrd", folder)))
        return err->code;
    if (!boot_knows_images(mark) && image_tool((const char *[]){"guest", folder, NULL}, err))
        return err->code;
    return boot_take_guest(guest, folder, err);
}

int image_fetch(struct image_options *image, struct vmm_error *err)
{
    char cache[PATH_MAX], name[PATH_MAX], source[PATH_MAX] = "", command[PATH_MAX], key[KEY_BYTES],
                                          space[24];

    image->space_bytes = image->space_bytes ? image->space_bytes : DEFAULT_SPACE_BYTES;
    if (image->space_bytes < MIN_SPACE_BYTES)
        return fail(err, -EINVAL, "--image-space must be at least 16M");
    if (cache_folder(cache, err) || resolve(image->reference, name, source, err))
        return err->code;
    key_add_text(&walked, name);
    if (*source && nftw(source, add_walked, WALK_FDS, FTW_PHYS))
        return fail_errno(err, "cannot read %s", source);
    snprintf(space, sizeof(space), "%" PRIu64, image->space_bytes);
    if (make_path(image->folder, err, "%s/names/%s", cache, key_text(&walked, key)) ||
        make_path(image->root, err, "%s/root", image->folder) ||
        make_path(command, err, "%s/command", image->folder) ||
        make_path(image->scratch, err, "%s/scratch-%s", cache, space))
        return err->code;
    if (!image->pull && cache_is_sound(image->root) && cache_is_sound(command) &&
        cache_is_sound(image->scratch))
        return 0;
    if (image_tool((const char *[]){"prepare", name, key, space, image->pull ? "pull" : "", NULL},
                   err))
        return fail(err, err->code, "cannot use the image %s: %s", image->reference, err->message);
    return 0;
}

int image_prepare(struct image_options *image, struct host_options *host, struct vmm_error *err)
{
    char cache[PATH_MAX], link[PATH_MAX];

    if (host->config.disk_count > VMM_MAX_DISKS - IMAGE_DISKS)
        return fail(err, -E2BIG, "an image leaves room for %d disks", VMM_MAX_DISKS - IMAGE_DISKS);
    if (cache_folder(cache, err) || image_fetch(image, err) || find_guest(&host->guest, cache, err))
        return err->code;
    /* The name may come to stand for another image while the VM runs. */
    memcpy(link, image->folder, PATH_MAX);
    if (!realpath(link, image->folder))
        return fail_errno(err, "cannot find %s", link);
    memmove(host->disks + IMAGE_DISKS, host->disks, host->config.disk_count * sizeof(*host->disks));
    host->config.disk_count += IMAGE_DISKS;
    /* Both are cow, which makes them travel with the VM. */
    host->disks[0] = (struct vmm_disk){.size = sizeof(*host->disks),
                                       .path = image->root,
                                       .id = "image",
                                       .read_only = true,
                                       .cow = true};
    host->disks[1] = (struct vmm_disk){
        .size = sizeof(*host->disks), .path = image->scratch, .id = "layer", .cow = true};
    host->guest.has_image = host->guest.boot.vsock = true;
    return make_path(image->root, err, "%s/root", image->folder);
}

/* The file has words that each begin with 'e' for the entrypoint or 'c' for the command. */
char **image_words(const struct image_options *image, char **given, struct vmm_error *err)
{
    char path[PATH_MAX], *word = NULL, **words = NULL;
    FILE *file = make_path(path, err, "%s/command", image->folder) ? NULL : fopen(path, "re");
    size_t count = 0, size = 0, length;
    FILE *list = file ? open_memstream((char **)&words, &length) : NULL;

    if (list && image->entrypoint && *image->entrypoint)
        count += fwrite(&image->entrypoint, sizeof(word), 1, list);
    for (; list && getdelim(&word, &size, '\0', file) > 0; word = NULL, size = 0) {
        if (!image->entrypoint && (*word == 'e' || !given))
            count += fwrite(&(char *){word + 1}, sizeof(word), 1, list);
        else
            free(word);
    }
    free(word);
    for (; list && given && *given; given++)
        count += fwrite(given, sizeof(word), 1, list);

    bool whole = list && fwrite(&(char *){NULL}, sizeof(word), 1, list) && !fclose(list);

    if (!whole)
        fail_errno(err, "cannot read the image's command");
    else if (!count)
        fail(err, -EINVAL,
             "the image has no command of its own; give one after --, such as: -- sh");
    if (file)
        fclose(file);
    if (whole && count)
        return words;
    free(words);
    return NULL;
}
