/* VMs on the hosts of fake_kvm.h. */
#pragma once

#include "tests/unit/fake_kvm.h"
#include "tests/unit/unit.h"

/* Set `host` and any of `config`, and leave the rest zero. */
struct fake_guest {
    struct fake_host host;
    struct vm_config config;
    struct vm *vm;
    struct fake_vcpu *vcpu; /* the first of two */
};

/* Boots the built-in guest, as far as its first instruction. */
int fake_boot(struct fake_guest *guest, struct vmm_error *err);

/* The steps of a migration: what comes before the pause, the pause, and what comes after. */
int fake_offer(struct fake_guest *from, struct fake_guest *to, struct vmm_error *err);
int fake_save(struct fake_guest *guest, struct state **state, struct vmm_error *err);
int fake_move(struct fake_guest *from, struct fake_guest *to, struct vmm_error *err);

/* Takes over `shape`, which is being written. */
int fake_assemble(struct fake_guest *guest, struct state *shape, struct vmm_error *err);

/* Ends the VM, if there is one, and keeps `host` and `config` for the next. */
void fake_end(struct fake_guest *guest);

/* What CPUID tells the guest; zeros for a leaf that it does not have. */
struct kvm_cpuid_entry2 fake_cpuid(struct fake_guest *guest, uint32_t leaf, uint32_t subleaf);
