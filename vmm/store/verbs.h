/* What vmm-store does. Those with a `link` serve a monitor on it, and tell that of any failure. */
#pragma once

#include "vmm/store/store.h"

int serve_save(struct store *store, int link);

/* Once in a process. */
int serve_restore(struct store *store, int link);

int serve_home(struct store *store, int link);

/* These print their results. */
int store_print_list(struct store *store, bool json, struct vmm_error *err);
int store_remove(struct store *store, struct vmm_error *err);
int store_verify(struct store *store, bool json, struct vmm_error *err);
int store_collect(struct store *store, bool json, struct vmm_error *err);

/* From the name of its head. */
void snapshot_name(const char *head, char name[VMM_MAX_NAME + 1]);
