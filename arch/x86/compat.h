/* What KVM's interface has gained on x86-64 since the headers of Linux 5.15. */
#pragma once

#include <linux/kvm.h>

/* Linux 5.17. */
#ifndef KVM_CAP_XSAVE2
#define KVM_CAP_XSAVE2 208
#define KVM_GET_XSAVE2 _IOR(KVMIO, 0xcf, struct kvm_xsave)
#endif

/* Linux 5.18. */
#ifndef KVM_CAP_PMU_CAPABILITY
#define KVM_CAP_PMU_CAPABILITY 212
#define KVM_PMU_CAP_DISABLE    1
#endif
