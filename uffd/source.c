/* Attaching a source, and making pages absent. */
#include "uffd/internal.h"

/* In exit mode, so that a vCPU leaves KVM_RUN with the address instead of waiting in the kernel. */
static int mark_absent(struct pager *pager, struct span rest, struct vmm_error *err)
{
    while (pager->config.exits && rest.first < rest.end) {
        struct span part = within_block(pager, rest);
        int ret = install_fill(pager, FILL_POISON, &part, NULL);

        if (ret)
            return error_code(err, ret, "cannot mark guest memory as absent");
        rest.first = part.end;
    }
    return 0;
}

static int drop(struct pager *pager, struct span span, struct vmm_error *err)
{
    int ret = pager->source->prefilled ? backing_unmap(pager, span) : backing_drop(pager, span);

    return ret ? error_code(err, ret, "cannot drop guest memory") : 0;
}

static int make_absent(struct pager *pager, struct span rest, struct vmm_error *err)
{
    int ret = 0;

    while (!ret && rest.first < rest.end) {
        uint32_t word = table_load(&pager->table, rest.first);
        struct claim unheld = {place_of(word), .refuse = UNIT_HOLDS};

        if (word & UNIT_HOLDS)
            return error_set(err, EBUSY, "guest memory that is in use cannot be replaced");
        if (word & UNIT_CLAIMED) {
            table_wait(&pager->table, rest.first);
            continue;
        }
        if (unheld.place == PLACE_ABSENT) {
            rest.first++;
            continue;
        }
        struct span got = table_claim(&pager->table, rest.first, within_block(pager, rest), unheld);
        if (!span_length(got))
            continue;
        ret = drop(pager, got, err);
        enum place now = ret ? unheld.place : PLACE_ABSENT;
        if (!ret)
            ret = mark_absent(pager, got, err);
        block_of(pager, got.first)->faults = 0;
        publish(pager, got, unheld.place, now, 0);
        rest.first = got.end;
    }
    return ret;
}

static int make_all_absent(struct pager *pager, struct vmm_error *err)
{
    struct span all = {0, pager->table.units};
    int ret;

    if (!table_start_as(&pager->table, PLACE_ABSENT))
        return make_absent(pager, all, err);
    pager->queues[0].absent_units += all.end;
    ret = drop(pager, all, err);
    return ret ? ret : mark_absent(pager, all, err);
}

static int invalidate(struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err)
{
    int ret = check_range(pager, first, count, err);

    return ret ? ret : make_absent(pager, span_of(pager, first, count), err);
}

static int check_exits(const struct pager_config *config, const struct pager_features *features,
                       struct vmm_error *err)
{
    if (config->exits && !features->poison)
        return error_set(err, ENOTSUP,
                         "exit mode needs userfaultfd's poison markers; use Linux 6.6 or later, or "
                         "--faults per-vcpu");
    return 0;
}

int pager_check_host(const struct pager_config *config, struct vmm_error *err)
{
    struct pager_features features;
    int ret = pager_probe(config->device_fd, &features, err);

    return ret ? ret : check_exits(config, &features, err);
}

static int check_source(const struct pager *pager, const struct page_source *source,
                        struct vmm_error *err)
{
    if (pager->source || pager->capture.owed)
        return error_set(err, EBUSY, "guest memory is still being fetched or saved");
    if (source->prefilled && (!pager->alias || !pager->features.minor))
        return error_set(err, ENOTSUP,
                         "MINOR faults need shared memory and Linux 5.14 or later; use MISSING");
    return check_exits(&pager->config, &pager->features, err);
}

static struct page_source *swap_source(struct pager *pager, struct page_source *source)
{
    pthread_mutex_lock(&pager->source_lock);
    source = atomic_exchange(&pager->source, source);
    pthread_mutex_unlock(&pager->source_lock);
    return source;
}

static int attach(struct pager *pager, struct page_source *source, const uint64_t *absent,
                  struct vmm_error *err)
{
    uint64_t first = 0, count;
    int ret;

    swap_source(pager, source);
    ret = queues_register(pager, err);
    if (!ret && !absent)
        ret = make_all_absent(pager, err);
    for (; !ret && absent && (count = bitmap_next_run(absent, &first, pager->layout.pages));
         first += count)
        ret = invalidate(pager, first, count, err);
    if (ret) {
        /* The source stays the caller's, so whatever was dropped is gone for good. */
        if (pager_absent_pages(pager))
            pager->stopped = true;
        swap_source(pager, NULL);
    }
    return ret;
}

int pager_attach(struct pager *pager, struct page_source *source, const uint64_t *absent,
                 struct vmm_error *err)
{
    int ret;

    pthread_mutex_lock(&pager->control_lock);
    ret = pager->stopped ? error_stopped(err) : queues_start(pager, err);
    if (!ret)
        ret = check_source(pager, source, err);
    if (!ret)
        ret = attach(pager, source, absent, err);
    pthread_mutex_unlock(&pager->control_lock);
    return ret;
}

int pager_invalidate(struct pager *pager, uint64_t first, uint64_t count, struct vmm_error *err)
{
    if (!pager->source)
        return error_set(err, EINVAL, "pages cannot be made absent without a source");
    return invalidate(pager, first, count, err);
}

int pager_detach(struct pager *pager, struct vmm_error *err)
{
    struct page_source *source = NULL;
    int ret = 0;

    pthread_mutex_lock(&pager->control_lock);
    gates_close(pager);
    if (pager_absent_pages(pager))
        ret = error_set(err, EBUSY, "part of the guest's memory has not arrived");
    else
        source = swap_source(pager, NULL);
    gates_open(pager);
    if (source)
        ret = queues_register(pager, err);
    pthread_mutex_unlock(&pager->control_lock);
    if (source && source->release)
        source->release(source);
    return ret;
}

void pager_absent_bitmap(struct pager *pager, uint64_t *absent)
{
    struct span rest = {0, pager->table.units};

    while (rest.first < rest.end) {
        uint64_t end = table_run_end(&pager->table, rest, UNIT_PLACE, PLACE_ABSENT);

        if (end > rest.first)
            bitmap_set(absent, pages_in(pager, rest.first), pages_in(pager, end - rest.first));
        rest.first = end + 1;
    }
}
