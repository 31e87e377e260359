#include "vmm/machine/baseline.h"

#include <fcntl.h>
#include <iconv.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/host.h"
#include "vmm/base/util.h"

#define FORMAT_KEY     "vmm_cpu_baseline"
#define FORMAT_VERSION 1
#define MAX_FILE_BYTES (64 * KIB)
#define UTF8_BOM       "\xef\xbb\xbf"

static int parse_utf8(const char *text, size_t length, struct cpu_baseline **baseline,
                      struct vmm_error *err)
{
    size_t skip = length >= 3 && !memcmp(text, UTF8_BOM, 3) ? 3 : 0;
    const char *arch = NULL;
    json_int_t version = 0;
    json_error_t problem;
    json_t *file;
    int ret;

    if (length == skip)
        return error_set(err, EINVAL, "it is empty; write it with `vmm doctor --cpu`");
    if (memchr(text, '\0', length))
        return error_set(err, EINVAL, "it is not UTF-8, nor UTF-16 with a byte order mark");
    file = json_loadb(text + skip, length - skip, JSON_REJECT_DUPLICATES, &problem);
    if (!file)
        return error_set(err, EINVAL, "line %d is not valid JSON: %s", problem.line, problem.text);
    if (json_unpack(file, "{sI}", FORMAT_KEY, &version))
        ret = error_set(err, EINVAL,
                        "it has no \"" FORMAT_KEY "\" number; write it with `vmm doctor --cpu`");
    else if (version != FORMAT_VERSION)
        ret = error_set(err, ENOTSUP, "it has format version %lld, and this vmm reads version %d",
                        version, FORMAT_VERSION);
    else if (json_unpack(file, "{ss}", "arch", &arch))
        ret = error_set(err, EINVAL, "it needs an \"arch\", such as \"%s\"", arch_name);
    else if (strcmp(arch, arch_name) != 0)
        ret = error_set(err, ENOTSUP, "its architecture is %.32s, and this host's is %s", arch,
                        arch_name);
    else
        ret = arch_baseline_add_host(baseline, file, err);
    json_decref(file);
    return ret;
}

/* PowerShell's > writes UTF-16. */
int baseline_parse(const char *text, size_t length, struct cpu_baseline **baseline,
                   struct vmm_error *err)
{
    if (length < 2 || (memcmp(text, "\xff\xfe", 2) != 0 && memcmp(text, "\xfe\xff", 2) != 0))
        return parse_utf8(text, length, baseline, err);

    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    bool usable = (intptr_t)converter != -1;
    size_t room = 2 * length;
    char *narrow = malloc(room), *in = (char *)text, *out = narrow;
    int ret;

    if (usable && narrow && iconv(converter, &in, &length, &out, &room) != (size_t)-1)
        ret = parse_utf8(narrow, (size_t)(out - narrow), baseline, err);
    else
        ret = error_set(err, EINVAL, "it cannot be read as UTF-16; save it as UTF-8");
    if (usable)
        iconv_close(converter);
    free(narrow);
    return ret;
}

/* It may be a pipe, as in <(ssh HOST vmm doctor --cpu). */
static int read_file(const char *path, struct cpu_baseline **baseline, struct vmm_error *err)
{
    int fd = host_open_path(path, O_RDONLY);
    size_t length = 0;
    ssize_t n = 0;
    char *text;
    int ret;

    if (fd < 0 && errno == ENOENT)
        return error_set(err, ENOENT, "there is no such file or level; %s", arch_baseline_levels);
    if (fd < 0)
        return error_errno(err, "cannot open it");
    text = malloc(MAX_FILE_BYTES + 1);
    while (text && length <= MAX_FILE_BYTES &&
           (n = TEMP_FAILURE_RETRY(read(fd, text + length, MAX_FILE_BYTES + 1 - length))) > 0)
        length += (size_t)n;
    if (!text || n < 0)
        ret = error_errno(err, "cannot read it");
    else if (length > MAX_FILE_BYTES)
        ret = error_set(err, EFBIG, "it is larger than the limit of 64 KiB");
    else
        ret = baseline_parse(text, length, baseline, err);
    close_fd(&fd);
    free(text);
    return ret;
}

int baseline_read(const char *const *names, size_t count, struct cpu_baseline **baseline,
                  struct vmm_error *err)
{
    *baseline = NULL;
    for (size_t i = 0; i < count; i++) {
        int ret;

        if (!names || !names[i])
            return error_set(err, EINVAL, "a CPU baseline that was counted is NULL");
        ret = arch_baseline_add_level(baseline, names[i], err);
        if (ret == -ENOENT)
            ret = read_file(names[i], baseline, err);
        if (ret) {
            error_prefix(err, "CPU baseline %s", names[i]);
            return ret;
        }
    }
    return 0;
}

static int describe(struct vm *vm, char **text, struct vmm_error *err)
{
    json_t *file = json_pack("{si ss}", FORMAT_KEY, FORMAT_VERSION, "arch", arch_name);
    int ret = file ? arch_baseline_describe(vm, file, err) : error_no_memory(err);

    *text = ret ? NULL : json_dumps(file, JSON_INDENT(2));
    json_decref(file);
    return ret || *text ? ret : error_no_memory(err);
}

/* What a VM would be given is the only measure that counts, so this builds the smallest. */
int baseline_describe_host(int kvm_fd, char **text, struct vmm_error *err)
{
    struct pager_config paging = {
        .size_bytes = 2 * MIB, .backing = PAGER_ANON, .vcpus = 1, .device_fd = -1};
    struct memory_region regions[MEMORY_MAX_REGIONS];
    unsigned region_count = arch_memory_layout(paging.size_bytes, regions);
    struct vm_config config = {.kvm_fd = kvm_fd, .cpus = 1};
    struct vm *vm = NULL;
    int ret = memory_create(&paging, regions, region_count, &config.memory, err);

    if (!ret)
        ret = vm_create(&config, NULL, &vm, err);
    if (!ret)
        ret = describe(vm, text, err);
    vm_destroy(vm);
    memory_destroy(config.memory);
    return ret;
}
