"""What aging finds, gives back and costs, from the moment that a guest has filled its memory."""

import argparse
import os
import re
import statistics
import subprocess
import time
from pathlib import Path

from harness import Vm
from harness.aging import MIB, ask, run_workload, stats
from harness.bench import Table, any_vmm, warm_free_memory
from harness.plot import add_plot_option, save_plot

Figures = dict[str, float]

AGING, RECLAIM = ["--aging", "1s"], ["--reclaim-after", "3s"]
# The layout, our options and the peer's, and the least share of its rate and of cold memory.
CASES: dict[str, tuple[str, list[str], list[str], float, int]] = {
    "a default VM against itself": ("", [], [], 0, 0),
    "--aging, clustered": (",cluster=1", AGING, [], 0.98, 0),
    "--aging, scattered": ("", AGING, [], 0.98, 0),
    "--reclaim-after, clustered": (",cluster=1", RECLAIM, [], 0.97, 80),
    "--reclaim-after, scattered, against small pages":
        ("", RECLAIM, ["--memory-backend", "memfd"], 0.97, 90),
}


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


def one_round(args: argparse.Namespace, case: str, number: int) -> Figures:
    """The two run at once, so that drift hits both. Each has one CPU for all its threads."""
    layout, options = CASES[case][0], CASES[case][1:3]
    cpus = sorted(os.sched_getaffinity(0))
    warm_free_memory(2 * args.memory)
    with any_vmm() as vmm:
        # They take turns at being first, and at each CPU.
        vms = {side: run_workload(vmm, *options[side], size=args.memory, hot=args.hot,
                                  keys=f"{layout},touch=line,wait=1",
                                  prefix=["taskset", "-c", cpus[(side + number // 2) % 2]])
               for side in (number % 2, 1 - number % 2)}
        for vm in vms.values():
            vm.send("g")
        time.sleep(args.duration * 3 / 4)
        earlier = stats(vms[0])
        time.sleep(args.duration / 4)
        # First, since the guest has not yet used the code that gives its rate.
        now, hot_bytes = stats(vms[0]), args.hot * MIB
        rates = {side: ask(vm, "s")["per_sec"] for side, vm in vms.items()}
        refault_bytes = (now["refaults"] - earlier["refaults"]) * os.sysconf("SC_PAGESIZE")
        kept_bytes = host_bytes(vms[0]) - hot_bytes
    return {"ours": rates[0], "peer": rates[1],
            "error": 100 * abs((now["working_set_bytes"] or 0) / hot_bytes - 1),
            "returned": 100 * (1 - kept_bytes / (args.memory * MIB - hot_bytes)),
            "huge": 100 * (now["huge_bytes"] or 0) / now["resident_bytes"],
            "refaults": 100 * refault_bytes / hot_bytes * 60 / (args.duration / 4)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--memory", type=int, default=256, metavar="MIB")
    parser.add_argument("--hot", type=int, default=24, metavar="MIB")
    parser.add_argument("--duration", type=float, default=16, metavar="SECONDS")
    parser.add_argument("--only", default="", metavar="WORDS", help="the cases that have them")
    add_plot_option(parser, "aging")
    args = parser.parse_args()

    title = f"{args.memory} MiB with {args.hot} MiB hot, for the first {args.duration:g} s"
    table, panels = Table(title, "aging", "no aging"), {}
    for case in filter(lambda name: args.only in name, CASES):
        _, options, _, least_rate, least_returned = CASES[case]
        rounds = [one_round(args, case, number) for number in range(args.rounds)]
        figures = {key: [each[key] for each in rounds] for key in rounds[0]}
        table.add_rounds(case, "pages/s", figures["ours"], figures["peer"],
                         **({"at_least": least_rate} if options else {}))
        panels[f"{case}: pages a second"] = {key: figures[key] for key in ("ours", "peer")}
        if options:
            table.add("  worst error of the working set", "%", max(figures["error"]), at_most=5)
            table.add("  resident memory in huge pages", "%", statistics.mean(figures["huge"]))
        if least_returned:
            table.add("  cold memory given back", "%", min(figures["returned"]),
                      at_least=least_returned)
            table.add("  refaults in the last quarter, of the working set", "%/min",
                      statistics.mean(figures["refaults"]), at_most=0.2)
    table.print()
    save_plot(args.plot, title, panels)


if __name__ == "__main__":
    main()
