"""Saving and restoring memory, with a guest that notices any page that is not of its instant."""

import gzip
import os
import shutil
import stat
from pathlib import Path

import pytest

from harness import IN_LAB, migrate, wait_until
from harness.snapshots import (LOADS, MEMORY_OFFSET, MIB, SnapshotFile, ask, differing_pages,
                               flip_bit, start_workload)

BUSY = "size=24M,pattern=random"
HELD = "size=24M,hot=2M,wait=1"


def check(vmm, path, *args):
    with vmm.restore(path, *args) as clone:
        ask(clone, "v")


@pytest.mark.arm64
def test_a_live_snapshot_is_of_one_instant_under_every_load(vmm, tmp_path):
    path = tmp_path / "with spaces, é and %s.snap"
    vm = start_workload(vmm, "size=6M,pattern=random" if IN_LAB else BUSY, cpus=2)
    report = vm.json("snapshot", path)
    assert report["status"] == "completed" and report["live"]
    assert vm.stats()["state"] == "running"
    ask(vm, "v")
    vm.close()
    for load in LOADS:
        with vmm.restore(path, "--load", load) as clone:
            ask(clone, "p")
            ask(clone, "v")


@pytest.mark.parametrize("backend", ["anon", "memfd"])
@pytest.mark.threads
def test_a_guest_that_writes_all_along_is_saved_again_and_again(vmm, tmp_path, backend):
    vm = start_workload(vmm, BUSY + ",touch=line,overlap=1", "--memory-backend", backend, cpus=2)
    for number in range(4):
        base = ["--diff", tmp_path / str(number - 1)] if number else []
        assert vm.json("snapshot", tmp_path / str(number), *base)["live"]
    ask(vm, "v")
    vm.close()
    for number, load in enumerate(["lazy", "eager"] * 2):
        check(vmm, tmp_path / str(number), "--load", load, "--memory-backend", backend)


@pytest.mark.lab
def test_hugetlb_memory_is_saved_live_and_restored(vmm, tmp_path):
    backend, pool = ["--memory-backend", "hugetlb"], Path("/proc/sys/vm/nr_hugepages")
    before = pool.read_text()
    pool.write_text("16")
    try:
        with start_workload(vmm, "size=5M,hot=64K,rest=20ms", *backend, memory="16M") as vm:
            assert vm.json("snapshot", tmp_path / "base")["live"]
        with vmm.restore(tmp_path / "base", *backend) as clone:
            ask(clone, "p")
            assert clone.json("snapshot", tmp_path / "diff", "--diff", tmp_path / "base")["live"]
            ask(clone, "v")
        for load in ("lazy", "lazy", "eager"):  # the second has a record
            check(vmm, tmp_path / "diff", *backend, "--load", load)
    finally:
        pool.write_text(before)


@pytest.mark.parametrize("faults", ["single", "exit"])
def test_the_other_fault_modes_restore_and_save_again(vmm, tmp_path, faults):
    with start_workload(vmm, "size=24M,hot=2M", cpus=2) as vm:
        vm.control("snapshot", tmp_path / "first")
    with vmm.restore(tmp_path / "first", "--faults", faults) as clone:
        ask(clone, "p")
        clone.control("snapshot", tmp_path / "second")
        ask(clone, "v")
    check(vmm, tmp_path / "second")


def test_the_vm_stays_paused_or_running(vmm, tmp_path):
    vm = start_workload(vmm, BUSY)
    assert not vm.json("snapshot", tmp_path / "stopped", "--pause")["live"]
    assert vm.stats()["state"] == "running"
    vm.control("pause")
    vm.control("snapshot", tmp_path / "paused")
    assert vm.stats()["state"] == "paused"
    check(vmm, tmp_path / "stopped")
    check(vmm, tmp_path / "paused")

    clone = vmm.restore(tmp_path / "paused", "--paused")
    wait_until(lambda: clone.stats()["state"] == "paused")
    clone.control("snapshot", tmp_path / "unrun")
    check(vmm, tmp_path / "unrun")
    clone.control("resume")
    ask(clone, "v")


