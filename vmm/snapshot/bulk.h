/* Installs a scattered set of a snapshot's pages, with many reads in flight. Control only. */
#pragma once

#include "vmm/snapshot/image.h"

/* Skips pages that are no longer absent, and returns early once `*stop` is set. */
int bulk_install(struct pager *pager, struct page_source *source, struct image *image,
                 const uint64_t *set, const atomic_bool *stop, struct vmm_error *err);
