"""Aging page by page, the cold store, and what they show to people."""

import functools
import os
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from harness import aging, migrate, wait_until
from harness.aging import MIB, RAM_MIB, ask, await_passes, settle, stats
from harness.api import Api

# The guest's own code, stacks and page tables.
OVERHEAD = MIB // 2

run_workload = functools.partial(aging.run_workload, size=12, hot=4)


def settle_on_hot_set(vm, hot=4 * MIB):
    return settle(vm, "working_set_bytes", 0.95 * hot, 1.05 * hot)


def store_files(vm, folder):
    return [fd for fd in Path(f"/proc/{vm.pid}/fd").iterdir()
            if os.path.realpath(fd).startswith(f"{folder}/")]


def evicted_guest(vmm, folder, *args):
    """A held guest whose data is all in the cold store."""
    vm = run_workload(vmm, "--aging", "1h", "--cold-store", folder, *args, size=6, hot=1)
    ask(vm, "p")
    ask(vm, "h")
    assert vm.json("reclaim", "1G")["reclaimed_bytes"] >= 6 * MIB
    return vm


@pytest.mark.outside
def test_settling_takes_more_than_lucky_samples(monkeypatch):
    passes_and_sizes = [(1, 5), (1, 5), (1, 5), (1, 5), (2, 5), (3, 9), (4, 5), (5, None), (6, 5),
                        (7, 5), (8, 5), (9, 5), (10, 5)]
    samples = ({"aging_passes": number, "size": size} for number, size in passes_and_sizes)
    monkeypatch.setattr(aging, "stats", lambda _: next(samples))
    assert settle(None, "size", 4, 6)["aging_passes"] == 9


def test_nothing_is_aged_unless_asked(vmm):
    vm = run_workload(vmm, size=4, hot=1)
    assert vm.stats()["working_set_bytes"] is None
    for verb in ("heat", "reclaim"):
        done = vm.control(verb, check=False)
        assert done.returncode == 1 and "--reclaim-after" in done.stderr


def check_idle_memory_leaves(vmm, folder, *args):
    vm = run_workload(vmm, "--reclaim-after", "400ms", "--cold-store", folder, *args)
    settle(vm, "evicted_bytes", 7.5 * MIB)
    settle(vm, "resident_bytes", 0, 4 * MIB + OVERHEAD)
    settle_on_hot_set(vm)
    assert ask(vm, "v")["pages"] == 12 * MIB // os.sysconf("SC_PAGESIZE")
    assert stats(vm)["refaults"] > 0
    vm.send("q")
    assert vm.wait() == 0 and not vm.stderr


@pytest.mark.arm64
def test_idle_memory_leaves_and_comes_back(vmm, tmp_path):
    check_idle_memory_leaves(vmm, tmp_path, "--cpus", 2)


@pytest.mark.lab
@pytest.mark.lab_latest
def test_idle_memory_leaves_under_nested_paging(vmm, tmp_path):
    check_idle_memory_leaves(vmm, tmp_path)


