#include "vmm/aging/limit.h"

#include <inttypes.h>
#include <sys/sysinfo.h>

#include "vmm/base/util.h"

/* The kernel slows the guest this far below a limit, and eviction starts twice as far. */
#define MARGIN_SHARE     16
#define MIN_MARGIN_BYTES (6 * MIB) /* one fault can bring in 2 MiB before anything slows it */

uint64_t limit_throttle_bytes(uint64_t limit_bytes)
{
    return limit_bytes -
           max_u64(limit_bytes / MARGIN_SHARE, min_u64(MIN_MARGIN_BYTES, limit_bytes / 4));
}

/* The kernel can drop the page cache by itself. */
static uint64_t excess_over(const struct cgroup *cgroup, uint64_t ceiling_bytes, uint64_t bytes)
{
    bytes += cgroup_usage_bytes(cgroup);
    if (bytes > ceiling_bytes)
        ceiling_bytes += cgroup_stat(cgroup, "active_file") + cgroup_stat(cgroup, "inactive_file");
    return bytes - min_u64(bytes, ceiling_bytes);
}

uint64_t limit_excess_bytes(const struct cgroup *cgroup, uint64_t limit_bytes, uint64_t bytes)
{
    return excess_over(cgroup, 2 * limit_throttle_bytes(limit_bytes) - limit_bytes, bytes);
}

bool limit_has_swap(void)
{
    struct sysinfo host;

    return !sysinfo(&host) && (uint64_t)host.freeswap * host.mem_unit > MIN_MARGIN_BYTES;
}

int limit_check(const struct cgroup *cgroup, uint64_t limit_bytes, uint64_t ceiling_bytes,
                uint64_t bytes, struct vmm_error *err)
{
    if (!excess_over(cgroup, ceiling_bytes, bytes) || limit_has_swap())
        return 0;
    return error_set(err, ENOMEM,
                     "there is no room under the memory limit of %" PRIu64
                     " MiB; raise it, add --reclaim-after, or keep files out of tmpfs",
                     limit_bytes / MIB);
}
