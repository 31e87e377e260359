/*
 * The KVM of x86 servers that are not at hand: what each CPU offers under an old and a new kernel,
 * and which values KVM refuses. It builds, saves and loads VMs, and runs none. A test program
 * plugs it in with PLUG_IN_FAKE_KVM. One thread only.
 */
#pragma once

#include "arch/x86/x86.h"

enum fake_kernel {
    LINUX_6_1,
    LINUX_6_12,
    FAKE_KERNELS
};

/* CPUID words are named by leaf, subleaf and register; an array has one for each kernel. */
struct fake_cpu {
    const char *name;
    bool amd;
    uint32_t signature;
    uint32_t l7_ebx, l7_ecx, l7_edx[FAKE_KERNELS];
    uint32_t l7_1_eax[FAKE_KERNELS], l7_1_edx, l7_2_edx;
    uint32_t xcr0[FAKE_KERNELS], ld_1_eax;
    uint32_t x8_eax, x8_ebx, x21_eax[FAKE_KERNELS];
    uint64_t arch_capabilities;
};

extern const struct fake_cpu cascade_lake, ice_lake, sapphire_rapids, milan, genoa;

struct fake_host {
    struct fake_cpu cpu;
    enum fake_kernel kernel;
    bool no_xsave; /* booted with noxsave */
    bool no_smm;   /* built without CONFIG_KVM_SMM */
    bool avic;
};

#define FAKE_MAX_MSRS 128

struct fake_vm {
    const struct fake_host *host;
    unsigned vcpus;
    uint64_t disabled_exits;
    bool pmu, pit_reinjects;
};

struct fake_vcpu {
    struct fake_vm *vm;
    struct cpuid_table cpuid;
    uint64_t xcr0;
    struct kvm_lapic_state lapic;
    uint64_t msrs[FAKE_MAX_MSRS];
};

/* Called before each request, if set. An errno other than 0 fails the request. */
extern int (*fake_kvm_hook)(int fd, unsigned long request);

/* A descriptor that stands for the host's /dev/kvm. `host` must outlive it. */
int fake_kvm_open(const struct fake_host *host);
int fake_kvm_call(int fd, unsigned long request, unsigned long argument);

/* Of the host that was opened last. */
bool fake_kvm_parameter(const char *path);

#define PLUG_IN_FAKE_KVM                                                                           \
    int kvm_call(int fd, unsigned long request, unsigned long argument)                            \
    {                                                                                              \
        return fake_kvm_call(fd, request, argument);                                               \
    }                                                                                              \
    bool kvm_parameter(const char *path)                                                           \
    {                                                                                              \
        return fake_kvm_parameter(path);                                                           \
    }

struct fake_vm *fake_vm_of(int fd);
struct fake_vcpu *fake_vcpu_of(int fd);

/* Where the vCPU keeps an MSR, or NULL if its host has no such thing. */
uint64_t *fake_msr(struct fake_vcpu *vcpu, uint32_t index);

/* KVM_GET_SUPPORTED_CPUID's answer. */
void fake_supported_cpuid(const struct fake_host *host, struct cpuid_table *table);