def test_aging_alone_evicts_nothing_and_follows_the_guest(vmm):
    vm = run_workload(vmm, "--aging", "100ms")
    settle_on_hot_set(vm)
    ask(vm, "h")
    now = settle(vm, "working_set_bytes", 0, MIB // 4)
    assert now["evicted_bytes"] == 0 and now["resident_bytes"] >= 12 * MIB
    vm.send("g")
    settle_on_hot_set(vm)


def test_a_paused_guest_keeps_its_heat(vmm):
    vm = run_workload(vmm, "--aging", "100ms")
    settle_on_hot_set(vm)
    vm.control("pause")
    passes = stats(vm)["aging_passes"]
    await_passes(run_workload(vmm, "--aging", "100ms", size=2, hot=1, keys=",wait=1"), 5)
    assert stats(vm)["aging_passes"] <= passes + 1
    vm.control("resume")
    await_passes(vm, 3)


def test_reclaim_takes_the_coldest_first(vmm, tmp_path):
    vm = run_workload(vmm, "--aging", "200ms", "--cold-store", tmp_path)
    settle_on_hot_set(vm)
    assert vm.json("reclaim", "3M")["reclaimed_bytes"] == 3 * MIB
    ask(vm, "p")
    ask(vm, "p")
    now = stats(vm)
    # Of the guest's own huge page, most is zeros, which are dropped and not evicted.
    assert now["resident_bytes"] <= 11.2 * MIB and now["evicted_bytes"] and now["refaults"] < 20
    assert vm.json("reclaim")["reclaimed_bytes"] >= 4.75 * MIB
    ask(vm, "v")


@pytest.mark.threads
def test_writes_that_race_eviction_survive(vmm, tmp_path):
    vm = run_workload(vmm, "--cpus", 2, "--aging", "5ms", "--cold-store", tmp_path, size=2, hot=1)

    def raced():
        Api(vm.api_sock).put("/reclaim", bytes=1 << 30)
        return stats(vm)["refaults"] >= 2000

    wait_until(raced)
    ask(vm, "v")


def test_a_guest_gets_on_however_often_its_memory_is_reclaimed(vmm, tmp_path):
    vm = run_workload(vmm, "--aging", "1h", "--cold-store", tmp_path, size=4, hot=4)
    api = Api(vm.api_sock)

    def reclaim():
        return api.put("/reclaim", bytes=1 << 30)["reclaimed_bytes"]

    def spared():
        ask(vm, "p")
        return not reclaim()

    assert reclaim() >= 4 * MIB
    wait_until(spared, what="a request that leaves the working set alone")
    wait_until(reclaim, what="the respite to end")
    ask(vm, "v")
    vm.control("pause")
    assert reclaim() >= 4 * MIB


def test_eviction_backs_off_when_pages_come_back(vmm, tmp_path):
    vm = run_workload(vmm, "--reclaim-after", "40ms", "--cold-store", tmp_path, "--verbose",
                      size=8, hot=2, keys=",rest=300ms")
    vm.expect_stderr("pages must now be idle for 80 ms")
    vm.expect_stderr("pages must now be idle for 160 ms")
    ask(vm, "v")


def test_a_full_store_stops_eviction_and_loses_nothing(vmm, tmp_path):
    vm = run_workload(vmm, "--reclaim-after", "200ms", "--cold-store", tmp_path,
                      "--cold-store-limit", "2M")
    vm.expect_stderr("eviction has stopped: the cold store is full")
    now = settle_on_hot_set(vm)
    assert now["cold_store_bytes"] <= 2 * MIB and now["resident_bytes"] >= 9.5 * MIB
    done = vm.control("reclaim", "16M", check=False)
    assert done.returncode == 1 and "the cold store is full" in done.stderr
    ask(vm, "v")


def test_the_store_is_private_and_gives_its_space_back(vmm, tmp_path):
    folder = tmp_path / "cold, and spaced"
    folder.mkdir()
    vm = evicted_guest(vmm, folder)
    (file,) = store_files(vm, folder)
    assert not list(folder.iterdir()) and file.stat().st_mode & 0o777 == 0o600
    assert file.stat().st_blocks * 512 >= 6 * MIB
    ask(vm, "v")
    vm.control("reclaim", "4K")
    assert file.stat().st_blocks * 512 <= OVERHEAD


@pytest.mark.arm64
def test_a_damaged_store_ends_the_guest_rather_than_deceive_it(vmm, tmp_path):
    vm = evicted_guest(vmm, tmp_path)
    with store_files(vm, tmp_path)[0].open("r+b") as file:
        file.seek(3 * MIB)
        file.write(b"damage" * 1000)
    vm.send("v")
    assert vm.wait() == 1 and "damaged in the cold store" in vm.stderr
    assert "bad gpa" not in vm.stdout


@pytest.mark.parametrize("args, words", [
    (["--reclaim-after", "1s", "--cold-store", "missing"], "choose a writable folder"),
    (["--reclaim-after", "1s", "--memory-backend", "hugetlb"], "hugetlb memory cannot be aged"),
    (["--kernel-aging", "--cold-store", "."], "not to a cold store"),
    (["--aging", "1000h"], "30 days at most"),
])
def test_what_cannot_work_is_refused(vmm, tmp_path, args, words):
    done = vmm("run", "--builtin", "hello", *args, check=False, cwd=tmp_path)
    assert done.returncode == 1 and words in done.stderr and not done.stdout


def test_aging_outlives_dropped_privileges(vmm, tmp_path):
    if os.geteuid():
        pytest.skip("--user needs root")
    vm = run_workload(vmm, "--reclaim-after", "200ms", "--cold-store", tmp_path, "--user", "nobody",
                      size=8, hot=1)
    wait_until(lambda: vm.stderr or stats(vm)["evicted_bytes"] >= 6 * MIB)
    assert not vm.stderr
    ask(vm, "v")


def test_a_snapshot_leaves_evicted_pages_where_they_are(vmm, tmp_path):
    vm = evicted_guest(vmm, tmp_path)
    vm.control("snapshot", tmp_path / "snapshot")
    assert stats(vm)["resident_bytes"] <= OVERHEAD
    ask(vm, "v")
    ask(vmm.restore(tmp_path / "snapshot"), "v")


@pytest.mark.parametrize("mode", ["postcopy", "precopy", "auto"])
def test_evicted_pages_migrate(vmm, tmp_path, mode):
    source = evicted_guest(vmm, tmp_path)
    target, _ = migrate(source, mode=mode,
                        receive=["--reclaim-after", "200ms", "--cold-store", tmp_path])
    settle(target, "evicted_bytes", 5.8 * MIB)
    ask(target, "v")


def test_a_snapshot_carries_the_hot_set(vmm, tmp_path):
    vm = run_workload(vmm, "--aging", "200ms")

    def paused_on_the_hot_set():
        vm.control("resume")
        settle_on_hot_set(vm)
        vm.control("pause")
        return abs(stats(vm)["working_set_bytes"] - 4 * MIB) < MIB // 4

    wait_until(paused_on_the_hot_set)
    vm.control("snapshot", tmp_path / "snapshot")
    record = vmm.json("inspect", tmp_path / "snapshot")["prefetch_bytes"]
    assert record == stats(vm)["working_set_bytes"]


@pytest.mark.parametrize("faults", ["per-vcpu", "exit"])
def test_a_lazily_restored_guest_is_aged_and_evicted(vmm, tmp_path, faults):
    source = run_workload(vmm, size=6, hot=2)
    ask(source, "h")
    source.control("snapshot", tmp_path / "snapshot")
    vm = vmm.restore(tmp_path / "snapshot", "--faults", faults, "--reclaim-after", "200ms",
                     "--cold-store", tmp_path)
    ask(vm, "p")
    ask(vm, "p")
    settle(vm, "evicted_bytes", 2 * MIB)
    ask(vm, "v")


def test_heat_top_and_metrics_agree(vmm, tmp_path):
    vm = vmm.spawn("run", "--name", "warm", "--memory", "64M", "--aging", "1h", "--cold-store",
                   tmp_path, "--builtin", f"memory,base={RAM_MIB + 16}M,size=16M,wait=1")
    vm.expect("^ready ")
    wait_until(lambda: vmm.json("stats", "warm")["aging_passes"])
    vmm("pause", "warm")
    vmm("reclaim", "warm", "1G")
    now = vmm.json("stats", "warm")

    cells = vmm.json("heat", "warm", "--cells", 4)["cells"]
    assert cells[1]["evicted_bytes"] == cells[3]["unused_bytes"] == 16 * MIB
    assert sum(cell["evicted_bytes"] for cell in cells) == now["evicted_bytes"]
    assert vmm("heat", "warm").stdout.count("e" * 64) == 4
    vmm("heat", "warm", "--svg", tmp_path / "heat.svg")
    assert len(ElementTree.parse(tmp_path / "heat.svg").getroot()) > 4096

    (row,) = vmm.json("top", "--interval", "10ms")["vms"]
    assert (row["name"], row["evicted_bytes"]) == ("warm", now["evicted_bytes"])
    (socket,) = vmm.folder.rglob("warm*")
    text = Api(socket).get("/metrics")
    assert re.search(rf"^vmm_evicted_bytes\S* {now['evicted_bytes']}$", text, re.MULTILINE)
