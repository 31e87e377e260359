/* Commands in the guest: `vmm exec`, and the command of `vmm run -- COMMAND`. */
#include "vmm/cli/command.h"

#include <errno.h>
#include <unistd.h>

#define STATE_CHECK_MS       50
#define POWER_OFF_TIMEOUT_MS 30000

static struct vmm_command on_our_streams(char **argv)
{
    return (struct vmm_command){
        .size = sizeof(struct vmm_command),
        .argv = (const char *const *)argv,
        .stdin_fd = STDIN_FILENO,
        .stdout_fd = STDOUT_FILENO,
        .stderr_fd = STDERR_FILENO,
    };
}

static void wait_while_paused(struct vmm *vm)
{
    while (vmm_get_state(vm) == VMM_STATE_PAUSED)
        vmm_wait(vm, STATE_CHECK_MS, NULL, NULL);
}

/* Init unmounts the disks first. It also ends the agent, perhaps before that has answered. */
static bool ask_to_power_off(struct vmm *vm)
{
    static const char *const argv[] = {"/bin/busybox", "poweroff", NULL};
    struct vmm_command command = {sizeof(command), argv, -1, -1, -1, POWER_OFF_TIMEOUT_MS};
    int status;

    wait_while_paused(vm);

    int result = vmm_exec(vm, &command, &status, NULL);

    /* A status above 128 is init's signal. */
    return result ? result == -ECONNRESET : status == 0 || status > 128;
}

int exec_and_power_off(struct vmm *vm, char **argv)
{
    struct vmm_command command = on_our_streams(argv);
    struct vmm_error err;
    int status;

    wait_while_paused(vm);

    int result = vmm_exec(vm, &command, &status, &err);

    if (result)
        report_error(&err);
    /* A guest that has been handed over is not ours to end: the target still needs its pages. */
    if ((result == -ETIMEDOUT || !ask_to_power_off(vm)) && vmm_get_state(vm) == VMM_STATE_RUNNING)
        vmm_stop(vm);
    return result ? EXIT_UNFINISHED : status;
}
