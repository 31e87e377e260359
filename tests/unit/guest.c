#include "tests/unit/guest.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

void guest_need_kvm(void)
{
    if (access("/dev/kvm", R_OK | W_OK) < 0) {
        print_message("no access to /dev/kvm\n");
        skip();
    }
}

void guest_create(struct guest *guest, const struct vmm_config *given)
{
    struct vmm_config config = given ? *given : (struct vmm_config){0};
    struct vmm_console console;
    struct vmm_error error;
    int ends[2];

    guest_need_kvm();
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), 0);
    console = (struct vmm_console){ends[1], ends[1]};
    config.size = sizeof(config);
    config.console = &console;
    config.sandbox = SANDBOXED;
    assert_ok(vmm_create(&config, &guest->vm, &error));
    close(ends[1]);
    guest->console_fd = ends[0];
}

void guest_boot(struct guest *guest, const char *builtin, unsigned cpus)
{
    struct vmm_boot boot = {
        .size = sizeof(boot), .builtin = builtin, .cpus = cpus, .memory_bytes = 32 * MIB};
    struct vmm_error error;

    guest_create(guest, NULL);
    assert_ok(vmm_boot(guest->vm, &boot, &error));
}

void guest_destroy(struct guest *guest)
{
    vmm_destroy(guest->vm);
    close(guest->console_fd);
}

void guest_send(struct guest *guest, const char *text)
{
    assert_int_equal(write(guest->console_fd, text, strlen(text)), strlen(text));
}

const char *guest_expect(struct guest *guest, const char *prefix)
{
    struct pollfd input = {.fd = guest->console_fd, .events = POLLIN};
    size_t length = 0;

    for (;;) {
        char byte = 0;

        if (poll(&input, 1, GUEST_TIMEOUT_MS) != 1 || read(input.fd, &byte, 1) != 1)
            fail_msg("the guest never printed \"%s\"", prefix);
        if (byte != '\n' && length + 1 < sizeof(guest->line)) {
            guest->line[length++] = byte;
            continue;
        }
        guest->line[length] = '\0';
        if (strncmp(guest->line, prefix, strlen(prefix)) == 0)
            return guest->line;
        length = 0;
    }
}
