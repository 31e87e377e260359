#include "vmm/cli/exec.h"

#include "vmm/api/monitor.h"
#include "vmm/cli/client.h"
#include "vmm/cli/terminal.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define STATE_CHECK_MS       50
#define AGENT_WAIT_MS        60000
#define ATTEMPT_MS           10000
#define POWER_OFF_TIMEOUT_MS 30000

FLAG_PARSER(flag_variable)
{
    struct exec_options *options = field;
    const char *value = strchr(text, '=') ? NULL : getenv(text);
    char *joined = NULL;

    if (!*text || *text == '=')
        return fail(err, -EINVAL, "write NAME=VALUE");
    if (!strchr(text, '=') && !value)
        return fail(err, -EINVAL, "%s is not set here; write %s=VALUE", text, text);
    if (options->variable_count == MAX_VARIABLES)
        return fail(err, -E2BIG, "give at most %d", MAX_VARIABLES);
    if (value && asprintf(&joined, "%s=%s", text, value) < 0)
        return fail_errno(err, "cannot copy it");
    options->variables[options->variable_count++] = joined ? joined : text;
    return 0;
}

const struct vmm_command *exec_prepare(struct exec_options *options, char **argv)
{
    struct vmm_command *command = &options->command;

    command->size = sizeof(*command);
    command->argv = (const char *const *)argv;
    command->env = options->variables;
    command->stdin_fd = STDIN_FILENO;
    command->stdout_fd = STDOUT_FILENO;
    command->stderr_fd = STDERR_FILENO;
    return command;
}

static void wait_while_paused(struct vmm *vm)
{
    while (vmm_get_state(vm) == VMM_STATE_PAUSED)
        vmm_wait(vm, STATE_CHECK_MS, NULL, NULL);
}

/* Init unmounts the disks first. It also ends the agent, perhaps before that has answered. */
bool ask_to_power_off(struct vmm *vm, int timeout_ms)
{
    static const char *const argv[] = {VMM_GUEST_SHELL, "-c", "poweroff", NULL};
    struct vmm_command command = {.size = sizeof(command),
                                  .argv = argv,
                                  .stdin_fd = -1,
                                  .stdout_fd = -1,
                                  .stderr_fd = -1,
                                  .connect_timeout_ms = timeout_ms};
    int status;

    wait_while_paused(vm);

    int result = vmm_exec(vm, &command, &status, NULL);

    /* A status above 128 is init's signal. */
    return result ? result == -ECONNRESET : status == 0 || status > 128;
}

int exec_and_power_off(struct vmm *vm, const struct vmm_command *command, bool disposable,
                       const struct logger *logger)
{
    struct vmm_error err;
    int status;

    wait_while_paused(vm);
    if (command->terminal)
        terminal_lend();

    int result = vmm_exec(vm, command, &status, &err);

    terminal_restore();
    if (result == -ECONNRESET && command->main)
        return EXEC_CARRIED_ON;
    if (result)
        logger_fail(logger, err.message);
    /* A guest that has been handed over is not ours to end: the target still needs its pages. */
    if ((disposable || result == -ETIMEDOUT || result == -ENOTSUP ||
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

int exec_remotely(void *vm, const struct vmm_command *command, int *status, struct vmm_error *err)
{
    int fd = connect_agent(vm, AGENT_WAIT_MS, false, err);

    if (fd < 0)
        return fd;

    int result = vmm_exec_stream(fd, command, status, err);

    close(fd);
    return result;
}

static void leave_by_signal(int number)
{
    terminal_restore();
    (void)raise(number);
}

/* Keys, Ctrl-C among them, are then for the guest's terminal to interpret. */
static void lend_terminal(void)
{
    static const int fatal[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};
    struct sigaction before;

    for (size_t i = 0; i < COUNT(fatal); i++)
        if (!sigaction(fatal[i], NULL, &before) && before.sa_handler == SIG_DFL)
            sigaction(fatal[i],
                      &(struct sigaction){.sa_handler = leave_by_signal, .sa_flags = SA_RESETHAND},
                      NULL);
    terminal_lend();
}

struct options {
    struct exec_options exec;
    uint64_t wait_ms;
    bool interactive; /* as it always is */
};

static int exec(int argc, char **argv)
{
    struct options options = {.wait_ms = UINT64_MAX, .exec.variable_count = 1};
    struct arguments arguments = parse_arguments(&exec_command, argc, argv, &options);
    const struct vmm_command *command = exec_prepare(&options.exec, arguments.guest_command);
    const char *kind = getenv("TERM");
    char term[80];
    struct vmm_error err;
    int status;

    if (!arguments.guest_command)
        usage_error(&exec_command, "give the command after --, as in: vmm exec VM -- uname -a");
    /* It comes first, so that -e overrides it. */
    snprintf(term, sizeof(term), "TERM=%s", kind && *kind ? kind : "xterm");
    options.exec.variables[0] = term;
    options.exec.command.env += !command->terminal;

    bool given = options.wait_ms != UINT64_MAX;
    int fd =
        connect_agent(arguments.operands[0], given ? options.wait_ms : AGENT_WAIT_MS, given, &err);

    if (fd >= 0 && command->terminal)
        lend_terminal();

    int result = fd < 0 ? fd : vmm_exec_stream(fd, command, &status, &err);

    terminal_restore();
    if (!result)
        return status;
    report_error(&err);
    return result == -ETIME ? EXIT_TIMED_OUT : EXIT_UNFINISHED;
}

#define OPTION(member) offsetof(struct options, member)

static const struct flag exec_flags[] = {
    {"interactive", NULL, flag_set, OPTION(interactive), "pass the input on, as is done anyway",
     'i'},
    {"tty", NULL, flag_set, OPTION(exec.command.terminal), "give the command a terminal", 't'},
    {"env", "NAME[=VALUE]", flag_variable, OPTION(exec), "set a variable, or pass one on", 'e'},
    {"workdir", "DIR", flag_text, OPTION(exec.command.folder), "the folder to run it in", 'w'},
    {"user", "USER[:GROUP]", flag_text, OPTION(exec.command.user), "the guest's user to run it as",
     'u'},
    {"timeout", "DURATION", flag_period, OPTION(exec.command.timeout_ms), "kill it after this long",
     0},
    {"wait", "DURATION", flag_duration, OPTION(wait_ms),
     "for the VM to appear, and for its agent (default: 60s, for the agent alone)", 0},
    {0},
};

const struct command exec_command = {
    .name = "exec",
    .usage = "VM [OPTIONS] -- COMMAND...",
    .summary = "Run a command in a running guest",
    .details = "The exit status is the command's own, 124 after --timeout, or 125 if it did "
               "not\nfinish here.",
    .flags = exec_flags,
    .min_operands = 1,
    .max_operands = 1,
    .guest_command = true,
    .run = exec,
};
