/* Whatever a guest answers on the agent's port, the host ends with a status or an error. */
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "libvmm.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char *const argv[] = {"true", NULL};
    struct vmm_command command = {
        .size = sizeof(command), .argv = argv, .stdin_fd = -1, .stdout_fd = -1, .stderr_fd = -1};
    struct vmm_error err;
    int ends[2];
    int status = -1;

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        abort();
    send(ends[1], data, size, MSG_DONTWAIT);
    shutdown(ends[1], SHUT_WR);
    if (vmm_exec_stream(ends[0], &command, &status, &err) == 0 && (status < 0 || status > 255))
        abort();
    close(ends[0]);
    close(ends[1]);
    return 0;
}
