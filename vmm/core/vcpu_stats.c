/* A vCPU's counters: ours, the scheduler's and KVM's. None of them waits for the vCPU. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vmm/base/file.h"
#include "vmm/base/util.h"
#include "vmm/core/vcpu.h"

void vcpu_get_stats(const struct vcpu *vcpu, struct vmm_vcpu_stats *stats)
{
    char path[64], text[128];
    char *rest;

    *stats = (struct vmm_vcpu_stats){
        .thread_id = vcpu->thread.id,
        .io_exits = vcpu->exits[EXIT_IO],
        .mmio_exits = vcpu->exits[EXIT_MMIO],
        .memory_fault_exits = vcpu->exits[EXIT_MEMORY_FAULT],
        .signal_exits = vcpu->exits[EXIT_SIGNAL],
        .other_exits = vcpu->exits[EXIT_OTHER],
    };
    stats->exits = stats->io_exits + stats->mmio_exits + stats->memory_fault_exits +
                   stats->signal_exits + stats->other_exits;

    snprintf(path, sizeof(path), "/proc/self/task/%d/schedstat", vcpu->thread.id);
    if (read_text_file(path, text, sizeof(text)) == 0) {
        stats->run_ns = strtoull(text, &rest, 10);
        stats->steal_ns = strtoull(rest, NULL, 10);
    }
}

/* Reports their values, or else their offsets. */
static int report_counters(int fd, bool values, vmm_counter_fn report, void *opaque)
{
    struct kvm_stats_header header;
    struct kvm_stats_desc *descriptor;
    size_t stride;
    int ret = pread_exact(fd, &header, sizeof(header), 0);

    if (ret)
        return ret;
    stride = sizeof(*descriptor) + header.name_size;
    descriptor = calloc(1, stride + 1);
    if (!descriptor)
        return -ENOMEM;
    for (uint32_t i = 0; !ret && i < header.num_desc; i++) {
        uint64_t value;

        ret = pread_exact(fd, descriptor, stride, header.desc_offset + i * stride);
        if (ret || descriptor->size != 1) /* longer ones are histograms */
            continue;
        value = (uint64_t)header.data_offset + descriptor->offset;
        ret = values ? pread_exact(fd, &value, sizeof(value), value) : 0;
        if (!ret)
            report(opaque, descriptor->name, value);
    }
    free(descriptor);
    return ret;
}

int vcpu_get_kvm_stats(const struct vcpu *vcpu, vmm_counter_fn report, void *opaque,
                       struct vmm_error *err)
{
    int ret;

    if (vcpu->stats_fd < 0)
        return error_set(err, ENOTSUP, "KVM's statistics need Linux 5.14 or later");
    ret = report_counters(vcpu->stats_fd, true, report, opaque);
    return ret ? error_code(err, ret, "cannot read KVM's statistics") : 0;
}

struct search {
    const char *name;
    int64_t offset;
};

static void match_counter(void *opaque, const char *name, uint64_t offset)
{
    struct search *search = opaque;

    if (!strcmp(name, search->name))
        search->offset = (int64_t)offset;
}

int64_t vcpu_find_kvm_stat(const struct vcpu *vcpu, const char *name)
{
    struct search search = {name, -1};

    report_counters(vcpu->stats_fd, false, match_counter, &search);
    return search.offset;
}
