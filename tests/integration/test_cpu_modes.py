"""Sharing host CPUs: pinning, the two modes, halt polling and KVM's statistics."""

import os

import pytest

from harness import linux_args, migrate, wait_until
from harness.aging import stats

# In CPUID leaf 0x40000001.
STEAL_TIME, UNHALT, TLB_FLUSH, YIELD = (1 << bit for bit in (5, 7, 9, 13))
REALTIME_HINT = 1

SHOW_FEATURES = """
    echo leaf $(dd if=/dev/cpu/0/cpuid bs=16 count=1 skip=$((0x40000001)) iflag=skip_bytes |
                od -An -tx4)
"""


def ticking_guest(vmm, *args, ticks=100):
    vm = vmm.run("--builtin", "idle,tick=1ms", "--memory", "16M", *args)
    vm.expect(f"^tick n={ticks} ")
    return vm


def features(vm):
    eax, _, _, edx = (int(word, 16) for word in vm.expect(r"^leaf (.*)\n")[1].split())
    return eax, edx


@pytest.mark.arm64
def test_vcpus_are_pinned_in_turn(vmm):
    cpus = sorted(os.sched_getaffinity(0))[::-1][:2]
    vm = ticking_guest(vmm, "--cpus", 3, "--pin", ",".join(map(str, cpus)), ticks=1)
    for index, vcpu in enumerate(stats(vm)["vcpus"]):
        assert os.sched_getaffinity(vcpu["thread_id"]) == {cpus[index % len(cpus)]}
        assert vcpu["kvm"]["exits"] > 0


def test_a_missing_host_cpu_is_named(vmm):
    done = vmm("run", "--builtin", "hello", "--pin", "1000", check=False)
    assert done.returncode and "1000" in done.stderr and not done.stdout


def test_vcpus_that_share_a_cpu_report_steal(vmm):
    vm = vmm.run("--builtin", "memory,size=2M", "--cpus", 2, "--pin", min(os.sched_getaffinity(0)))
    vm.expect("^ready ")
    wait_until(lambda: all(min(vcpu["run_ns"], vcpu["steal_ns"]) > 50e6
                           for vcpu in stats(vm)["vcpus"]), what="steal on both vCPUs")


def test_halt_polling_is_set_for_each_vm(vmm):
    never, eager = (ticking_guest(vmm, "--halt-poll", ns) for ns in (0, 500_000_000))
    wait_until(lambda: stats(eager)["vcpus"][0]["kvm"]["halt_attempted_poll"], what="polling")
    counters = stats(never)["vcpus"][0]["kvm"]
    assert counters["halt_wakeup"] + counters["halt_wait_ns"] > 0
    assert counters["halt_attempted_poll"] == 0


@pytest.mark.linux
@pytest.mark.x86
def test_shared_mode_is_paravirtual(vmm):
    script = SHOW_FEATURES + """
    dmesg | grep kvm-guest:
    taskset 1 sh -c 'while :; do :; done' &
    taskset 2 awk 'BEGIN { while (!$9) { getline < "/proc/stat"; close("/proc/stat") } }'
    echo time was stolen; read word
    """
    vm = vmm.run(*linux_args(script, modules=["cpuid"]), "--cpus", 2, "--pin",
                 min(os.sched_getaffinity(0)))
    eax, edx = features(vm)
    assert not ~eax & (STEAL_TIME | UNHALT | TLB_FLUSH | YIELD) and not edx & REALTIME_HINT
    vm.expect("time was stolen")
    for words in ("PV spinlocks enabled", "pv remote TLB flush", "PV sched yield"):
        assert words in vm.stdout
    assert sum(vcpu["kvm"]["halt_exits"] for vcpu in stats(vm)["vcpus"]) > 0


@pytest.mark.linux
@pytest.mark.x86
def test_dedicated_mode_halts_without_exits(vmm):
    vm = vmm.run(*linux_args(SHOW_FEATURES + "    sleep 0.2; echo slept; read word",
                             modules=["cpuid"]), "--cpu-mode", "dedicated")
    eax, edx = features(vm)
    assert not eax & (UNHALT | TLB_FLUSH | YIELD) and edx & REALTIME_HINT
    vm.expect("slept")
    vm.control("pause")
    assert stats(vm)["vcpus"][0]["kvm"]["halt_exits"] == 0


@pytest.mark.lab
@pytest.mark.x86
def test_a_guest_that_booted_shared_keeps_its_halt_exits(vmm):
    """It was offered kicks, which only end a halt that KVM knows of."""
    vm, _ = migrate(ticking_guest(vmm, ticks=1), receive=["--cpu-mode", "dedicated"])
    vm.expect("^tick n=.*\ntick n=.*\ntick n=")
    assert stats(vm)["vcpus"][0]["kvm"]["halt_exits"] > 0
