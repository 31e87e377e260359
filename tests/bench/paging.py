"""Demand paging beside the kernel's demand_paging_test: shmem, MINOR, 128 MiB per vCPU."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from harness import ARCH, Vmm
from harness.bench import Table, any_vmm, medians
from harness.host import has_kvm
from lab.debian import run
from lab.paths import cached
from lab.source import SOURCE_PACKAGE, linux_source

PEER = "demand_paging_test"
COMMON = "-u MINOR -s shmem -b 128M"
RATE = "pages_per_sec"


def build_peer(folder: Path) -> None:
    print(f"building {PEER} from Debian's {SOURCE_PACKAGE}", file=sys.stderr)
    parts = "Makefile Kbuild scripts include usr tools arch/x86 arch/arm64".split()
    with linux_source(*parts) as source:
        program = source / "tools/testing/selftests/kvm" / PEER
        run("make", f"-j{os.cpu_count()}", "headers", cwd=source)
        run("make", f"-j{os.cpu_count()}", program, cwd=program.parent)
        run("cp", program, folder)


def peer(flags: str) -> Mapping[str, float]:
    program = cached("demand-paging-test", (SOURCE_PACKAGE, ARCH), build_peer) / PEER
    output = run(program, *COMMON.split(), *flags.split())
    return {RATE: float(re.findall(r"Overall demand paging rate:\s+([\d.]+)", output)[0])}


def ours(vmm: Vmm, flags: str) -> Mapping[str, float]:
    result = vmm.json("stress", *COMMON.split(), *flags.split(), timeout=None)
    return {RATE: result[RATE],
            "handovers": result["handovers"] / result["faults"],
            "service": result["fault_p50_us"],
            "stall": result["stall_p50_us"],
            "switches": result["context_switches_per_fault"],
            "installed": result["installed_pages"] / result["pages"]}


def report(results: Mapping[str, Mapping[str, float]], size: str, crowd_size: str) -> None:
    rate = {name: figures[RATE] for name, figures in results.items()}

    table = Table("Demand paging (the two tools' guests differ)", peer=PEER)
    for case, name, vcpus, least in (
            *((f"Prefetch off, -v {n}, {kind}", f"{kind} {n}", n, 1.2)
              for n in (1, 2) for kind in ("queues", "exits")),
            ("Prefetch auto, sequential", "sequential", 1, 15),
            ("Prefetch auto, random order", "random", 1, 5)):
        theirs = rate.get(f"peer {vcpus}")  # it needs KVM
        table.add(case, "pages/s", rate[name], theirs, at_least=theirs and least)
    table.print()

    table = Table(f"Arrangements and scaling on our own guest, prefetch off ({size} for each vCPU "
                  "when pinned or on one userfaultfd)", "first", "second")
    single = max(rate["single 2"], rate["readers 2"])
    table.add("-v 2: queues against one userfaultfd (best of 1 and 2 readers)", "pages/s",
              rate["queues 2"], single, at_least=1)
    table.add("-v 1: exits against a handler thread", "pages/s", rate["exits 1"], rate["queues 1"],
              at_least=1)
    table.add("-v 2: exits against the best with handler threads", "pages/s", rate["exits 2"],
              max(single, rate["queues 2"]), at_least=1)
    table.add("2 pinned vCPUs against 1", "pages/s", rate["pinned 2"], rate["pinned 1"],
              at_least=1.7)
    table.add(f"64 vCPUs of {crowd_size} against 2", "pages/s", rate["crowd"], rate["queues 2"],
              at_least=0.8)
    table.add("Exits: faults handed to another thread", "a fault", results["exits 2"]["handovers"],
              at_most=0)
    table.add("Exits against queues: context switches", "a fault", results["exits 2"]["switches"],
              results["queues 2"]["switches"])
    table.add("Exits: a fault's time in the pager against its whole", "us",
              results["exits 1"]["service"], results["exits 1"]["stall"])
    table.add("1 page in 512 touched, prefetch auto: installed", "a touch",
              results["sparse"]["installed"], at_most=4)
    table.print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--full", action="store_true",
                        help="use 128 MiB in every row, which needs 8 GiB and many minutes")
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    size, crowd_size = ("128M", "128M") if args.full else ("32M", "2M")

    with any_vmm() as vmm:
        contenders: dict[str, Callable[[], Mapping[str, float]]] = {}
        for n in (1, 2):
            if has_kvm():
                contenders[f"peer {n}"] = partial(peer, f"-v {n}")
            contenders[f"queues {n}"] = partial(ours, vmm, f"-v {n}")
            contenders[f"exits {n}"] = partial(ours, vmm, f"-v {n} --faults exit")
        for name, flags in {
            "single 2": f"-v 2 -a -b {size}",
            "readers 2": f"-v 2 -a -r 2 -b {size}",
            "pinned 1": f"-v 1 -c {cores[0]} -b {size}",
            "pinned 2": f"-v 2 -c {cores[0]},{cores[-1]} -b {size}",
            "crowd": f"-v 64 -b {crowd_size}",
            "sequential": "--prefetch auto",
            "random": "--prefetch auto --pattern random",
            "sparse": f"--prefetch auto --stride {512 * os.sysconf('SC_PAGESIZE')}",
        }.items():
            contenders[name] = partial(ours, vmm, flags)
        # Warms the host's memory up, in a fraction of the time of a round.
        ours(vmm, "-v 2 --prefetch auto")
        report(medians(contenders, args.rounds, warmup=0), size, crowd_size)


if __name__ == "__main__":
    main()
