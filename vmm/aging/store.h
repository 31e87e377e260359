/*
 * The cold store keeps evicted pages in a file that has no name, compressed where that pays. The
 * index and the checksums stay in memory, so the file has no format and dies with the process.
 *
 * Any thread may save, and a control thread flushes. Fetching and forgetting take no lock; the
 * pager's page states order those calls for any one page.
 */
#pragma once

#include "uffd/pager.h"

#define COLD_STORE_DEFAULT_FOLDER "/var/tmp"

struct cold_store;
struct wake;

/* Makes the file, so that a bad folder shows before the guest boots. Returns it or an error. */
int cold_store_open(const char *folder, struct vmm_error *err);

/* Whether the file is itself in memory, so that only compression saves any. */
bool cold_store_in_memory(int fd);

/*
 * `fd` stays the caller's. The file never outgrows `limit_bytes`, unless that is 0. `wake`, if
 * given, hears of each refault.
 */
int cold_store_create(int fd, uint64_t pages, size_t page_bytes, uint64_t limit_bytes,
                      struct wake *wake, struct cold_store **store, struct vmm_error *err);
void cold_store_destroy(struct cold_store *store);

/* A save is all or nothing, and fails with -ENOSPC when the store is full. */
struct page_store *cold_store_interface(struct cold_store *store);

/*
 * Gives the host back the disk blocks that the store no longer needs, and unless it is to stay
 * `cached` its page cache. After a failure the cache may hold the only good copy of what was saved.
 */
int cold_store_flush(struct cold_store *store, bool cached, struct vmm_error *err);

/* HINT_WHOLE is for huge pages that left in one piece. With HINT_SPARSE nothing is guessed. */
void cold_store_expect(struct cold_store *store, enum page_hint expected);

/* What has been saved since the last flush. */
uint64_t cold_store_unflushed_bytes(const struct cold_store *store);

/* Any thread. */
uint64_t cold_store_bytes(const struct cold_store *store);
