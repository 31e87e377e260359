"""vmm stress: every arrangement of the pager serves real vCPUs the right pages."""

import os
import resource
from pathlib import Path
from xml.etree import ElementTree

import pytest

from harness.kernel import NO_EXITS, has_exits

PAGE = resource.getpagesize()
SIZE = 4 << 20
PAGES = SIZE // PAGE
CPU = min(os.sched_getaffinity(0))


def stress(vmm, flags):
    result = vmm.json("stress", "-b", SIZE, *flags.split())
    assert result["bad_pages"] == 0
    return result


@pytest.mark.parametrize("memory", [
    "-u MISSING -s anonymous", "-u MISSING -s anonymous_thp", "-u MISSING -s shmem",
    "-u MINOR -s shmem"])
@pytest.mark.parametrize("faults, queues", [
    ("-a", 1), ("-a -r 3", 1), ("", 2), ("--queues 3", 3), ("--faults exit", 2)])
def test_without_prefetch_each_page_is_one_fault(vmm, memory, faults, queues):
    result = stress(vmm, f"-v 2 {memory} {faults}")
    assert (result["vcpus"], result["queues"]) == (2, queues)
    assert result["pages"] == result["installed_pages"] == 2 * PAGES
    assert result["faults"] >= 2 * PAGES
    assert result["handovers"] == (0 if "exit" in faults else result["faults"])
    assert result["pages_per_sec"] == pytest.approx(result["pages"] / result["seconds"], rel=0.01)
    assert 0 < result["fault_p50_us"] <= result["fault_p99_us"]
    assert 0 < result["stall_p50_us"] <= result["stall_p99_us"]
    assert result["system_calls_per_fault"] > 0


@pytest.mark.arm64
@pytest.mark.parametrize("faults", ["single", "per-vcpu", "exit"])
def test_overlapping_vcpus_install_each_page_once(vmm, faults):
    if faults == "exit" and not has_exits(vmm):
        done = vmm("stress", "-b", SIZE, "--faults", faults, check=False)
        assert done.returncode == 1 and NO_EXITS in done.stderr
        return
    result = stress(vmm, f"-v 4 -o -u MISSING --pattern random --faults {faults}")
    assert result["pages"] == result["installed_pages"] == PAGES


@pytest.mark.parametrize("faults", ["per-vcpu", "exit"])
@pytest.mark.parametrize("memory", ["-s anonymous", "-s anonymous_thp", "-u MINOR -s shmem"])
@pytest.mark.parametrize("pattern", ["sequential", "random"])
def test_prefetch_saves_most_faults(vmm, pattern, memory, faults):
    result = stress(vmm, f"-v 2 --prefetch auto --pattern {pattern} {memory} --faults {faults}")
    assert result["pages"] == 2 * PAGES
    assert result["faults"] < result["pages"] / 4


def test_prefetch_stays_narrow_for_sparse_access(vmm):
    result = stress(vmm, f"-b {64 * 512 * PAGE} --stride {512 * PAGE}")
    assert result["pages"] == 64
    assert result["installed_pages"] <= 4 * result["pages"]


def test_the_delay_is_in_every_fault(vmm):
    result = stress(vmm, f"-b {20 * PAGE} -u MISSING -d 2000")
    assert result["fault_p50_us"] >= 1900
    assert result["seconds"] >= 20 * 0.002


def test_many_pinned_vcpus(vmm):
    result = stress(vmm, f"-v 64 -b {16 * PAGE} -u MISSING -c {CPU}")
    assert result["pages"] == 64 * 16


def test_pinned_queues_follow_the_vcpus_ranges(vmm):
    result = stress(vmm, f"-v 3 -c {CPU}")
    assert result["pages"] == result["installed_pages"] == 3 * PAGES


