/* The host's side of the agent protocol against the real agent, over a socket pair. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <sys/mman.h>

#include <cmocka.h>

/* NOLINTBEGIN(bugprone-suspicious-include): the agent is not part of the library */
#include "guest/linux/agent.c"
#include "guest/linux/command.c"
#include "guest/linux/image.c"
/* NOLINTEND(bugprone-suspicious-include) */
#include "guest/workload/pattern.h"
#include "vmm/base/file.h"
#include "vmm/base/util.h"

#define SHELL(script) ((const char *const[]){"sh", "-c", script, NULL})
#define BIG_BYTES     (3 * MIB)

static int file_of(const void *data, size_t length)
{
    int fd = memfd_create("exec-test", MFD_CLOEXEC);

    assert_int_equal(pwrite_all(fd, data, length, 0), 0);
    return fd;
}

/* Also closes the file. */
static void assert_holds(int fd, const void *data, size_t length)
{
    char *found = malloc(length + 1);

    assert_int_equal(lseek(fd, 0, SEEK_END), length);
    assert_int_equal(pread_exact(fd, found, length, 0), 0);
    assert_memory_equal(found, data, length);
    free(found);
    close(fd);
}

static pid_t start_agent(int *fd)
{
    int ends[2];

    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), 0);
    pid_t agent = fork();
    if (agent == 0) {
        close(ends[0]);
        agent_serve(ends[1]);
        _exit(0);
    }
    close(ends[1]);
    *fd = ends[0];
    return agent;
}

static void stop_agent(pid_t agent, int fd)
{
    int status;

    close(fd);
    assert_int_equal(waitpid(agent, &status, 0), agent);
    assert_int_equal(status, 0);
}

/* Returns the command's status, or a negative errno. */
static int run(const char *const *argv, int input, int output, int errors)
{
    struct vmm_command command = {.size = sizeof(command),
                                  .argv = argv,
                                  .stdin_fd = input,
                                  .stdout_fd = output,
                                  .stderr_fd = errors};
    int fd;
    int status = -1;
    pid_t agent = start_agent(&fd);
    int result = vmm_exec_stream(fd, &command, &status, NULL);

    stop_agent(agent, fd);
    return result ? result : status;
}

static void statuses_are_the_commands_own(void **state)
{
    (void)state;
    assert_int_equal(run(SHELL("cat; exit 42"), -1, -1, -1), 42);
    assert_int_equal(run(SHELL("kill -TERM $$"), -1, -1, -1), 128 + SIGTERM);
    assert_int_equal(run((const char *const[]){"/no/such/program", NULL}, -1, -1, -1), 127);
    assert_int_equal(run((const char *const[]){"/", NULL}, -1, -1, -1), 126);
    assert_int_equal(run((const char *const[]){NULL}, -1, -1, -1), -EINVAL);
}

static void arguments_arrive_untouched(void **state)
{
    (void)state;
    static const char expected[] = "[][a b][$HOME;'\"\n][\xff]";
    const char *const argv[] = {"printf", "[%s]", "", "a b", "$HOME;'\"\n", "\xff", NULL};
    int output = file_of("", 0);

    assert_int_equal(run(argv, -1, output, -1), 0);
    assert_holds(output, expected, strlen(expected));
}

static void streams_are_binary_safe_and_apart(void **state)
{
    (void)state;
    static uint64_t data[BIG_BYTES / sizeof(uint64_t)];

    pattern_fill(data, 0, ARRAY_SIZE(data), 1);
    int input = file_of(data, sizeof(data) - 3);
    int output = file_of("", 0);
    int errors = file_of("", 0);

    assert_int_equal(run(SHELL("printf 'a\\0' >&2; cat; printf b >&2"), input, output, errors), 0);
    assert_holds(output, data, sizeof(data) - 3);
    assert_holds(errors, "a\0b", 3);
    close(input);
}

static void unread_input_and_daemons_do_not_hold_it_up(void **state)
{
    (void)state;
    int endless = open("/dev/zero", O_RDONLY | O_CLOEXEC);

    assert_int_equal(run(SHELL("exec <&-; exit 3"), endless, -1, -1), 3);
    assert_int_equal(run(SHELL("head -c 200000; yes & exit 4"), endless, -1, -1), 4);
    close(endless);
}

