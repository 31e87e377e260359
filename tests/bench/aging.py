"""What aging finds, gives back and costs, all in one run."""

import argparse
import re
import statistics
import subprocess
import time
from pathlib import Path

from harness import Vm
from harness.aging import MIB, ask, run_workload, stats
from harness.bench import Table, alternate, any_vmm
from harness.plot import add_plot_option, save_plot

Figures = dict[str, float]

PERIODS = 3


def host_bytes(vm: Vm) -> int:
    """What the kernel holds for the monitor: memory files, mapped or not, the cached part of the
    cold store, anonymous memory and page tables. Unlike /proc/meminfo, others cannot move it.
    """
    status = Path(f"/proc/{vm.pid}/status").read_text()
    total = sum(int(kib) << 10 for kib in re.findall(r"(?:RssAnon|VmPTE):\s+(\d+)", status))
    for fd in Path(f"/proc/{vm.pid}/fd").iterdir():
        target = str(fd.resolve())
        if target.startswith("/memfd:"):
            total += fd.stat().st_blocks * 512
        elif target.endswith("(deleted)"):
            total += int(subprocess.check_output(["fincore", "-bno", "RES", fd]))
    return total


def one_run(args: argparse.Namespace, aged: bool, backend: str = "") -> Figures:
    """Everything is timed from the moment when the guest has filled its memory."""
    options = ["--reclaim-after", f"{args.period}s"] if aged else ["--memory-backend", backend]
    with any_vmm() as vmm:
        vm = run_workload(vmm, *options, size=args.memory, hot=args.hot)
        deadline = time.monotonic() + PERIODS * args.period
        ask(vm, "s")
        time.sleep(deadline - time.monotonic())
        first = ask(vm, "s")
        kept = host_bytes(vm) - args.hot * MIB
        working_set = stats(vm)["working_set_bytes"] or 0
        time.sleep(args.period)
        later = ask(vm, "s")
    return {"error": 100 * abs(working_set / (args.hot * MIB) - 1),
            "returned": 100 * (1 - kept / ((args.memory - args.hot) * MIB)),
            "first_rate": first["per_sec"], "first_stall": first["p999_ns"] / 1000,
            "rate": later["per_sec"], "stall": later["p999_ns"] / 1000}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", type=int, default=256, metavar="MIB")
    parser.add_argument("--hot", type=int, default=24, metavar="MIB")
    parser.add_argument("--period", type=float, default=3, metavar="SECONDS",
                        help="the value of --reclaim-after")
    parser.add_argument("--against", choices=["anon", "memfd"], default="anon",
                        help="the backend of the VM that is not aged")
    add_plot_option(parser, "aging")
    args = parser.parse_args()

    runs = alternate({"aging": lambda: one_run(args, True),
                      "no aging": lambda: one_run(args, False, args.against)}, args.rounds, 0)

    def samples(figure: str) -> dict[str, list[float]]:
        return {name: [run[figure] for run in results] for name, results in runs.items()}

    on, off = ({figure: statistics.median(samples(figure)[name]) for figure in results[0]}
               for name, results in runs.items())
    table = Table(f"{args.memory} MiB with {args.hot} MiB hot, --reclaim-after {args.period:g}s",
                  "aging", "no aging")
    table.add("error of the working set", "%", on["error"], at_most=5)
    table.add(f"cold memory given back in {PERIODS} periods", "%", on["returned"], at_least=90)
    panels: dict[str, dict[str, list[float]]] = {}
    for prefix, when in (("first_", "in those periods"), ("", "in the next")):
        rate, stall = f"{prefix}rate", f"{prefix}stall"
        table.add(f"throughput {when}", "pages/s", on[rate], off[rate], at_least=0.95)
        table.add(f"p99.9 stall {when} ({off[stall]:.3g} us without)", "us", on[stall],
                  at_most=max(2 * off[stall], 1000))
        panels |= {f"Pages a second {when}": samples(rate),
                   f"p99.9 stall {when}, microseconds": samples(stall)}
    table.print()
    save_plot(args.plot, f"Aging, against none: the first {PERIODS} periods and the next", panels)


if __name__ == "__main__":
    main()
