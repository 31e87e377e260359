"""Where aging, restores, snapshots and migrations meet."""

import os
import re
from pathlib import Path

import pytest

from harness import migrate, wait_until
from harness.aging import MIB, ask, await_passes, host_setting, run_workload, settle, stats
from harness.api import Api
from harness.devices import blank_disk
from harness.migration import outcome, start_migration
from harness.proxy import Proxy, Trap

pytestmark = pytest.mark.threads

THP = "/sys/kernel/mm/transparent_hugepage/enabled"
RECLAIM = ["--reclaim-after", "400ms"]


def saved(vmm, folder, **options):
    with run_workload(vmm, **options) as vm:
        vm.control("snapshot", folder / "snapshot")
    return folder / "snapshot"


def smaps_bytes(vm, key):
    text = Path(f"/proc/{vm.pid}/smaps_rollup").read_text()
    return int(re.search(rf"^{key}: +(\d+)", text, re.M)[1]) << 10


def has_open(vm, path):
    return path in [fd.resolve() for fd in Path(f"/proc/{vm.pid}/fd").iterdir()]


@pytest.mark.parametrize("mode", ["postcopy", "precopy", "auto"])
def test_a_guest_that_was_shrunk_arrives_shrunk(vmm, mode):
    vm = run_workload(vmm, *RECLAIM, size=24, hot=1, keys=",rest=5ms")
    settle(vm, "evicted_bytes", 22.5 * MIB)
    # Nothing is idle for long enough here to be evicted again.
    vm, _ = migrate(vm, mode=mode, receive=["--aging", "100ms", "--reclaim-after", "1h"])
    assert stats(vm)["evicted_bytes"] > 22 * MIB
    assert stats(vm)["resident_bytes"] < 4 * MIB
    ask(vm, "v")


def test_ages_travel(vmm):
    vm = run_workload(vmm, "--aging", "100ms", size=16, hot=1, keys=",rest=5ms")
    settle(vm, "working_set_bytes", 0.5 * MIB, 1.5 * MIB)
    await_passes(vm, 10)
    # The target makes just one pass, which would take all that is mapped for hot.
    vm, _ = migrate(vm, mode="precopy", receive=["--aging", "1h"])
    await_passes(vm, 1 - stats(vm)["aging_passes"])
    assert stats(vm)["resident_bytes"] >= 16 * MIB > 8 * stats(vm)["working_set_bytes"]
    vm, _ = migrate(vm, mode="precopy", receive=["--aging", "1h", "--reclaim-after", "1h"])
    assert vm.json("reclaim", "14M")["reclaimed_bytes"] == 14 * MIB
    before = stats(vm)["refaults"]
    ask(vm, "p")
    assert stats(vm)["refaults"] - before < 64, "it has taken hot pages before idle ones"
    ask(vm, "v")


@pytest.mark.lab_latest
@pytest.mark.threads("only")
def test_saving_makes_no_page_hot_under_read_write_protection(vmm, tmp_path):
    check_saving_is_unseen(vmm, tmp_path, "--memory-backend", "anon")


def test_saving_makes_no_page_hot(vmm, tmp_path):
    check_saving_is_unseen(vmm, tmp_path)


def check_saving_is_unseen(vmm, folder, *args):
    vm = run_workload(vmm, "--aging", "100ms", *args, size=12, hot=1, keys=",rest=5ms")
    settle(vm, "working_set_bytes", 0, 2 * MIB)
    for pause in ([], ["--pause"]):
        vm.control("snapshot", folder / "snapshot", *pause)
        goal = stats(vm)["aging_passes"] + 2
        while (now := stats(vm))["aging_passes"] < goal:
            assert now["working_set_bytes"] < 2 * MIB
    ask(vmm.restore(folder / "snapshot"), "v")


def test_eviction_goes_on_beneath_a_migration(vmm):
    source = run_workload(vmm, "--aging", "1h", size=16, hot=1, keys=",rest=5ms")
    target, freed = vmm.receive(), []

    def reclaim(_):
        freed.append(source.json("reclaim", "12M")["reclaimed_bytes"])
        return True

    with Proxy(vmm.socket_path(), target.address) as proxy:
        proxy.traps.append(Trap("PAGES", reclaim, 2))
        report = outcome(start_migration(source, proxy.address, "--mode", "precopy"))
    assert report["status"] == "completed" and freed[0] > 4 * MIB
    ask(target, "v")