static void a_broken_pipe_reaches_the_command_and_not_the_caller(void **state)
{
    (void)state;
    int ends[2];

    assert_int_equal(pipe2(ends, O_CLOEXEC), 0);
    close(ends[0]);
    assert_int_equal(run((const char *const[]){"yes", NULL}, -1, ends[1], -1), 128 + SIGPIPE);
    close(ends[1]);
}

/* The agent ends only after its command has, so returning at all shows that it was hung up on. */
static void a_full_disk_is_an_error_and_ends_the_command(void **state)
{
    (void)state;
    int full = open("/dev/full", O_WRONLY | O_CLOEXEC);

    assert_int_equal(run(SHELL("echo lost; exec sleep 1000"), -1, full, -1), -ENOSPC);
    close(full);
}

static void a_wrong_answer_is_an_error(void **state)
{
    (void)state;
    const struct {
        struct agent_frame frame;
        int result;
    } cases[] = {
        {agent_frame_encode(AGENT_OUTPUT, 0, 0), -EPROTO},
        {agent_frame_encode(AGENT_OUTPUT, 3, 0), -EPROTO},
        {agent_frame_encode(AGENT_OUTPUT, 1, AGENT_MAX_DATA_BYTES + 1), -EPROTO},
        {agent_frame_encode(AGENT_OUTPUT, 1, 9), -ECONNRESET},
        {agent_frame_encode(AGENT_EXIT, 256, 0), -EPROTO},
        {agent_frame_encode(AGENT_START, 1, 0), -EPROTO},
        {agent_frame_encode(AGENT_REFUSED, 0, 2), -EREMOTEIO},
    };
    struct vmm_command command = {.size = sizeof(command),
                                  .argv = SHELL(":"),
                                  .stdin_fd = -1,
                                  .stdout_fd = -1,
                                  .stderr_fd = -1};

    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        struct vmm_error err;
        int ends[2];
        int status;

        assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), 0);
        assert_int_equal(write_all(ends[1], &cases[i].frame, sizeof(cases[i].frame)), 0);
        assert_int_equal(write_all(ends[1], "\033\n", 2), 0);
        shutdown(ends[1], SHUT_WR);
        assert_int_equal(vmm_exec_stream(ends[0], &command, &status, &err), cases[i].result);
        assert_null(strpbrk(err.message, "\033\n"));
        close(ends[0]);
        close(ends[1]);
    }
}

/* Guests outlive monitors, so these bytes must keep their meaning. */
static void version_one_on_the_wire(void **state)
{
    (void)state;
    static const char request[] = "\1\0\1\0\4\0\0\0cat\0"
                                  "\2\0\0\0\2\0\0\0hi";
    static const char replies[] = "\5\0\0\0\0\0\0\0"
                                  "\4\0\1\0\2\0\0\0hi";
    char found[sizeof(replies)];
    int fd;
    pid_t agent = start_agent(&fd);

    assert_int_equal(write_all(fd, request, sizeof(request) - 1), 0);
    assert_int_equal(read_exact(fd, found, sizeof(replies) - 1), 0);
    assert_memory_equal(found, replies, sizeof(replies) - 1);
    assert_int_equal(write_all(fd, "\2\0\0\0\0\0\0\0", 8), 0);
    assert_int_equal(read_exact(fd, found, 8), 0);
    assert_memory_equal(found, "\6\0\0\0\0\0\0\0", 8);
    stop_agent(agent, fd);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(statuses_are_the_commands_own),
        cmocka_unit_test(arguments_arrive_untouched),
        cmocka_unit_test(streams_are_binary_safe_and_apart),
        cmocka_unit_test(unread_input_and_daemons_do_not_hold_it_up),
        cmocka_unit_test(a_broken_pipe_reaches_the_command_and_not_the_caller),
        cmocka_unit_test(a_full_disk_is_an_error_and_ends_the_command),
        cmocka_unit_test(a_wrong_answer_is_an_error),
        cmocka_unit_test(version_one_on_the_wire),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
