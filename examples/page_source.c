/*
 * Snapshots a guest with its memory in a file of its own, then restores it and serves that memory
 * on demand. A real source might read from an object store: page_source SNAPSHOT MEMORY
 */
#include <errno.h>
#include <fcntl.h>
#include <libvmm.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

struct storage {
    int fd;
    atomic_size_t served_bytes;
};

/* Several threads call this at once. */
static int serve(void *opaque, uint64_t offset, void *buffer, size_t length)
{
    struct storage *storage = opaque;

    storage->served_bytes += length;
    return pread(storage->fd, buffer, length, (off_t)offset) == (ssize_t)length ? 0 : -EIO;
}

static int save(const char *path, const char *memory_path, struct vmm_error *error)
{
    struct vmm_boot boot = {.size = sizeof(boot), .builtin = "memory,size=16M,passes=20,rest=50ms"};
    struct vmm_snapshot snapshot = {
        .size = sizeof(snapshot), .path = path, .memory_path = memory_path};
    struct vmm_job *job = NULL;
    struct vmm *vm;
    int failed = vmm_create(NULL, &vm, error) || vmm_boot(vm, &boot, error) ||
                 vmm_snapshot(vm, &snapshot, &job, error) || vmm_job_wait(job, -1, error);

    vmm_job_free(job);
    vmm_destroy(vm);
    return failed;
}

static int run(const char *path, struct storage *storage, struct vmm_error *error)
{
    struct vmm_console console = {.input_fd = -1, .output_fd = 1};
    struct vmm_config config = {.size = sizeof(config), .console = &console};
    struct vmm_restore restore = {
        .size = sizeof(restore), .path = path, .page_source = serve, .page_source_opaque = storage};
    struct vmm *vm;
    int failed = vmm_create(&config, &vm, error) || vmm_restore(vm, &restore, error) ||
                 vmm_wait(vm, -1, NULL, error);

    vmm_destroy(vm);
    return failed;
}

int main(int argc, char **argv)
{
    struct vmm_error error = {.message = "give the paths for a snapshot and its memory"};
    struct storage storage = {0};
    int failed = argc != 3 || save(argv[1], argv[2], &error);

    if (!failed) {
        storage.fd = open(argv[2], O_RDONLY);
        failed = run(argv[1], &storage, &error);
    }
    if (failed)
        fprintf(stderr, "page_source: %s\n", error.message);
    else
        printf("served %zu bytes\n", (size_t)storage.served_bytes);
    return failed;
}
