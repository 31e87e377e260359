/* Commands in the guest: `vmm exec`, and the command of `vmm run -- COMMAND`. */
#include "vmm/api/monitor.h"
#include "vmm/cli/client.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#define STATE_CHECK_MS       50
#define AGENT_WAIT_MS        60000
#define ATTEMPT_MS           10000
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
bool ask_to_power_off(struct vmm *vm, int timeout_ms)
{
    static const char *const argv[] = {"/bin/busybox", "poweroff", NULL};
    struct vmm_command command = {sizeof(command), argv, -1, -1, -1, timeout_ms};
    int status;

    wait_while_paused(vm);

    int result = vmm_exec(vm, &command, &status, NULL);

    /* A status above 128 is init's signal. */
    return result ? result == -ECONNRESET : status == 0 || status > 128;
}

int exec_and_power_off(struct vmm *vm, char **argv, const struct logger *logger)
{
    struct vmm_command command = on_our_streams(argv);
    struct vmm_error err;
    int status;

    wait_while_paused(vm);

    int result = vmm_exec(vm, &command, &status, &err);

    if (result)
        logger_fail(logger, err.message);
    /* A guest that has been handed over is not ours to end: the target still needs its pages. */
    if ((result == -ETIMEDOUT || result == -ENOTSUP ||
         !ask_to_power_off(vm, POWER_OFF_TIMEOUT_MS)) &&
        vmm_get_state(vm) == VMM_STATE_RUNNING)
        vmm_stop(vm);
    return result ? EXIT_UNFINISHED : status;
}

/* With `to_come`, the VM may not have been started yet. */
static int connect_agent(const char *vm, uint64_t wait_ms, bool to_come, struct vmm_error *err)
{
    for (uint64_t start_ms = now_ms(), spent_ms = 0;;) {
        uint64_t left_ms = wait_ms - spent_ms;
        int fd = client_vsock_connect(vm, VMM_AGENT_PORT,
                                      left_ms < ATTEMPT_MS ? (int)left_ms : ATTEMPT_MS, err);

        if (fd != -EAGAIN && !(to_come && (fd == -ENOENT || fd == -ECONNREFUSED)))
            return fd;
        poll(NULL, 0, STATE_CHECK_MS);
        spent_ms = now_ms() - start_ms;
        if (spent_ms < wait_ms)
            continue;
        if (fd != -EAGAIN || !strcmp(err->message, PAUSED_MESSAGE))
            return fd;
        return fail(err, -ETIMEDOUT,
                    "no agent answered (%s); the guest must be running, and made by vmm-make-guest",
                    err->message);
    }
}

static int exec(int argc, char **argv)
{
    uint64_t wait_ms = UINT64_MAX;
    struct arguments arguments = parse_arguments(&exec_command, argc, argv, &wait_ms);
    struct vmm_command command = on_our_streams(arguments.guest_command);
    struct vmm_error err;
    int status;

    if (!arguments.guest_command)
        usage_error(&exec_command, "give the command after --, as in: vmm exec VM -- uname -a");

    bool given = wait_ms != UINT64_MAX;
    int fd = connect_agent(arguments.operands[0], given ? wait_ms : AGENT_WAIT_MS, given, &err);

    if (fd >= 0 && !vmm_exec_stream(fd, &command, &status, &err))
        return status;
    report_error(&err);
    return EXIT_UNFINISHED;
}

static const struct flag exec_flags[] = {
    {"wait", "DURATION", flag_duration, 0,
     "for the VM to appear, and for its agent (default: 60s, for the agent alone)", 0},
    {0},
};

const struct command exec_command = {
    .name = "exec",
    .usage = "VM [OPTIONS] -- COMMAND...",
    .summary = "Run a command in a running default guest",
    .details = "The exit status is the command's own, or 125 if it did not finish here.",
    .flags = exec_flags,
    .min_operands = 1,
    .max_operands = 1,
    .guest_command = true,
    .run = exec,
};
