/* KVM's share of vmm/base/compat.h, which the pager and the devices must not see. */
#pragma once

#include <linux/kvm.h>

#ifndef KVM_GET_STATS_FD
#define KVM_GET_STATS_FD _IO(KVMIO, 0xce)
struct kvm_stats_header {
    __u32 flags, name_size, num_desc, id_offset, desc_offset, data_offset;
};
struct kvm_stats_desc {
    __u32 flags;
    __s16 exponent;
    __u16 size;
    __u32 offset, bucket_size;
    char name[];
};
#endif
