"""Linux guests chase pointers on an overcommitted host with zram: with our aging, and without."""

import argparse
import ctypes
import json
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from harness import Vmm, wait_until
from harness.aging import host_setting, zram_swap
from harness.bench import Table, alternate, rerun_in_lab
from harness.linux_load import boot_load, load_program, samples_per_second
from harness.plot import add_plot_option, save_plot
from lab.host import Lab

ALONE = "kernel reclaim alone"
# What the lab's kernel and this script need, and what a guest's kernel does.
LAB_OWN_MIB = 256
GUEST_KERNEL_HOT_MIB = 4
GUEST_SPARE_MIB = 12
MCL_CURRENT = 1

Results = dict[str, list[float]]


def policies(args: argparse.Namespace) -> dict[str, list[str]]:
    after = ["--reclaim-after", args.reclaim_after]
    return {ALONE: [], "--kernel-aging": ["--kernel-aging", *after], "cold store": after}


def available_mib() -> int:
    return int(re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[0]) >> 10


def host_mib(args: argparse.Namespace) -> int:
    return int(args.guests * args.memory / args.overcommit)


def make_snapshot(args: argparse.Namespace, path: Path) -> None:
    """One guest boots and fills all its memory, and every guest of every run is a copy of it."""
    free = f"$(awk '/MemFree/ {{ print int($2 / 1024) - {GUEST_SPARE_MIB} }}' /proc/meminfo)"
    with Vmm() as vmm:
        hot_mib = args.memory // 2 - GUEST_KERNEL_HOT_MIB
        vm = boot_load(vmm, f"chase {free} {hot_mib} {args.compression}", "--memory", args.memory)
        vm.control("snapshot", path, "--pause")


def one_run(args: argparse.Namespace, snapshot: Path, options: list[str]) -> list[float]:
    with Vmm() as vmm:
        vms = []
        for _ in range(args.guests):
            # The limit is never reached: it is there to give each guest a cgroup.
            vms.append(vmm.restore(snapshot, "--load", "eager", "--paused", "--memory-limit",
                                   f"{2 * args.memory}M", *options))
            wait_until(lambda: bool(vms[-1].stats()["state"] == "paused"))
        # A paused guest is not aged, so every policy starts from what the kernel has swapped out.
        for vm in vms:
            vm.control("resume")
        time.sleep(args.warmup)
        rates = [samples_per_second(vms, args.duration) for _ in range(args.windows)]
        for vm in vms:
            vm.kill()
    return rates


def measure(args: argparse.Namespace, snapshot: Path) -> Results:
    def contender(options: list[str]) -> Callable[[], list[float]]:
        return lambda: one_run(args, snapshot, options)

    if not snapshot.exists():
        make_snapshot(args, snapshot)
    # Reading this script's own pages back from the lab's slow root would swamp the measurement.
    ctypes.CDLL(None).mlockall(MCL_CURRENT)
    # Huge pages that nobody uses take the excess away. Transparent ones would hide idle pages from
    # the kernel, and so flatter our aging.
    with (zram_swap(args.guests * args.memory),
          host_setting("/sys/kernel/mm/transparent_hugepage/enabled", "never", "madvise"),
          host_setting("/proc/sys/vm/nr_hugepages", str((available_mib() - host_mib(args)) // 2),
                       "0")):
        runs = alternate({name: contender(options) for name, options in policies(args).items()},
                         args.rounds, warmup=0)
    return {name: [rate for run in results for rate in run] for name, results in runs.items()}


def report(args: argparse.Namespace, results: dict[str, Results]) -> None:
    title = f"{args.guests} guests of {args.memory} MiB, half idle, in {host_mib(args)} MiB"
    title += f", compressing {args.compression} to 1"
    table = Table(title, "ours", ALONE)
    for kernel, rates in results.items():
        for name in [name for name in rates if name != ALONE]:
            spread = " against ".join(f"{min(rates[arm]):,.0f} to {max(rates[arm]):,.0f}"
                                      for arm in (name, ALONE))
            table.add(f"{kernel}, {name} ({spread})", "samples/s", statistics.median(rates[name]),
                      statistics.median(rates[ALONE]), at_least=1.1)
    table.print()
    if len(results) == 2:
        table = Table("The published comparison", "latest (lockless)", "stable (locked)")
        for name in policies(args):
            table.add(name, "samples/s", *(statistics.median(results[kernel][name])
                                           for kernel in ("latest", "stable")))
        table.print()
    save_plot(args.plot, f"{title}, in the lab",
              {f"Samples a second, {kernel} kernel": rates for kernel, rates in results.items()}, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guests", type=int, default=2)
    parser.add_argument("--memory", type=int, default=160, metavar="MIB", help="of each guest")
    parser.add_argument("--overcommit", type=float, default=1.5)
    parser.add_argument("--compression", type=int, default=4, metavar="N",
                        help="the guests' memory compresses N to 1")
    parser.add_argument("--reclaim-after", default="6s")
    parser.add_argument("--warmup", type=float, default=120, metavar="SECONDS",
                        help="the lab is so slow at faults that eviction takes this long")
    parser.add_argument("--duration", type=float, default=5, metavar="SECONDS", help="of a window")
    parser.add_argument("--windows", type=int, default=5, help="measured in each round")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--kernels", nargs="+", choices=["stable", "latest"],
                        default=["stable", "latest"])
    parser.add_argument("--cpus", type=int, default=1, help="of the lab")
    add_plot_option(parser, "fleet")
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        kernel, folder = args.inside[0], Path(args.inside[1])
        (folder / kernel).write_text(json.dumps(measure(args, folder / "snapshot")))
        if kernel == args.kernels[-1]:
            report(args, {name: json.loads((folder / name).read_text()) for name in args.kernels})
        return

    load_program()
    memory_mib = max(host_mib(args), 2 * args.memory) * 21 // 20 + LAB_OWN_MIB
    with tempfile.TemporaryDirectory(dir="/tmp") as shared:
        for kernel in args.kernels:
            if status := rerun_in_lab(*sys.argv[1:], "--inside", kernel, shared, lab=Lab(
                    kernel=kernel, cpus=args.cpus, memory_mib=memory_mib // 2 * 2)):
                sys.exit(status)


if __name__ == "__main__":
    main()
