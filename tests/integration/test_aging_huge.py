"""Aging at two sizes: huge pages stay huge unless their memory is wanted."""

import pytest

from harness import wait_until
from harness.aging import MIB, ask, cgroup_of, run_workload, settle, stats
from harness.kernel import RELEASE
from harness.skips import cannot_age_huge_pages

HUGE = 2 * MIB


@pytest.fixture(autouse=True)
def _huge_pages():
    if cannot_age_huge_pages():
        pytest.skip("this kernel cannot age huge pages")


def everywhere(test):
    """Natively and in the stable lab pages are moved aside, and in the latest they have RWP."""
    return pytest.mark.parametrize("where", [
        "here", pytest.param("lab", marks=[pytest.mark.lab, pytest.mark.lab_latest])])(test)


def await_huge(vm, size_bytes):
    wait_until(lambda: stats(vm)["huge_bytes"] >= size_bytes, what="huge pages")


@everywhere
def test_a_look_inside_gives_the_huge_pages_back(vmm, where):
    vm = run_workload(vmm, "--aging", "200ms", size=8, hot=1, keys=",rest=10ms")
    settle(vm, "working_set_bytes", 0.95 * MIB, 1.15 * MIB)
    await_huge(vm, 8 * MIB)
    now = stats(vm)
    assert now["evicted_bytes"] == 0 and now["vcpus"][0]["signal_exits"] <= 1
    ask(vm, "v")


def test_a_sample_stands_for_the_rest(vmm):
    vm = run_workload(vmm, "--aging", "500ms", size=192, hot=12, keys=",touch=line,rest=1ms")
    await_huge(vm, 190 * MIB)
    least = []

    def measured():
        now = stats(vm)
        least.append(now["huge_bytes"])
        return abs((now["working_set_bytes"] or 0) / (12 * MIB) - 1) < 0.05

    wait_until(measured)
    assert 128 * MIB <= min(least) < 190 * MIB
    # Huge pages that have had no look are drawn as wholly hot.
    assert sum(cell["hot_bytes"] for cell in vm.json("heat")["cells"]) > 96 * MIB


@everywhere
def test_idle_huge_pages_leave_and_hot_ones_stay_whole(vmm, tmp_path, where):
    vm = run_workload(vmm, "--reclaim-after", "1s", "--cold-store", tmp_path, size=12, hot=2,
                      keys=",cluster=1,touch=line,rest=10ms")
    settle(vm, "evicted_bytes", 10 * MIB)
    now = settle(vm, "huge_bytes", HUGE)
    assert now["resident_bytes"] <= 2 * HUGE and now["working_set_bytes"] <= 1.1 * HUGE
    ask(vm, "v")


def test_a_region_that_is_hot_again_is_huge_again(vmm, tmp_path):
    vm = run_workload(vmm, "--aging", "100ms", "--cold-store", tmp_path, size=8, hot=8,
                      keys=",wait=1")
    settle(vm, "working_set_bytes", 0, MIB)
    vm.control("reclaim")
    assert stats(vm)["evicted_bytes"] >= 8 * MIB and stats(vm)["huge_bytes"] <= HUGE
    vm.send("g")
    await_huge(vm, 8 * MIB)
    assert 4 <= stats(vm)["refaults"] <= 64, "what left together did not come back together"
    ask(vm, "v")


def test_the_working_set_says_how_old_it_is(vmm):
    vm = run_workload(vmm, "--aging", "100ms", size=4, hot=1)
    settle(vm, "working_set_bytes", 0.9 * MIB, 1.2 * MIB)
    vm.control("pause")
    passes = stats(vm)["aging_passes"]
    wait_until(lambda: stats(vm)["working_set_age_ms"] >= 700)
    assert stats(vm)["aging_passes"] <= passes + 1
    assert "measured up to" in vm.control("stats").stdout
    vm.control("resume")
    ask(vm, "h")
    wait_until(lambda: stats(vm)["working_set_age_ms"] < 700)
    assert run_workload(vmm, size=2, hot=1).stats()["working_set_age_ms"] is None


@pytest.mark.lab
def test_the_kernel_ages_huge_pages(vmm):
    vm = run_workload(vmm, "--kernel-aging", "--aging", "300ms", size=16, hot=2,
                      keys=",cluster=1,touch=line,rest=10ms")
    assert settle(vm, "working_set_bytes", HUGE, 8 * MIB)["huge_bytes"] >= 16 * MIB
    assert cgroup_of(vm.pid).name == f"libvmm-{vm.pid}"


@pytest.mark.lab
@pytest.mark.lab_latest
def test_stress_sees_whether_the_kernel_ages_under_the_mmu_lock(vmm):
    run = vmm.json("stress", "--aging", "--method", "kernel", "-v", 1, "-b", "8M", "--duration",
                   "200ms", "--period", "50ms")
    assert (run["mmu_lock_takes_per_pass"] > 0) == (RELEASE < (6, 15))
    assert run["mmu_lock_waits_per_sec"] >= 0 and run["mmu_lock_wait_ns_per_sec"] >= 0