def test_a_snapshot_is_sparse_private_and_described(vmm, tmp_path):
    path = tmp_path / "snap"
    start_workload(vmm, "size=8M,wait=1", memory="5G", cpus=2).control("snapshot", path)
    info = vmm.json("inspect", path)
    assert (info["cpus"], info["memory_bytes"], info["base_id"]) == (2, 5120 * MIB, None)
    assert info["verified"] and 8 * MIB <= info["stored_bytes"] < 10 * MIB
    assert path.stat().st_blocks * 512 < 11 * MIB
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert info["id"] in vmm("inspect", path).stdout
    assert os.listdir(tmp_path) == ["snap"]


@pytest.mark.x86
def test_memory_on_both_sides_of_the_hole_survives(vmm, tmp_path):
    with start_workload(vmm, "base=3064M,size=16M", memory="3200M") as vm:
        vm.control("snapshot", tmp_path / "base")
        vm.control("snapshot", tmp_path / "one", "--diff", tmp_path / "base")
        ask(vm, "p")
        vm.control("snapshot", tmp_path / "two", "--diff", tmp_path / "one")
    for load in LOADS:
        check(vmm, tmp_path / "two", "--load", load)


def test_a_chain_of_diffs_is_small_and_equals_a_full_snapshot(vmm, tmp_path):
    chain = [tmp_path / name for name in "abcd"]
    vm = start_workload(vmm, "size=6M,hot=2M,wait=1", memory="16M")
    vm.control("snapshot", chain[0])
    for base, diff in zip(chain, chain[1:]):
        ask(vm, "p")
        if diff == chain[-1]:
            vm.control("pause")
        assert 2 * MIB <= vm.json("snapshot", diff, "--diff", base)["bytes"] < 3 * MIB
    vm.control("snapshot", tmp_path / "full")
    assert differing_pages(tmp_path / "full", chain) == []
    assert vmm.json("inspect", chain[1])["base_id"] == vmm.json("inspect", chain[0])["id"]
    for load in LOADS:
        check(vmm, chain[-1], "--load", load)


