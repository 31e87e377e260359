"""A Linux guest contends for a kernel spinlock, in each CPU mode, with and without overcommit."""

import argparse
import os
import statistics
from collections.abc import Callable
from pathlib import Path

from harness import Vm, Vmm
from harness.aging import stats
from harness.bench import Table, alternate, need_linux_host
from harness.linux_load import boot_load, load_args, load_program, samples_per_second
from harness.plot import add_plot_option, save_plot
from lab.host import Lab

MODES = ("shared", "dedicated")
COUNTERS = ("exits", "halt_exits", "hypercalls", "directed_yield_attempted")


def counters(vm: Vm) -> dict[str, int]:
    vcpus = stats(vm)["vcpus"]
    return {name: sum(vcpu["kvm"].get(name, 0) for vcpu in vcpus) for name in COUNTERS}


def turn(vm: Vm, cpus: list[int], seconds: float) -> Callable[[], dict[str, float]]:
    """The guest runs alone, with its vCPUs spread over `cpus`."""
    def measure() -> dict[str, float]:
        for index, vcpu in enumerate(stats(vm)["vcpus"]):
            os.sched_setaffinity(vcpu["thread_id"], {cpus[index % len(cpus)]})
        before = counters(vm)
        vm.control("resume")
        rate = samples_per_second([vm], seconds)
        vm.control("pause")
        return {"rate": rate} | {name: count - before[name] for name, count in counters(vm).items()}

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpus", type=int, default=1,
                        help="host CPUs; the guests have as many vCPUs, and twice as many")
    parser.add_argument("--duration", type=float, default=2, metavar="SECONDS")
    parser.add_argument("--rounds", type=int, default=3)
    add_plot_option(parser, "spin")
    args = parser.parse_args()
    load_program()
    need_linux_host(Lab(cpus=args.cpus))
    cpus = sorted(os.sched_getaffinity(0))[:args.cpus]

    with Vmm() as vmm:
        contenders = {}
        for factor in (1, 2):
            for mode in MODES:
                vm = boot_load(vmm, load_args(f"locks {2 * len(cpus)}", cmdline=""),
                               "--cpus", factor * len(cpus),
                               "--cpu-mode", mode)
                vm.control("pause")
                contenders[f"{factor}x, {mode}"] = turn(vm, cpus, args.duration)
        runs = alternate(contenders, args.rounds, warmup=0)

    table = Table(f"{2 * len(cpus)} threads contending", *MODES)
    for factor in (1, 2):
        for figure in ("rate", *COUNTERS):
            shared, dedicated = (
                statistics.median(run[figure] for run in runs[f"{factor}x, {mode}"])
                for mode in MODES)
            if shared or dedicated:
                case, unit = ("work", "samples/s") if figure == "rate" else (figure, "")
                table.add(f"{factor}x vCPUs: {case}", unit, shared, dedicated)
    table.print()
    if not {"pausefilter", "ple"} & set(Path("/proc/cpuinfo").read_text().split()):
        print("\nThis host has no pause-loop exiting, so that part of shared mode is not measured.")
    save_plot(args.plot, "A lock-heavy guest", {"Samples a second": {
        name: [run["rate"] for run in results] for name, results in runs.items()}})


if __name__ == "__main__":
    main()
