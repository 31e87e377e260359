/* Guest memory, the dirty log and memory-fault exits. */
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/unit/guest.h"
#include "vmm/base/bitmap.h"
#include "vmm/core/vcpu.h"

static struct guest_memory *split_memory(void)
{
    const struct memory_region regions[] = {{0, 4 * MIB, 0}, {4 * GIB, 4 * MIB, 4 * MIB}};
    struct pager_config config = {.size_bytes = 8 * MIB, .vcpus = 1, .device_fd = -1};
    struct guest_memory *memory;
    struct vmm_error error;

    assert_ok(memory_create(&config, regions, 2, &memory, &error));
    return memory;
}

static void ranges_outside_one_region_are_refused(UNUSED void **state)
{
    static const uint64_t bad[][2] = {{4 * MIB - 1, 2},   {4 * MIB, 1},    {4 * GIB - 1, 2},
                                      {4 * GIB, 5 * MIB}, {UINT64_MAX, 2}, {1, UINT64_MAX},
                                      {4 * GIB, -4 * GIB}};
    struct guest_memory *memory = split_memory();
    struct memory_span span;

    for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
        assert_int_equal(memory_acquire(memory, bad[i][0], bad[i][1], MEMORY_READ, &span), -EFAULT);
    assert_int_equal(memory_acquire(memory, 4 * GIB, 4 * MIB, MEMORY_READ, &span), 0);
    assert_ptr_equal(span.host, memory->layout.base + 4 * MIB);
    memory_release(memory, &span);
    memory_destroy(memory);
}

static void each_consumer_sees_device_writes_since_it_opened(UNUSED void **state)
{
    struct guest_memory *memory = split_memory();
    uint64_t page_bytes = memory->layout.page_bytes, pages = memory->layout.pages;
    struct dirty_consumer early, late;
    struct vmm_error error;
    char byte = 1;

    assert_int_equal(memory_write(memory, 0, "x", 1), 0);
    assert_ok(dirty_open(&memory->dirty, &early, &error));
    assert_int_equal(memory_write(memory, 2 * page_bytes - 1, "xy", 2), 0);
    assert_ok(dirty_open(&memory->dirty, &late, &error));
    assert_int_equal(memory_discard(memory, 2 * page_bytes - 1, 2 * page_bytes), 0);
    assert_int_equal(memory_read(memory, 2 * page_bytes, &byte, 1), 0);
    assert_int_equal(byte, 0);
    assert_int_equal(memory_read(memory, 2 * page_bytes - 1, &byte, 1), 0);
    assert_int_equal(byte, 'x');

    assert_ok(dirty_sync(&memory->dirty, &error));
    assert_int_equal(early.pages[0], 1 << 1 | 1 << 2);
    assert_int_equal(late.pages[0], 1 << 2);
    assert_int_equal(bitmap_count(early.pages, 0, pages), 2);
    dirty_close(&memory->dirty, &early);
    dirty_close(&memory->dirty, &late);
    memory_destroy(memory);
}

static void the_guests_writes_are_logged(UNUSED void **state)
{
    struct dirty_consumer consumer;
    struct guest_memory *memory;
    struct vmm_error error;
    struct guest guest;
    uint64_t dirty_bytes;

    guest_boot(&guest, "memory,size=8M,wait=1", 1);
    guest_expect(&guest, "ready");
    memory = machine_memory(guest.vm->machine);
    assert_ok(dirty_open(&memory->dirty, &consumer, &error));
    guest_send(&guest, "p");
    guest_expect(&guest, "pass");
    assert_ok(dirty_sync(&memory->dirty, &error));
    dirty_bytes = bitmap_count(consumer.pages, 0, memory->layout.pages) * memory->layout.page_bytes;
    assert_in_range(dirty_bytes, 8 * MIB, 9 * MIB);
    dirty_close(&memory->dirty, &consumer);
    guest_destroy(&guest);
}

/*
 * Stock KVM gives KVM_EXIT_MEMORY_FAULT only for private memory, so this stands in for one KVM_RUN
 * of a kernel that gives it for an absent page.
 */
static struct kvm_run *_Atomic faulting_run;
static uint64_t faulting_gpa;

int ioctl(int fd, unsigned long request, ...)
{
    struct kvm_run *run = request == KVM_RUN ? atomic_exchange(&faulting_run, NULL) : NULL;
    void *argument;
    va_list rest;

    va_start(rest, request);
    argument = va_arg(rest, void *);
    va_end(rest);
    if (!run)
        return (int)syscall(SYS_ioctl, fd, request, argument);
    run->exit_reason = KVM_EXIT_MEMORY_FAULT;
    memcpy(run->padding, ((uint64_t[]){0, faulting_gpa, 4096}), 3 * sizeof(uint64_t));
    errno = EFAULT;
    return -1;
}

static int fill_with_sevens(UNUSED struct page_source *source, struct page_fetch *fetch,
                            UNUSED struct vmm_error *err)
{
    memset(fetch->data, 7, fetch->count * host_page_bytes());
    return 0;
}

static void a_memory_fault_exit_is_resolved_through_the_pager(UNUSED void **state)
{
    struct vmm_boot boot = {.size = sizeof(boot), .builtin = "idle", .paused = true};
    struct vmm_vcpu_stats stats = {.size = sizeof(stats)};
    struct page_source source = {.fetch = fill_with_sevens};
    struct guest_memory *memory;
    struct vmm_error error;
    struct guest guest;
    uint64_t *absent;

    guest_create(&guest, &(struct vmm_config){.faults = VMM_FAULTS_EXIT});
    assert_ok(vmm_boot(guest.vm, &boot, &error));
    memory = machine_memory(guest.vm->machine);
    absent = bitmap_new(memory->layout.pages);
    bitmap_set(absent, 16 * MIB / memory->layout.page_bytes, 1);
    assert_ok(pager_attach(memory->pager, &source, absent, &error));
    free(absent);

    faulting_gpa = memory->regions[0].gpa + 16 * MIB;
    faulting_run = machine_vcpu(guest.vm->machine, 0)->run;
    assert_ok(vmm_resume(guest.vm, &error));
    guest_expect(&guest, "ready");
    assert_ok(vmm_get_vcpu_stats(guest.vm, 0, &stats, &error));
    assert_int_equal(stats.memory_fault_exits, 1);
    assert_int_equal(pager_absent_pages(memory->pager), 0);
    assert_int_equal(memory->layout.base[16 * MIB], 7);
    guest_destroy(&guest);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranges_outside_one_region_are_refused),
        cmocka_unit_test(each_consumer_sees_device_writes_since_it_opened),
        cmocka_unit_test(the_guests_writes_are_logged),
        cmocka_unit_test(a_memory_fault_exit_is_resolved_through_the_pager),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
