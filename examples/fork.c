/* Forks a busy guest into three VMs of this process, and then rolls the parent back. */
#include <libvmm.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#define CHILDREN 3

static int finish(struct vmm_job *job, struct vmm_error *error)
{
    int result = vmm_job_wait(job, -1, error);

    vmm_job_free(job);
    return result;
}

int main(void)
{
    struct vmm_console console = {.input_fd = -1, .output_fd = 1};
    struct vmm_config config = {.size = sizeof(config), .console = &console};
    struct vmm_boot boot = {
        .size = sizeof(boot), .builtin = "memory,size=4M,passes=3", .paused = true};
    int ours[CHILDREN], theirs[CHILDREN];
    struct vmm_fork options = {.size = sizeof(options), .sockets = ours, .count = CHILDREN};
    struct vmm *parent = NULL, *children[CHILDREN] = {NULL};
    struct vmm_job *job = NULL;
    struct vmm_error error;

    /* A child in another process would be given its end of the socket. */
    for (int i = 0; i < CHILDREN; i++) {
        int ends[2];

        if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends))
            return 1;
        ours[i] = ends[0];
        theirs[i] = ends[1];
    }

    int failed = vmm_create(&config, &parent, &error) || vmm_boot(parent, &boot, &error) ||
                 vmm_checkpoint(parent, NULL, &job, &error) || finish(job, &error) ||
                 vmm_fork(parent, &options, &job, &error);

    for (int i = 0; i < CHILDREN; i++) {
        close(ours[i]);
        failed = failed || vmm_create(&config, &children[i], &error) ||
                 vmm_start_child(children[i], theirs[i], &error) ||
                 vmm_wait(children[i], -1, NULL, &error);
        close(theirs[i]);
        vmm_destroy(children[i]);
    }
    failed = failed || finish(job, &error) || vmm_rollback(parent, NULL, &job, &error) ||
             finish(job, &error) || vmm_resume(parent, &error) ||
             vmm_wait(parent, -1, NULL, &error);
    if (failed)
        fprintf(stderr, "fork: %s\n", error.message);
    vmm_destroy(parent);
    return failed;
}
