#include <net/if.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <linux/if_tun.h>
#include <linux/virtio_net.h>

#include "devices/net/backend.h"
#include "vmm/base/host.h"
#include "vmm/base/util.h"

static int explain(const char *name, struct vmm_error *err)
{
    if (errno == EBUSY)
        return error_set(err, EBUSY, "tap %s is in use by another VM or program", name);
    if (errno == EINVAL)
        return error_set(err, EINVAL, "interface %s is not a tap with a single queue", name);
    if (errno == EPERM)
        return error_set(err, EPERM,
                         "tap %s belongs to another user; make it with 'ip tuntap add %s mode tap "
                         "user USER'",
                         name, name);
    return error_errno(err, "cannot attach to tap %s", name);
}

static int tap_open(const char *name, struct vmm_error *err)
{
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
    int header_bytes = sizeof(struct virtio_net_hdr_v1);
    int fd;

    if (strlen(name) >= sizeof(request.ifr_name))
        return error_set(err, EINVAL, "a tap's name has at most %d bytes: '%s'", IFNAMSIZ - 1,
                         name);
    /* Attaching would make one, connected to nothing, out of a mistyped name. */
    if (!if_nametoindex(name))
        return error_set(err, ENODEV,
                         "there is no tap %s; make it with 'ip tuntap add %s mode tap'", name,
                         name);
    memcpy(request.ifr_name, name, strlen(name));
    fd = host_open(HOST_TUN);
    if (fd < 0)
        return error_errno(err, "cannot open /dev/net/tun");
    if (!ioctl(fd, TUNSETIFF, &request) && !ioctl(fd, TUNSETVNETHDRSZ, &header_bytes))
        return fd;
    close_fd(&fd);
    return explain(name, err);
}

static int set_offloads(int fd, unsigned offloads)
{
    return ioctl(fd, TUNSETOFFLOAD, (unsigned long)offloads) < 0 ? error_negative(errno) : 0;
}

const struct net_backend tap_backend = {tap_open, set_offloads, writev, read};
