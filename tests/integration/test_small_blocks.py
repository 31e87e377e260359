"""Blocks that are smaller than a huge page, as on a host with 64 KiB pages.

No such kernel is at hand, so a second monitor is linked with that choice forced. The plain one then
stands for a peer from before the change, whose frames are whole huge pages.
"""

import contextlib

import pytest

from harness import build_dir
from harness.aging import host_setting
from harness.migration import verify
from harness.snapshots import ask, start_workload

SMALL_BLOCK_PAGES = 64


@contextlib.contextmanager
def blocks(vmm, size):
    plain = vmm.path
    vmm.path = build_dir() / "tests/vmm-small-blocks" if size == "small" else plain
    yield
    vmm.path = plain


def move(vmm, source, size, mode, *receive):
    with blocks(vmm, size):
        target = vmm.receive(*receive)
    report = source.json("migrate", target.address, "--mode", mode)
    assert (report["status"], report["reconnects"]) == ("completed", 0)
    assert source.wait() == 0
    verify(target)
    return target


# A guest that waits has all of its pages pushed, and a busy one fetches most.
@pytest.mark.parametrize("mode, keys", [("postcopy", "wait=1"), ("postcopy", "rest=1ms"),
                                        ("precopy", "rest=1ms")])
def test_a_guest_moves_between_peers_with_either_size(vmm, mode, keys):
    vm = start_workload(vmm, f"pattern=random,{keys}", memory="12M", cpus=2)
    for size in ("small", "small", "huge"):
        vm = move(vmm, vm, size, mode)


def test_a_snapshot_is_read_with_either_size(vmm, tmp_path):
    vm = start_workload(vmm, "pattern=random,rest=1ms", memory="12M")
    for step, (size, load) in enumerate([("small", "lazy"), ("small", "eager"), ("huge", "lazy")]):
        vm.control("snapshot", tmp_path / str(step))
        vm.control("stop")
        with blocks(vmm, size):
            vm = vmm.restore(tmp_path / str(step), "--load", load)
        ask(vm, "v")


def test_scattered_faults_bring_in_less(vmm):
    """A block comes whole after a dozen faults."""
    def pages_for_each_fault(size):
        with blocks(vmm, size):
            report = vmm.json("stress", "-b", "8M", "--pattern", "random")
        assert report["bad_pages"] == 0
        return report["installed_pages"] / report["faults"]

    assert pages_for_each_fault("small") <= SMALL_BLOCK_PAGES / 8 < pages_for_each_fault("huge")


@pytest.mark.lab
@pytest.mark.slow
def test_a_hugetlb_target_still_gets_whole_huge_pages(vmm):
    with host_setting("/proc/sys/vm/nr_hugepages", "8", afterwards="0"):
        with blocks(vmm, "small"):
            vm = start_workload(vmm, "wait=1", memory="12M")
        vm = move(vmm, vm, "small", "postcopy", "--memory-backend", "hugetlb")
        move(vmm, vm, "small", "postcopy", "--memory-backend", "anon")
