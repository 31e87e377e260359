"""`vmm stress --aging` on the lab's two host kernels: MGLRU with KVM's MMU lock, and without."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from harness import Vmm
from harness.aging import host_setting
from harness.bench import Table, alternate, rerun_in_lab
from harness.plot import add_plot_option, save_plot
from lab.host import Lab

METHODS = ("kernel", "pages")
FIGURES = {"mmu_lock_takes_per_pass": ("takes of the MMU lock by one pass", ""),
           "mmu_lock_wait_ns_per_sec": ("the vCPUs' waits for it", "ns/s"),
           "percent_of_baseline": ("guest's rate against that without aging", "%"),
           "aging_pass_ms": ("one pass", "ms")}

Results = dict[str, dict[str, list[float]]]


def measure(args: argparse.Namespace) -> Results:
    # QEMU's two CPUs do not survive a probe being turned into a jump while the other runs it.
    with host_setting("/proc/sys/debug/kprobes-optimization", "0", "1"), Vmm() as vmm:
        def once() -> list[dict[str, float | str]]:
            return list(vmm.json("stress", "--aging", "-v", args.vcpus, "-b", args.bytes,
                                 "--duration", args.duration, timeout=None)["runs"])

        runs = [run for table in alternate({"": once}, args.rounds, warmup=0)[""]
                for run in table if run["vcpus"] == args.vcpus]
    return {method: {figure: [float(run[figure]) for run in runs if run["method"] == method]
                     for figure in FIGURES} for method in METHODS}


def report(latest: Results, stable: Results, plot: Path) -> None:
    title, kernels = "Aging passes back to back", {"latest (lockless)": latest,
                                                   "stable (locked)": stable}
    table = Table(title, *kernels)
    panels = {}
    for method in METHODS:
        for figure, (name, unit) in FIGURES.items():
            case = f"--method {method}: {name}"
            table.add(case, unit, statistics.median(latest[method][figure]),
                      statistics.median(stable[method][figure]))
            panels[f"{case}, {unit}"] = {kernel: results[method][figure]
                                         for kernel, results in kernels.items()}
    table.print()
    save_plot(plot, f"{title}, in the lab", panels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--vcpus", type=int, default=1)
    parser.add_argument("--bytes", default="64M", help="for each vCPU")
    parser.add_argument("--duration", default="2s")
    parser.add_argument("--cpus", type=int, default=2, help="of the lab")
    add_plot_option(parser, "lockless")
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        kernel, saved = args.inside
        if kernel == "stable":
            Path(saved).write_text(json.dumps(measure(args)))
        else:
            report(measure(args), json.loads(Path(saved).read_text()), args.plot)
        return

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for kernel in ("stable", "latest"):
            # The ager and the guest can only contend for a lock if they run at once.
            if status := rerun_in_lab(*sys.argv[1:], "--inside", kernel, f"{folder}/stable.json",
                                      lab=Lab(kernel=kernel, cpus=args.cpus)):
                sys.exit(status)


if __name__ == "__main__":
    main()
