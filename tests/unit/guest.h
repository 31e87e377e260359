/* A built-in guest on real KVM, inside the test's own process, with its console on a socket. */
#pragma once

#include "tests/unit/unit.h"
#include "vmm/base/util.h"
#include "vmm/lib/handle.h"

/* ThreadSanitizer opens files to report a race, and hangs if a filter stops it. */
#ifdef __SANITIZE_THREAD__
#define SANDBOXED false
#else
#define SANDBOXED true
#endif

#define GUEST_TIMEOUT_MS 60000

struct guest {
    struct vmm *vm;
    int console_fd;
    char line[256];
};

/* Skips the test where there is no KVM. */
void guest_need_kvm(void);

/* An empty VM with the sandbox on. `config` may be NULL. */
void guest_create(struct guest *guest, const struct vmm_config *config);

/* guest_create(), and a boot with 32 MiB. */
void guest_boot(struct guest *guest, const char *builtin, unsigned cpus);

void guest_destroy(struct guest *guest);

void guest_send(struct guest *guest, const char *text);

/* Returns the next console line that starts with `prefix`. */
const char *guest_expect(struct guest *guest, const char *prefix);
