/*
 * For test_names.py: migrates a sandboxed guest through the public calls.
 * Usage: names-embedder free|confined ADDRESS [ADDRESS-TO-RECOVER-AT]
 */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "libvmm.h"

/* Recovery is refused until the commit point. */
static int recover(struct vmm_job *job, const char *address, struct vmm_error *error)
{
    while (vmm_job_recover(job, address, error)) {
        if (!strstr(error->message, "commit point"))
            return 1;
        usleep(1000);
    }
    return 0;
}

int main(int argc, char **argv)
{
    struct vmm_console console = {.input_fd = -1, .output_fd = STDOUT_FILENO};
    struct vmm_config config = {.size = sizeof(config), .console = &console, .sandbox = true};
    struct vmm_boot boot = {.size = sizeof(boot),
                            .builtin = "memory,pattern=random,size=4M,wait=1",
                            .memory_bytes = 8 << 20};
    struct vmm_migrate migrate = {.size = sizeof(migrate),
                                  .address = argv[2],
                                  .insecure = true,
                                  .mode = VMM_MIGRATE_POSTCOPY,
                                  .bandwidth_bytes = argc > 3 ? 4 << 20 : 0};
    struct vmm_job *job = NULL;
    struct vmm *vm = NULL;
    struct vmm_error error;
    int failed = (!strcmp(argv[1], "confined") && vmm_confine_thread(&error)) ||
                 vmm_create(&config, &vm, &error) || vmm_boot(vm, &boot, &error) ||
                 getchar() == EOF || vmm_migrate(vm, &migrate, &job, &error) ||
                 (argc > 3 && recover(job, argv[3], &error)) || vmm_job_wait(job, -1, &error);

    if (failed)
        fprintf(stderr, "%s\n", error.message);
    vmm_job_free(job);
    vmm_destroy(vm);
    return failed;
}
