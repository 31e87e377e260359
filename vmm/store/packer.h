/*
 * Gives each page a slot: that of an equal page which the store has, or one in a new pack, which
 * threads compress and upload. One thread makes the calls.
 */
#pragma once

#include "vmm/store/store.h"

struct packer;

/* It adds to the manifest's frames, which are whole after a sync. Close it even after a failure. */
int packer_open(struct store *store, struct manifest *manifest, struct packer **packer,
                struct vmm_error *err);
void packer_close(struct packer *packer);

/* With `anew` it is stored even if the store has it. */
int packer_add(struct packer *packer, const uint8_t *page, bool anew, uint32_t *slot,
               struct vmm_error *err);

/* Returns once the store has all that was added. */
int packer_sync(struct packer *packer, uint64_t *sent_bytes, struct vmm_error *err);
