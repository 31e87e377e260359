/* Migrates a busy guest between two VMs of this process, over loopback TCP. */
#include <inttypes.h>
#include <libvmm.h>
#include <stdio.h>

int main(void)
{
    struct vmm_console console = {.input_fd = -1, .output_fd = 1};
    struct vmm_config config = {.size = sizeof(config), .console = &console};
    struct vmm_boot boot = {.size = sizeof(boot), .builtin = "memory,passes=20,rest=50ms"};
    char address[128];
    struct vmm_receive receive = {
        .size = sizeof(receive), .address = "tcp:127.0.0.1:0", .insecure = true};
    struct vmm_migrate migrate = {.size = sizeof(migrate),
                                  .address = address,
                                  .insecure = true,
                                  .mode = VMM_MIGRATE_POSTCOPY};
    struct vmm_job_status status = {.size = sizeof(status)};
    struct vmm_job *receiving = NULL, *sending = NULL;
    struct vmm *source = NULL, *target = NULL;
    struct vmm_error error;
    int failed =
        vmm_create(&config, &target, &error) || vmm_receive(target, &receive, &receiving, &error) ||
        vmm_job_get_address(receiving, address, sizeof(address), &error) ||
        vmm_create(&config, &source, &error) || vmm_boot(source, &boot, &error) ||
        vmm_migrate(source, &migrate, &sending, &error) || vmm_job_wait(sending, -1, &error) ||
        vmm_job_get_status(sending, &status, &error) || vmm_wait(target, -1, NULL, &error);

    if (failed)
        fprintf(stderr, "migrate: %s\n", error.message);
    else
        printf("migrated in %" PRIu64 " us, %" PRIu64 " us of them paused\n", status.total_us,
               status.downtime_us);
    vmm_job_free(sending);
    vmm_job_free(receiving);
    vmm_destroy(source);
    vmm_destroy(target);
    return failed;
}