def test_a_sweep_gives_a_table_json_and_a_plot(vmm, tmp_path):
    plot = tmp_path / "a <plot>.svg"
    flags = ("stress", "--sweep", "-v", 3, "-b", "256K", "-u", "MISSING")
    runs = vmm.json(*flags, "--plot", plot)["runs"]
    assert {(run["arrangement"], run["vcpus"], run["queues"], run["readers"]) for run in runs} == {
        *(("single", n, 1, 1) for n in (1, 2, 3)), *(("readers", n, 1, n) for n in (1, 2, 3)),
        *((name, n, n, 1) for n in (1, 2, 3) for name in ("per-vcpu", "exit")),
        *(("queues", 3, n, 1) for n in (1, 2, 3))}
    assert all(run["bad_pages"] == 0 and run["pages_per_sec"] > 0 for run in runs)

    points = ElementTree.parse(plot).findall(".//{*}circle/{*}title")
    assert len(points) >= len(runs)
    assert len(vmm(*flags).stdout.splitlines()) > len(runs)


def check_aging(runs, methods):
    assert [(run["method"], run["vcpus"]) for run in runs] == [
        (method, vcpus) for method in methods for vcpus in (1, 2)]
    for run in runs:
        assert run["bad_pages"] == 0 and run["aging_passes"] > 0 and run["aging_pass_ms"] > 0
        assert run["percent_of_baseline"] == pytest.approx(
            100 * run["pages_per_sec"] / run["baseline_pages_per_sec"])


@pytest.mark.arm64
@pytest.mark.slow("arm64")
def test_aging_gives_a_table_json_and_a_plot(vmm, tmp_path):
    flags = "--aging --method pages -v 2 --duration 100ms"
    check_aging(stress(vmm, f"{flags} --plot {tmp_path}/plot.svg")["runs"], ["pages"])
    assert len(ElementTree.parse(tmp_path / "plot.svg").findall(".//{*}circle")) == 4
    rows = vmm("stress", "-b", SIZE, *flags.split()).stdout.splitlines()[2:]
    assert [row.split()[:2] for row in rows] == [["pages", "1"], ["pages", "2"]]


@pytest.mark.lab
@pytest.mark.lab_latest
def test_aging_by_both_methods(vmm):
    check_aging(stress(vmm, "--aging -v 2 --duration 200ms")["runs"], ["pages", "kernel"])


def assert_refused(vmm, flags, remedy):
    done = vmm("stress", *flags.split(), check=False)
    assert done.returncode in (1, 2) and not done.stdout
    assert remedy in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.no_kvm
@pytest.mark.parametrize("flags, remedy", [
    ("--aging -a", "-a"),
    ("--aging -d 5", "-d"),
    ("--aging -s shared_hugetlb", "-s"),
    ("--method kernel", "--aging"),
    ("--duration 1s", "--aging"),
    ("-u MINOR", "-s shmem"),
    ("-u MAJOR", "MISSING"),
    ("-s floppy", "shmem"),
    ("-v 0", "255"),
    ("-v 256", "255"),
    ("-b 1000", "page size"),
    ("-b 0", "-b"),
    ("-b 900G", "lower -b"),
    ("-a --queues 2", "queues"),
    ("-a --faults exit", "--faults"),
    ("--sweep --faults exit", "--sweep"),
    ("-r 0", "-r"),
    ("-d -1", "-d"),
    ("-c 0,x", "--pin"),
    ("-b 1M --plot /no/such/folder/plot.svg", "/no/such/folder"),
])
def test_impossible_flags_name_what_to_change(vmm, flags, remedy):
    assert_refused(vmm, flags, remedy)


def test_a_cpu_that_is_not_there_is_named(vmm):
    assert_refused(vmm, "-b 1M -c 1023", "1023")


@pytest.mark.lab
def test_huge_pages(vmm):
    pool = Path("/proc/sys/vm/nr_hugepages")
    before = pool.read_text()
    try:
        pool.write_text("0")
        done = vmm("stress", "-b", SIZE, "-s", "shared_hugetlb", check=False)
        assert done.returncode == 1 and "nr_hugepages" in done.stderr

        pool.write_text("24")
        for flags in ("-u MISSING -s anonymous_hugetlb", "-u MINOR -s shared_hugetlb",
                      "-u MINOR -s shared_hugetlb --faults exit"):
            result = stress(vmm, f"-v 2 {flags}")
            assert result["pages"] == result["installed_pages"] == 2 * PAGES
            assert result["faults"] < 16
    finally:
        pool.write_text(before)
