/*
 * What an idle guest needs when it wakes. The pages of its latest wakings are kept mapped, since no
 * batch comes near the speed of that. They too go when memory is short or the guest sleeps for
 * long. Then whatever wakes it, be it a packet, a connection or a timer, its first refault has them
 * brought back in the order in which it asked for them before.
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

/* The ager's. An idle guest has used these pages of a word of 64, which were still resident. */
void wake_note_use(struct wake *wake, uint64_t word, uint64_t pages);

/* The ager's. The pages of a word that its latest wakings have used. */
uint64_t wake_pages(const struct wake *wake, uint64_t word);

/* The ager's. Does nothing unless the guest has just woken, and says whether it has. */
bool wake_recall(struct wake *wake, struct pager *pager);