def test_any_snapshot_of_the_same_size_can_be_the_base(vmm, tmp_path):
    """The other guest has data where this one has zeros, which the diff must not inherit."""
    with start_workload(vmm, "size=48M,seed=1,wait=1") as other:
        other.control("snapshot", tmp_path / "other")
    vm = start_workload(vmm, HELD)
    vm.control("snapshot", tmp_path / "old")
    ask(vm, "p")
    vm.control("snapshot", tmp_path / "new", "--diff", tmp_path / "old")
    ask(vm, "p")
    vm.control("snapshot", tmp_path / "live", "--diff", tmp_path / "old")
    check(vmm, tmp_path / "live")
    vm.control("pause")
    vm.control("snapshot", tmp_path / "diff", "--diff", tmp_path / "other")
    vm.control("snapshot", tmp_path / "full")
    assert differing_pages(tmp_path / "full", [tmp_path / "other", tmp_path / "diff"]) == []
    for load in LOADS:
        with vmm.restore(tmp_path / "diff", "--load", load, "--paused") as clone:
            wait_until(lambda: clone.stats()["state"] == "paused")
            clone.control("snapshot", tmp_path / "again")
        again = SnapshotFile(tmp_path / "again")
        assert not any(again.table[again.pages // 2:])


@pytest.mark.parametrize("diff", [False, True], ids=["full", "diff"])
def test_untouched_pages_survive_five_lazy_generations(vmm, tmp_path, diff):
    vm = start_workload(vmm, "size=24M,hot=256K,rest=1ms")
    for number in range(5):
        path, previous = tmp_path / str(number), tmp_path / str(number - 1)
        vm.control("snapshot", path, *(["--diff", previous] if diff and number else []))
        if number:
            assert vm.stats()["resident_bytes"] < 12 * MIB
        vm.close()
        if number and not diff:
            previous.unlink()
        vm = vmm.restore(path)
        ask(vm, "p")
    ask(vm, "v")


@pytest.mark.parametrize("cycles", [6, pytest.param(100, marks=pytest.mark.soak)])
def test_every_cpu_wakes_from_a_sleep_that_a_snapshot_cut_in_two(vmm, tmp_path, cycles):
    vm = vmm.run("--builtin", "idle,tick=5ms", "--cpus", 3, "--memory", "16M")
    latest = (0, 0)
    for number in range(cycles):
        for _ in range(3):
            tick = tuple(map(int, vm.expect(r"tick n=(\d+) ms=(\d+)\n").groups()))
            assert tick[0] > latest[0] and tick[1] >= latest[1]
            latest = tick
        vm.control("snapshot", tmp_path / "snap")
        vm.close()
        vm = vmm.restore(tmp_path / "snap", "--load", LOADS[number % 3])


def test_an_idle_lazy_guest_stays_small(vmm, tmp_path):
    with start_workload(vmm, "size=100M,wait=1", memory="128M") as vm:
        vm.control("snapshot", tmp_path / "snap")
    for _ in range(2):
        with vmm.restore(tmp_path / "snap") as clone:
            ask(clone, "c")
            assert clone.stats()["resident_bytes"] < 4 * MIB


def test_mapped_clones_share_a_file_and_never_change_it(vmm, tmp_path):
    path = tmp_path / "snap"
    with start_workload(vmm, HELD) as vm:
        vm.control("snapshot", path)
    clones = [vmm.restore(path, "--load", "map") for _ in range(3)]
    for passes, clone in enumerate(clones, 1):
        for _ in range(passes):
            ask(clone, "p")
    for clone in clones:
        ask(clone, "v")
        with open(f"/proc/{clone.pid}/smaps_rollup") as rollup:
            kib = {line.split(":")[0]: int(line.split()[1]) for line in list(rollup)[1:]}
        assert kib["Rss"] > 24 * 1024 and kib["Anonymous"] < 12 * 1024
    assert vmm.json("inspect", path)["verified"]

    assert "paused for the whole write" in clones[0].control("snapshot", tmp_path / "next").stdout
    clones[0].expect_stderr("pauses for the whole snapshot")
    check(vmm, tmp_path / "next")


@pytest.mark.parametrize("load", ["lazy", "map"])
def test_a_restored_guest_can_replace_and_outlive_its_snapshot(vmm, tmp_path, load):
    path = tmp_path / "snap"
    with start_workload(vmm, HELD) as vm:
        vm.control("snapshot", path)
    clone = vmm.restore(path, "--load", load)
    ask(clone, "p")
    clone.control("snapshot", path)
    check(vmm, path)
    path.unlink()
    ask(clone, "v")


def test_a_chain_can_be_moved_linked_and_gzipped(vmm, tmp_path):
    before, after = tmp_path / "before", tmp_path / "after"
    before.mkdir()
    with start_workload(vmm, "size=1M,wait=1", memory="16M") as vm:
        vm.control("snapshot", "base", cwd=before)
        ask(vm, "p")
        vm.control("snapshot", "diff", "--diff", "base", cwd=before)
        vm.control("snapshot", tmp_path / "far", "--diff", before / "diff")
    check(vmm, tmp_path / "far")
    before.rename(after)
    (tmp_path / "link").symlink_to(after / "diff")
    check(vmm, tmp_path / "link")
    (after / "diff.gz").write_bytes(gzip.compress((after / "diff").read_bytes(), 1))
    (after / "base.gz").write_bytes(gzip.compress((after / "base").read_bytes(), 1))
    (after / "base").unlink()
    for load in LOADS:
        check(vmm, after / "diff.gz", "--load", load)


def test_memory_can_be_a_flat_file_of_its_own(vmm, tmp_path):
    state, memory = tmp_path / "state", tmp_path / "memory"
    with start_workload(vmm, BUSY) as vm:
        vm.control("snapshot", state, "--memory-file", memory)
    assert memory.stat().st_size == 64 * MIB and state.stat().st_size < MIB
    for load in LOADS:
        check(vmm, state, "--memory-file", memory, "--load", load)
    assert "--memory-file" in vmm("restore", state, check=False).stderr
    assert vmm.json("inspect", state, "--memory-file", memory)["verified"]
    assert not vmm.json("inspect", state)["verified"]
    flip_bit(memory, 16 * MIB)
    for verb, *args in (["inspect"], ["restore", "--load", "eager"]):
        assert "checksum" in vmm(verb, state, "--memory-file", memory, *args, check=False).stderr


def test_the_working_set_is_recorded_and_then_fetched_ahead(vmm, tmp_path):
    path = tmp_path / "snap"
    with start_workload(vmm, "size=100M,hot=4M,pattern=random,wait=1", memory="128M") as vm:
        vm.control("snapshot", path)
    with vmm.restore(path, "--no-prefetch") as clone:
        ask(clone, "p")
    assert vmm.json("inspect", path)["prefetch_bytes"] == 0
    with vmm.restore(path) as clone:
        ask(clone, "p")
    recorded = vmm.json("inspect", path)["prefetch_bytes"]
    assert 4 * MIB <= recorded < 8 * MIB

    clone = vmm.restore(path)
    ask(clone, "c")
    wait_until(lambda: clone.stats()["resident_bytes"] >= 4 * MIB)
    ask(clone, "p")
    assert clone.stats()["resident_bytes"] < 10 * MIB
    ask(clone, "v")


def test_a_bad_record_is_harmless(vmm, tmp_path):
    path, record = tmp_path / "snap", tmp_path / "snap.prefetch"
    with start_workload(vmm, HELD) as vm:
        vm.control("snapshot", path)
        check(vmm, path)
        shutil.copy(record, tmp_path / "stale")
        vm.control("snapshot", path)
    assert vmm.json("inspect", path)["prefetch_bytes"] == 0
    precious = tmp_path / "precious"
    precious.write_text("keep")
    for spoil in (lambda: shutil.copy(tmp_path / "stale", record), record.touch,
                  lambda: record.write_bytes(b"\xff" * 9999), lambda: os.mkfifo(record),
                  lambda: record.symlink_to(precious), record.mkdir):
        record.unlink(missing_ok=True)
        spoil()
        with vmm.restore(path) as clone:
            ask(clone, "v")
            assert clone.stderr == ""
    assert precious.read_text() == "keep"


def test_a_damaged_page_that_only_the_record_names_does_not_end_the_guest(vmm, tmp_path):
    path = tmp_path / "snap"
    with start_workload(vmm, "size=8M,wait=1") as vm:
        vm.control("snapshot", path)
    check(vmm, path)
    flip_bit(path, MEMORY_OFFSET + 8 * MIB)
    clone = vmm.restore(path)
    clone.expect_stderr("prefetch has stopped.*damaged")
    ask(clone, "c")


@pytest.mark.parametrize("load,mode", [("lazy", "postcopy"), ("lazy", "precopy"),
                                       ("map", "postcopy")])
def test_a_restored_guest_migrates_at_once_and_is_saved_there(vmm, tmp_path, load, mode):
    with start_workload(vmm, "size=24M,hot=1M,rest=1ms") as vm:
        vm.control("snapshot", tmp_path / "base")
    clone = vmm.restore(tmp_path / "base", "--load", load)
    ask(clone, "c")
    target, _ = migrate(clone, mode=mode)
    report = target.json("snapshot", tmp_path / "diff", "--diff", tmp_path / "base")
    assert report["bytes"] < 2 * MIB
    ask(target, "v")
    check(vmm, tmp_path / "diff")


@pytest.mark.soak
@pytest.mark.parametrize("backend", ["anon", "memfd"])
def test_a_hundred_generations_of_a_busy_guest(vmm, tmp_path, backend):
    vm = start_workload(vmm, "size=48M,hot=8M,pattern=random,overlap=1", cpus=4)
    for number in range(100):
        base = ["--diff", tmp_path / str(number - 1)] if number % 10 else []
        vm.control("snapshot", tmp_path / str(number), *base)
        if number % 2:
            vm.close()
            vm = vmm.restore(tmp_path / str(number), "--memory-backend", backend)
            ask(vm, "c")
    ask(vm, "v")
