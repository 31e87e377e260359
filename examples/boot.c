/* boot [KERNEL [INITRD]]: boots it, or the built-in guest, with its console on this terminal. */
#include <libvmm.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    struct vmm_console console = {.input_fd = 0, .output_fd = 1};
    struct vmm_config config = {.size = sizeof(config), .console = &console, .sandbox = true};
    struct vmm_boot boot = {
        .size = sizeof(boot),
        .kernel = argc > 1 ? argv[1] : NULL,
        .initrd = argc > 2 ? argv[2] : NULL,
        .builtin = argc > 1 ? NULL : "hello",
        .cpus = 2,
        .memory_bytes = 256 << 20,
    };
    struct vmm_error error;
    struct vmm *vm;
    int failed = vmm_create(&config, &vm, &error) || vmm_boot(vm, &boot, &error) ||
                 vmm_wait(vm, -1, NULL, &error);

    if (failed)
        fprintf(stderr, "boot: %s\n", error.message);
    vmm_destroy(vm);
    return failed;
}
