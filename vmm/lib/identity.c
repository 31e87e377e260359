/* What makes a clone itself. It is a script, so that the first release's agent can run it too. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "devices/devices.h"
#include "vmm/base/util.h"
#include "vmm/lib/handle.h"

#define CONNECT_TIMEOUT_MS 10000

/* Its arguments are the name, the machine ID, entropy, and each interface's MAC address. */
static const char script[] =
    "echo \"$1\" >/proc/sys/kernel/hostname || exit\n"
    "echo \"$3\" >/dev/urandom\n"
    "[ -L /etc/machine-id ] || echo \"$2\" >/etc/machine-id\n"
    "[ -L /etc/hostname ] || echo \"$1\" >/etc/hostname\n"
    "[ -L /etc/hosts ] || echo \"127.0.1.1 $1\" >>/etc/hosts\n"
    "shift 3\n"
    "for link in /sys/bus/virtio/devices/virtio?/net/* /sys/bus/virtio/devices/virtio[0-9]?/net/*; "
    "do\n"
    "    [ $# = 0 ] || [ ! -e $link ] || { ip link set dev ${link##*/} address $1 && shift; } || "
    "exit\n"
    "done\n";

struct words {
    const char *list[8 + VMM_MAX_NETS];
    char macs[VMM_MAX_NETS][MAC_TEXT_BYTES];
    unsigned count, mac_count;
};

static void add_mac(void *opaque, const struct vmm_device_info *device)
{
    struct words *words = opaque;

    if (device->mac)
        words->list[words->count++] =
            memcpy(words->macs[words->mac_count++], device->mac, MAC_TEXT_BYTES);
}

int vmm_renew_identity(struct vmm *vm, const char *host_name, struct vmm_error *err)
{
    char id[33], entropy[65];
    struct words words = {{VMM_GUEST_SHELL, "-c", script, "sh", host_name, id, entropy},
                          .count = 7};
    struct vmm_command command = {.size = sizeof(command),
                                  .argv = words.list,
                                  .stdin_fd = -1,
                                  .stdout_fd = -1,
                                  .stderr_fd = -1};
    uint64_t bits[6];
    int fd = -1, status = 0, ret = machine_require_live(vm->machine, err);

    if (!ret && (!host_name || !*host_name))
        ret = error_set(err, EINVAL, "give a host name");
    if (!ret && (ret = random_bytes(bits, sizeof(bits))))
        ret = error_code(err, ret, "cannot make a machine ID");
    if (ret || (ret = vmm_list_devices(vm, add_mac, &words, err)))
        return ret;
    snprintf(id, sizeof(id), "%016" PRIx64 "%016" PRIx64, bits[0], bits[1]);
    snprintf(entropy, sizeof(entropy), "%016" PRIx64 "%016" PRIx64 "%016" PRIx64 "%016" PRIx64,
             bits[2], bits[3], bits[4], bits[5]);
    ret = vsock_connect(machine_devices(vm->machine), VMM_AGENT_PORT, CONNECT_TIMEOUT_MS, &fd, err);
    if (ret == -ECONNREFUSED)
        return error_set(err, ENODEV, "the guest has no agent");
    if (!ret)
        ret = vmm_exec_stream(fd, &command, &status, err);
    close_fd(&fd);
    return ret || !status ? ret
                          : error_set(err, EIO, "the guest's script ended with status %d", status);
}
