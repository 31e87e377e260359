"""Jobs under a memory limit: the guest always lives. Cgroups need the lab."""

import shutil
import tempfile
from pathlib import Path

import pytest

from harness import migrate
from harness.aging import CGROUPS, MIB, ask, cgroup_of, host_setting, run_workload, stats

pytestmark = pytest.mark.lab

# The lab's own temporary folder is in memory.
DISK = "/var/tmp"
HALF = ["--memory-limit", "32M", "--reclaim-after", "2s", "--cold-store", DISK]


@pytest.fixture
def on_disk():
    yield (folder := Path(tempfile.mkdtemp(dir=DISK)))
    shutil.rmtree(folder)


def assert_held_to_its_limit(vm):
    cgroup = cgroup_of(vm.pid)
    assert int((cgroup / "memory.max").read_text()) == 32 * MIB
    assert "oom 0\n" in (cgroup / "memory.events").read_text()
    assert stats(vm)["evicted_bytes"] > 24 * MIB


def twice_its_limit(vmm, keys):
    vm = vmm.run("--builtin", f"memory,touch=line,{keys}", "--memory", "64M", *HALF)
    vm.expect("^ready ")
    return vm


@pytest.mark.timeout(900)
@pytest.mark.parametrize("keys, modes", [
    ("access=read", ["postcopy"]),
    ("access=read", ["precopy", "auto"]),
    ("access=write", ["auto", "postcopy"]),
], ids=str)
@pytest.mark.slow
def test_a_busy_guest_twice_its_limit_is_saved_restored_and_moved(vmm, on_disk, keys, modes):
    assert not Path("/proc/swaps").read_text().count("/")
    with twice_its_limit(vmm, keys) as vm:
        assert vm.json("snapshot", on_disk / "snapshot")["live"]
        assert ask(vm, "c")["pages"]
        assert_held_to_its_limit(vm)
    vm = vmm.restore(on_disk / "snapshot", "--load", "eager", *HALF)
    ask(vm, "c")
    assert_held_to_its_limit(vm)
    for mode in modes:
        vm, _ = migrate(vm, mode=mode, receive=HALF)
        assert_held_to_its_limit(vm)
    ask(vm, "v")


@pytest.mark.parametrize("args", [[], pytest.param(HALF[2:], marks=pytest.mark.slow)],
                         ids=["alone", "evicting"])
def test_a_job_that_has_no_room_fails_and_the_guest_lives(vmm, tmp_path, on_disk, args):
    limit = ["--memory-limit", "32M"]
    vm = run_workload(vmm, *limit, *args, size=40 if args else 18, hot=1, keys=",rest=10ms")
    for pause in ([], ["--pause"]):
        done = vm.control("snapshot", tmp_path / "in memory", *pause, check=False)
        assert done.returncode == 1 and "no room under the memory limit of 32 MiB" in done.stderr
    vm.control("snapshot", on_disk / "snapshot")
    done = vmm("restore", on_disk / "snapshot", "--load", "eager", "--memory-limit", "16M",
               check=False)
    assert done.returncode == 1 and "no room under the memory limit of 16 MiB" in done.stderr
    # What it has run under is enough to receive it.
    ask(migrate(vm, mode="auto", receive=[*limit, *args])[0], "v")


def test_holes_in_hugetlb_memory_are_read_without_being_allocated(vmm, tmp_path):
    (CGROUPS / "cgroup.subtree_control").write_text("+hugetlb")
    (cgroup := CGROUPS / "huge").mkdir()
    (cgroup / "hugetlb.2MB.max").write_text(str(16 * MIB))
    enter = ["sh", "-c", f'echo 0 >{cgroup}/cgroup.procs && exec "$@"', "sh"]
    with host_setting("/proc/sys/vm/nr_hugepages", "16", afterwards="0"):
        vm = vmm.run("--builtin", "memory,size=4M,rest=10ms", "--memory", "32M",
                     "--memory-backend", "hugetlb", prefix=enter)
        vm.expect("^ready ")
        used = (cgroup / "hugetlb.2MB.current").read_text()
        for args in ([], ["--pause"]):
            vm.control("snapshot", tmp_path / "snapshot", *args)
        assert (cgroup / "hugetlb.2MB.current").read_text() == used
        ask(migrate(vm)[0], "v")
    ask(vmm.restore(tmp_path / "snapshot"), "v")
    cgroup.rmdir()
