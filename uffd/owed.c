/*
 * During a capture each wanted unit is owed, and whoever claims it in order to change it, map it or
 * unprotect it pays first. Pages that are here are protected, holes and pages that are elsewhere
 * fault as missing, and a discard settles before it drops anything. An evicted page stays owed.
 */
#include "uffd/internal.h"

struct payment {
    struct loan loan;
    struct pager *pager;
    struct page_sink *sink;
};

bool capture_owes(const struct pager *pager, struct span span)
{
    return pager->capture.sink && !pager->capture.failing &&
           bitmap_find(pager->capture.owed, span.first, span.end, true) < span.end;
}

void capture_fail(struct pager *pager, const struct vmm_error *error)
{
    struct capture *capture = &pager->capture;

    if (atomic_exchange(&capture->failing, true))
        return;
    capture->error = *error;
    capture->status = capture->error.code = error_negative(error->code);
}

void capture_pay(struct pager *pager, struct page_sink *sink, struct span span, const uint8_t *data)
{
    struct vmm_error error;

    for (struct span rest = span; capture_owes(pager, rest);) {
        uint64_t *owed = pager->capture.owed;
        uint64_t count = bitmap_next_run(owed, &rest.first, rest.end);

        if (sink->save(sink, pages_in(pager, rest.first), pages_in(pager, count),
                       data ? data + (rest.first - span.first) * pager->map.unit_bytes : NULL,
                       &error))
            capture_fail(pager, &error);
        bitmap_clear(owed, rest.first, count);
        rest.first += count;
    }
}

static int pay_loan(struct loan *loan, struct vmm_error *err)
{
    struct payment *payment = CONTAINER_OF(loan, struct payment, loan);

    (void)err;
    capture_pay(payment->pager, payment->sink, loan->span, loan->data);
    return 0;
}

/* Only what is owed is lent, since a device may have pinned the rest. */
void capture_pay_in_place(struct pager *pager, struct page_sink *sink, struct span span,
                          uint8_t *room)
{
    struct payment payment = {.loan.use = pay_loan, .pager = pager, .sink = sink};
    struct span *run = &payment.loan.span;
    uint64_t data[BLOCK_MAP_WORDS];
    struct vmm_error error;

    if (!capture_owes(pager, span))
        return;
    find_data(pager, span, data);
    for (struct span rest = span; capture_owes(pager, rest); rest.first = run->end) {
        uint64_t count = bitmap_next_run(pager->capture.owed, &rest.first, rest.end);
        uint64_t i = rest.first - span.first;

        *run = (struct span){rest.first,
                             span.first + bitmap_find(data, i, i + count, !bitmap_test(data, i))};
        payment.loan.room = room + run->first % pager->map.block_units * pager->map.unit_bytes;
        if (!bitmap_test(data, i))
            capture_pay(pager, sink, *run, NULL);
        else if (lend_span(pager, &payment.loan, &error))
            capture_fail(pager, &error);
    }
    cool_span(pager, span);
}