def test_mapped_clones_share_and_are_reclaimed(vmm, tmp_path):
    path = saved(vmm, tmp_path, size=16, hot=1, keys=",wait=1")
    clones = [vmm.restore(path, "--load", "map", "--aging", "100ms", "--reclaim-after", "1h")
              for _ in range(2)]
    for _ in range(2):
        for clone in clones:
            ask(clone, "p")
            ask(clone, "v")
        for clone in clones:
            # The lab's snapshot is in a tmpfs, whose pages always count as dirty.
            shared = smaps_bytes(clone, "Shared_Clean") + smaps_bytes(clone, "Shared_Dirty")
            assert shared > 14 * MIB > 4 * smaps_bytes(clone, "Anonymous")
        for clone in clones:
            await_passes(clone, 1)
            wait_until(lambda: clone.json("reclaim", "64M") and
                       stats(clone)["resident_bytes"] < MIB, what="reclaim")
            assert stats(clone)["evicted_bytes"]
    idle = vmm.restore(path, "--load", "map", *RECLAIM)
    ask(idle, "p")
    settle(idle, "resident_bytes", 0, MIB / 2)
    ask(idle, "v")


def test_a_mapped_snapshot_that_was_truncated_fails_the_job_with_the_cause(vmm, tmp_path):
    path = saved(vmm, tmp_path, size=8, hot=1, keys=",wait=1")
    vm = vmm.restore(path, "--load", "map")
    ask(vm, "p")
    vm.control("pause")
    os.truncate(path, 4 * MIB)
    for job in (["snapshot", tmp_path / "again"],
                ["migrate", vmm.receive().address, "--mode", "precopy"]):
        done = vm.control(*job, check=False)
        assert done.returncode == 1 and "has been truncated" in done.stderr
    assert stats(vm)["state"] == "paused"


@pytest.mark.threads("only")  # the bare-metal guest has pages that it never needs again
@pytest.mark.parametrize("args", [[], ["--faults", "exit"]], ids=str)
def test_a_lazy_restore_lets_go_of_its_file_once_only_holes_are_left(vmm, tmp_path, args):
    path = saved(vmm, tmp_path, size=8, hot=1, keys=",wait=1")
    vm = vmm.restore(path, "--no-prefetch", *args)
    assert stats(vm)["absent_bytes"] and has_open(vm, path)
    ask(vm, "v")
    wait_until(lambda: not stats(vm)["absent_bytes"] and not has_open(vm, path), what="the end")
    assert stats(vm)["resident_bytes"] <= 10 * MIB
    ask(vm, "v")


@pytest.mark.lab
@pytest.mark.threads("only")
@pytest.mark.slow("lab")
def test_a_lazy_restore_is_finished_unless_it_is_meant_to_stay_small(vmm, tmp_path):
    """In the lab, which has memory to spare and no cgroup limit."""
    path = saved(vmm, tmp_path, size=16, hot=1, keys=",rest=50ms")
    small = [vmm.restore(path, *args) for args in (["--no-prefetch"], ["--aging", "1s"])]
    with host_setting(THP, "madvise", afterwards=re.search(r"\[(\w+)", Path(THP).read_text())[1]):
        vm = vmm.restore(path)
        wait_until(lambda: smaps_bytes(vm, "AnonHugePages") >= 16 * MIB, what="huge pages")
    wait_until(lambda: not has_open(vm, path), what="the file to be closed")
    assert not stats(vm)["absent_bytes"]
    ask(vm, "v")
    assert all(has_open(vm, path) and stats(vm)["absent_bytes"] for vm in small)


def test_a_limit_that_changes_during_a_precopy_arrives_and_so_does_a_pause(vmm, tmp_path):
    disk = blank_disk(tmp_path / "disk", 1)
    source = run_workload(vmm, "--disk", disk, size=8, hot=1, keys=",rest=5ms")
    target, limit = vmm.receive("--disk", disk), {"ops": {"size": 77, "refill_time": 1000}}

    def change(_):
        Api(source.api_sock).patch("/drives/disk0", drive_id="disk0", rate_limiter=limit)
        return True

    with Proxy(vmm.socket_path(), target.address) as proxy:
        proxy.traps += [Trap("PAGES", change), Trap("READY", lambda _: source.control("pause"))]
        report = outcome(start_migration(source, proxy.address, "--mode", "precopy"))
    assert report["status"] == "completed" and all(trap.sprung.is_set() for trap in proxy.traps)
    assert Api(target.api_sock).get("/vm/config")["drives"][0]["rate_limiter"]["ops"]["size"] == 77
    assert stats(target)["state"] == "paused"
