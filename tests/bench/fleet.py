"""Linux guests with moving hot sets, on an overcommitted host with zram: --reclaim auto, or not."""

import argparse
import ctypes
import statistics
import tempfile
from functools import partial
from pathlib import Path

from harness import Vmm, wait_until
from harness.aging import MIB, counters, host_setting, stats, zram_swap
from harness.bench import Table, alternate, in_each_lab
from harness.linux_load import (FEW_TICKS, SLOWDOWN, boot_load, despite_lab_faults, load_args,
                                samples_per_second)
from harness.plot import add_plot_option, save_plot
from lab.host import Lab

ALONE, AGAIN, OURS = "kernel alone", "kernel again", "--reclaim auto"
# What the lab's kernel and this script need, and what a guest's kernel does.
LAB_OWN_MIB = 400
GUEST_SPARE_MIB = 6
STAGGER_MS = 1000
MCL_CURRENT = 1
COUNTS = {"faults": "faults on pages that were out", "swapped": "MiB to and from zram",
          "stored": "compressed MiB to the cold store",
          "huge": "% of resident memory in huge pages"}

Figures = dict[str, float]


def host_mib(args: argparse.Namespace) -> int:
    return int(args.guests * args.memory / args.overcommit)


def load(args: argparse.Namespace) -> list[str]:
    free = f"$(awk '/MemFree/ {{ print int($2 / 1024) - {GUEST_SPARE_MIB} }}' /proc/meminfo)"
    return load_args(f"chase {free} {args.hot} {args.compression} {args.stay}",
                     cmdline=FEW_TICKS)


def one_run(args: argparse.Namespace, snapshot: Path, policy: str) -> Figures:
    """The cold store is in the lab's tmpfs, so it takes memory as zram does."""
    options = ["--reclaim", "auto", "--cold-store", tempfile.gettempdir()] * (policy == OURS)
    with Vmm() as vmm:
        vms = []
        for _ in range(args.guests):
            vms.append(vmm.restore(snapshot, "--load", "eager", "--paused", *options))
            wait_until(lambda: bool(stats(vms[-1])["state"] == "paused"))

        def count() -> Figures:
            kernel = counters(Path("/proc/vmstat"))
            files = [counters(Path(f"/proc/{vm.pid}/io")) for vm in vms]
            return {"faults": kernel["pgmajfault"] + sum(stats(vm)["refaults"] for vm in vms),
                    "swapped": (kernel["pswpin"] + kernel["pswpout"]) * 4096 / MIB,
                    "stored": sum(io["wchar"] for io in files) / MIB}

        before = count()
        for vm in vms:
            vm.control("resume")
        rate = samples_per_second(vms, args.duration,
                                  [STAGGER_MS * i // SLOWDOWN for i in range(args.guests)])
        figures = {key: value - before[key] for key, value in count().items()}
        huge, resident = (sum(stats(vm)[key] for vm in vms)
                          for key in ("huge_bytes", "resident_bytes"))
        for vm in vms:
            vm.kill()
    return figures | {"rate": rate, "huge": 100 * huge / resident}


def measure(args: argparse.Namespace) -> dict[str, list[Figures]]:
    """Every guest of every run is a copy of one. It fills its memory once the clock runs."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        snapshot = Path(folder, "snapshot")
        with Vmm() as vmm:
            boot_load(vmm, load(args), "--memory", args.memory).control("snapshot", snapshot,
                                                                        "--pause")
        # Reading this script's own pages back from the lab's slow root would swamp the measurement.
        ctypes.CDLL(None).mlockall(MCL_CURRENT)
        excess_mib = (counters(Path("/proc/meminfo"))["MemAvailable"] >> 10) - host_mib(args)
        # Huge pages that nobody uses take the excess away.
        with (zram_swap(args.guests * args.memory),
              host_setting("/proc/sys/vm/nr_hugepages", str(excess_mib // 2), "0")):
            return alternate({policy: despite_lab_faults(partial(one_run, args, snapshot, policy))
                              for policy in (ALONE, OURS, AGAIN)}, args.rounds, warmup=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guests", type=int, default=4)
    parser.add_argument("--memory", type=int, default=256, metavar="MIB", help="of each guest")
    parser.add_argument("--hot", type=int, default=24, metavar="MIB")
    parser.add_argument("--stay", type=int, default=2500, metavar="SAMPLES",
                        help="before a hot set moves; the default is half a second of a CPU")
    parser.add_argument("--overcommit", type=float, default=1.5)
    parser.add_argument("--compression", type=int, default=4, metavar="N",
                        help="the guests' memory compresses N to 1")
    parser.add_argument("--duration", type=float, default=16, metavar="SECONDS")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kernels", nargs="+", choices=["stable", "latest"],
                        default=["stable", "latest"])
    add_plot_option(parser, "fleet")
    args = parser.parse_args()

    load(args)
    memory_mib = (max(host_mib(args), 2 * args.memory) * 21 // 20 + LAB_OWN_MIB) // 2 * 2
    results = in_each_lab({kernel: Lab(kernel=kernel, memory_mib=memory_mib, icount=True)
                           for kernel in args.kernels}, lambda: measure(args))
    title = f"{args.guests} guests of {args.memory} MiB in {host_mib(args)} MiB"
    table = Table(title, "this", "that", place="in the lab, on an instruction clock")
    panels = {}
    for kernel, runs in results.items():
        rates = {policy: [run["rate"] for run in each] for policy, each in runs.items()}
        table.add_rounds(f"{kernel}: {OURS} against {ALONE}", "samples/s", rates[OURS],
                         rates[ALONE], at_least=1.15)
        table.add_rounds(f"{kernel}: {ALONE} against itself", "samples/s", rates[AGAIN],
                         rates[ALONE])
        for policy in (OURS, ALONE):
            for key, name in COUNTS.items():
                table.add(f"  {policy}: {name}", "",
                          statistics.mean(run[key] for run in runs[policy]))
        panels[f"Samples a second, {kernel} kernel"] = rates
    table.print()
    save_plot(args.plot, f"{title}, in the lab", panels, 3)


if __name__ == "__main__":
    main()
