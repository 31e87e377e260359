"""--reclaim auto: memory goes when it is needed, and when the guest is idle."""

import pytest

from harness import wait_until
from harness.aging import CGROUPS, MIB, ask, await_passes, counters, run_workload, stats
from harness.api import Api


def test_with_memory_to_spare_only_an_idle_guest_shrinks(vmm, tmp_path):
    options = ["--reclaim", "auto", "--cold-store", tmp_path]
    busy = run_workload(vmm, *options, size=16, hot=1, keys=",cluster=1")
    idle = run_workload(vmm, *options, size=16, hot=1, keys=",wait=1")
    wait_until(lambda: stats(idle)["resident_bytes"] <= MIB, what="the idle guest to shrink")
    await_passes(busy, 2)
    now = stats(busy)
    assert now["evicted_bytes"] == 0 and now["resident_bytes"] >= 16 * MIB
    assert now["working_set_bytes"] <= 5 * MIB
    ask(idle, "v")


@pytest.mark.lab
def test_the_monitor_with_the_coldest_memory_gives_first(vmm):
    (CGROUPS / "cgroup.subtree_control").write_text("+memory")
    shared = CGROUPS / "neighbours"
    shared.mkdir()
    enter = ["sh", "-c", f'echo 0 >{shared}/cgroup.procs && exec "$@"', "sh"]
    # The lab's own temporary folder is in memory.
    options = ["--reclaim", "auto", "--cold-store", "/var/tmp"]
    older, younger = (run_workload(vmm, *options, size=24, hot=2, keys=",cluster=1,touch=line",
                                   prefix=enter) for _ in range(2))
    wait_until(lambda: (stats(older)["working_set_bytes"] or 24 * MIB) < 5 * MIB)
    await_passes(older, 8)
    assert stats(older)["evicted_bytes"] == stats(younger)["evicted_bytes"] == 0

    # Checking makes all its pages young, and pausing keeps the ages as they are.
    ask(younger, "v")
    for vm in (younger, older):
        Api(vm.api_sock).patch("/vm", state="Paused")
    cache = counters(shared / "memory.stat")
    used = (int((shared / "memory.current").read_text()) - cache["active_file"] -
            cache["inactive_file"])
    # A pressure of about 0.7, which takes pages of 3 s.
    (shared / "memory.max").write_text(str(int(used / 0.941)))
    wait_until(lambda: stats(older)["evicted_bytes"], what="eviction")
    assert stats(younger)["evicted_bytes"] == 0
    assert stats(older)["evicted_bytes"] <= 12 * MIB, "it gave more than was needed"
    (shared / "memory.max").write_text("max")
    for vm in (older, younger):
        vm.control("resume")
        ask(vm, "v")
        vm.send("q")
        assert vm.wait() == 0
    shared.rmdir()


@pytest.mark.parametrize("args, status, words", [
    (["--reclaim", "auto", "--kernel-aging"], 1, "the kernel reclaims by need already"),
    (["--reclaim", "30s"], 2, "auto"),
])
def test_what_cannot_work_is_refused(vmm, args, status, words):
    done = vmm("run", "--builtin", "hello", *args, check=False)
    assert done.returncode == status and words in done.stderr
