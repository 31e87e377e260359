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

static int tap_open(struct net_link *link, const struct device_spec *spec, bool create,
                    struct vmm_error *err)
{
    const char *name = spec->path;
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
    int header_bytes = sizeof(struct virtio_net_hdr_v1);
    int fd;

    if (strlen(name) >= sizeof(request.ifr_name))
        return error_set(err, EINVAL, "a tap's name has at most %d bytes: '%s'", IFNAMSIZ - 1,
                         name);
    /* Attaching would make one, connected to nothing, out of a mistyped name. */
    bool exists = if_nametoindex(name);
    int missing = error_set(
        err, ENODEV, "there is no tap %s; make it with 'ip tuntap add %s mode tap'", name, name);

    if (!exists && !create)
        return missing;
    memcpy(request.ifr_name, name, strlen(name));
    fd = host_open(HOST_TUN);
    if (fd < 0)
        return error_errno(err, "cannot open /dev/net/tun");
    if (!ioctl(fd, TUNSETIFF, &request) && !ioctl(fd, TUNSETVNETHDRSZ, &header_bytes)) {
        link->fd = fd;
        return 0;
    }
    close_fd(&fd);
    return !exists && errno == EPERM ? missing : explain(name, err);
}

static int set_offloads(struct net_link *link, unsigned offloads)
{
    return ioctl(link->fd, TUNSETOFFLOAD, (unsigned long)offloads) < 0 ? error_negative(errno) : 0;
}

static ssize_t tap_send(struct net_link *link, const struct iovec *parts, int count)
{
    return writev(link->fd, parts, count);
}

static ssize_t tap_receive(struct net_link *link, void *frame, size_t capacity)
{
    return read(link->fd, frame, capacity);
}

const struct net_backend tap_backend = {tap_open, set_offloads, NULL, tap_send, tap_receive};
