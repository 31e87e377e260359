/*
 * What an idle guest needs when it wakes. Whatever wakes it, be it a packet, a connection or a
 * timer, its first refault has the pages of its latest wakings brought back, in the order in which
 * it asked for them then.
 */
#pragma once

#include "uffd/pager.h"

struct wake;

/* `rouse` is called on a faulting thread, to have the ager call wake_recall(). free() the result.
 */
struct wake *wake_create(const struct pager_layout *layout, void (*rouse)(void *opaque),
                         void *opaque);

/* The ager's. The guest is idle, and has lost pages. */
void wake_note_sleep(struct wake *wake);

/* Any thread. The guest is waiting for these evicted pages. */
void wake_note_refault(struct wake *wake, uint64_t first, uint64_t count);

/* The ager's. Does nothing unless the guest has just woken. */
void wake_recall(struct wake *wake, struct pager *pager);
