#include "vmm/base/ring.h"

#include <sys/syscall.h>
#include <unistd.h>

/* liburing 2.1 does not export this call. */
static bool enrol(const struct io_uring *ring, unsigned what, const void *list, size_t count)
{
    return syscall(SYS_io_uring_register, ring->ring_fd, what, list, count) == 0;
}

bool ring_open(struct io_uring *ring, unsigned entries, const uint8_t *operations, size_t count)
{
    struct io_uring_restriction only[RING_MAX_OPERATIONS] = {0};

    if (count > RING_MAX_OPERATIONS ||
        io_uring_queue_init(entries, ring, IORING_SETUP_R_DISABLED) < 0)
        return false;
    for (size_t i = 0; i < count; i++) {
        only[i].opcode = IORING_RESTRICTION_SQE_OP;
        only[i].sqe_op = operations[i];
    }
    if (enrol(ring, IORING_REGISTER_RESTRICTIONS, only, count) &&
        enrol(ring, IORING_REGISTER_ENABLE_RINGS, NULL, 0))
        return true;
    io_uring_queue_exit(ring);
    return false;
}
