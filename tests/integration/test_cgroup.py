"""Memory cgroups and the kernel's own aging. They change the host, so they run in the lab."""

import os
import shutil
import tempfile

import pytest

from harness import wait_until
from harness.aging import (CGROUPS, MIB, ask, cgroup_of, host_setting, run_workload, settle, stats,
                           zram_swap)
from harness.snapshots import differing_pages

pytestmark = pytest.mark.lab

MGLRU = "/sys/kernel/mm/lru_gen/enabled"
NOBODY = 65534


@pytest.fixture
def swap():
    with zram_swap(256):
        yield


def number(cgroup, name):
    return int((cgroup / name).read_text())


def finish(vm):
    ask(vm, "v")
    vm.send("q")
    assert vm.wait() == 0


def checks(vmm):
    return {check["name"]: check for check in vmm.json("doctor", check=False)["checks"]}


def test_a_limit_gets_a_cgroup_that_goes_with_the_monitor(vmm):
    killed = run_workload(vmm, "--memory-limit", "64M", size=2, hot=1, keys=",wait=1")
    abandoned = cgroup_of(killed.pid)
    assert number(abandoned, "memory.max") == 64 * MIB
    assert number(abandoned, "memory.current") >= 2 * MIB
    killed.kill()
    killed.wait()

    vm = run_workload(vmm, "--memory-limit", "64M", size=2, hot=1, keys=",wait=1")
    own = cgroup_of(vm.pid)
    assert own.name == f"libvmm-{vm.pid}" and not abandoned.exists()
    finish(vm)
    assert not own.exists()


def test_a_guest_larger_than_its_limit_runs_without_swap(vmm):
    # The lab's own temporary folder is in memory.
    vm = run_workload(vmm, "--memory-limit", "32M", "--reclaim-after", "1h", "--cold-store",
                      "/var/tmp", size=40, hot=1, keys=",wait=1")
    assert stats(vm)["evicted_bytes"] >= 8 * MIB
    finish(vm)


@pytest.mark.slow
def test_so_does_one_whose_limit_is_large_enough_for_huge_pages(vmm):
    vm = run_workload(vmm, "--memory-limit", "512M", "--reclaim", "auto", "--cold-store",
                      "/var/tmp", size=576, hot=2, keys=",cluster=1,touch=line,wait=1")
    now = stats(vm)
    assert now["evicted_bytes"] >= 64 * MIB and now["huge_bytes"] >= 256 * MIB
    finish(vm)


@pytest.mark.lab_latest
def test_mglru_finds_the_working_set_and_swaps_out_the_rest(swap, vmm):
    vm = run_workload(vmm, "--kernel-aging", "--reclaim-after", "1s", "--memory-backend", "memfd",
                      size=24, hot=4)
    cgroup = cgroup_of(vm.pid)
    wait_until(lambda: number(cgroup, "memory.swap.current") >= 18 * MIB, what="swapping")
    settle(vm, "working_set_bytes", 3.5 * MIB, 6 * MIB)
    assert stats(vm)["vcpus"][0]["signal_exits"] <= 1, "aging has interrupted the vCPU"
    finish(vm)
    assert not vm.stderr


def test_saving_makes_no_page_hot_to_the_kernel(vmm):
    vm = run_workload(vmm, "--kernel-aging", "--aging", "500ms", size=24, hot=2,
                      keys=",cluster=1,rest=20ms")
    settle(vm, "working_set_bytes", 0, 8 * MIB)
    for pause in ([], ["--pause"]):
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            vm.control("snapshot", f"{folder}/snapshot", *pause)
        goal = stats(vm)["aging_passes"] + 1
        wait_until(lambda: stats(vm)["aging_passes"] >= goal)
        assert stats(vm)["working_set_bytes"] < 12 * MIB
    finish(vm)


def test_without_root_a_delegated_cgroup_is_squeezed(swap, vmm):
    delegated = CGROUPS / "delegated"
    (CGROUPS / "cgroup.subtree_control").write_text("+memory")
    delegated.mkdir()
    for path in (vmm.folder, delegated, *delegated.glob("cgroup.*")):
        os.chown(path, NOBODY, NOBODY)
    for device in ("/dev/kvm", "/dev/userfaultfd"):
        os.chmod(device, 0o666)
    vmm.path = shutil.copy(vmm.path, vmm.folder)
    enter = ["sh", "-c", f'echo 0 >{delegated}/cgroup.procs && exec "$@"', "sh",
             "setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    try:
        vm = run_workload(vmm, "--kernel-aging", "--reclaim-after", "200ms", size=16, hot=1,
                          keys=",wait=1", prefix=enter)
        vm.expect_stderr("reclaiming through memory.reclaim")
        cgroup = cgroup_of(vm.pid)
        assert cgroup.parent == delegated
        wait_until(lambda: number(cgroup, "memory.swap.current") >= 4 * MIB, what="swapping")
        finish(vm)
        assert not (delegated / "cgroup.subtree_control").read_text().strip()
        delegated.rmdir()
    finally:
        for device in ("/dev/kvm", "/dev/userfaultfd"):
            os.chmod(device, 0o600)


@pytest.mark.parametrize("backend", ["anon", "memfd"])
def test_a_guest_that_was_swapped_out_is_saved_whole(swap, vmm, tmp_path, backend):
    vm = run_workload(vmm, "--memory-limit", "128M", "--memory-backend", backend, size=8, hot=1,
                      keys=",wait=1")
    vm.control("pause")
    vm.control("snapshot", tmp_path / "before")
    assert vm.json("reclaim", "64M")["reclaimed_bytes"] >= 6 * MIB
    vm.control("snapshot", tmp_path / "after")
    assert not differing_pages(tmp_path / "before", [tmp_path / "after"])

    vm.control("resume")
    assert vm.json("reclaim", "64M")["reclaimed_bytes"] >= 6 * MIB
    assert vm.json("snapshot", tmp_path / "live")["live"]
    ask(vmm.restore(tmp_path / "live"), "v")


def test_what_the_host_lacks_is_named(vmm):
    with host_setting(MGLRU, "n", afterwards="y"):
        found = checks(vmm)
        done = vmm("run", "--builtin", "hello", "--kernel-aging", check=False)
    assert done.returncode == 1 and MGLRU in done.stderr and MGLRU in found["mglru"]["remedy"]
    assert [found[name]["result"] for name in ("memory_cgroup", "mglru", "swap")] == [
        "ok", "limited", "limited"]
    done = vmm("run", "--builtin", "hello", "--kernel-aging", "--reclaim-after", "1s", check=False)
    assert done.returncode == 1 and "the host has no swap" in done.stderr
    assert not list(CGROUPS.glob("libvmm-*"))
