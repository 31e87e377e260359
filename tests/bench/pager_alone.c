/*
 * pager-alone pager|bare THREADS MIB: threads touch their own pages in turn, and each fault is
 * served with one page by a handler of their own. Prints pages a second.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "uffd/pager.h"
#include "vmm/base/util.h"

#define MAX_THREADS 64

struct share {
    uint8_t *start;
    size_t bytes;
    int uffd;
    struct thread vcpu, handler;
};

static struct vmm_error error;

static void check(int result)
{
    if (result < 0) {
        fprintf(stderr, "pager-alone: %s\n", *error.message ? error.message : strerror(-result));
        exit(EXIT_FAILURE);
    }
}

static void touch(void *opaque)
{
    const struct share *share = opaque;
    size_t page_bytes = host_page_bytes();

    for (size_t at = 0; at < share->bytes; at += page_bytes)
        check(*(volatile uint8_t *)(share->start + at) == 1 ? 0 : -EIO);
}

static int fetch(struct page_source *source, struct page_fetch *request, struct vmm_error *err)
{
    (void)source, (void)err;
    request->data[0] = 1;
    return 0;
}

static void serve_bare(void *opaque)
{
    const struct share *share = opaque;
    size_t page_bytes = host_page_bytes();
    uint8_t *page = reserve_memory(page_bytes);
    struct uffd_msg message;

    page[0] = 1;
    while (read(share->uffd, &message, sizeof(message)) > 0)
        uffd_fill(share->uffd, FILL_COPY,
                  share->start + (message.arg.pagefault.address - (uintptr_t)share->start), page,
                  page_bytes);
}

static uint8_t *start_bare(struct share *shares, unsigned threads, size_t bytes)
{
    uint8_t *base = reserve_memory(threads * bytes);

    check(base ? madvise(base, threads * bytes, MADV_NOHUGEPAGE) : -ENOMEM);
    for (unsigned i = 0; i < threads; i++) {
        shares[i] = (struct share){base + i * bytes, .uffd = uffd_open(-1, 0, 0, NULL, &error)};
        check(shares[i].uffd);
        check(uffd_register(shares[i].uffd, shares[i].start, bytes, UFFDIO_REGISTER_MODE_MISSING));
        check(thread_start(&shares[i].handler, NULL, THREAD_PAGER, "bare", serve_bare, &shares[i],
                           &error));
    }
    return base;
}

static uint8_t *start_pager(unsigned threads, size_t bytes)
{
    static struct page_source source = {.fetch = fetch};
    struct pager_config config = {
        threads * bytes,       PAGER_ANON,     threads, .no_prefetch = true,
        .stripe_bytes = bytes, .device_fd = -1};
    struct pager *pager;

    check(pager_create(&config, &pager, &error));
    check(pager_attach(pager, &source, NULL, &error));
    return pager_layout(pager)->base;
}

int main(int argc, char **argv)
{
    static struct share shares[MAX_THREADS];
    unsigned threads = argc == 4 ? (unsigned)strtoul(argv[2], NULL, 10) : 0;

    check(threads && threads <= MAX_THREADS ? 0 : -EINVAL);

    size_t bytes = strtoul(argv[3], NULL, 10) * MIB, pages = threads * bytes / host_page_bytes();
    uint8_t *base =
        strcmp(argv[1], "bare") ? start_pager(threads, bytes) : start_bare(shares, threads, bytes);
    uint64_t start_ns = monotonic_ns();

    for (unsigned i = 0; i < threads; i++) {
        shares[i].bytes = bytes;
        if (!shares[i].start)
            shares[i].start = base + i * bytes;
        check(thread_start(&shares[i].vcpu, NULL, THREAD_VCPU, "vcpu", touch, &shares[i], &error));
    }
    for (unsigned i = 0; i < threads; i++)
        thread_join(&shares[i].vcpu);
    printf("%.0f\n", (double)pages * NS_PER_SEC / (double)(monotonic_ns() - start_ns));
    return 0;
}
