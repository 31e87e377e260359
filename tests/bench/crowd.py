"""More and more two-vCPU Linux guests run hackbench at once: the time, and KVM's exits."""

import argparse
import statistics
import sys
from collections import Counter
from pathlib import Path

from harness import ARCH, IN_LAB, Vm, Vmm, linux_args
from harness.aging import stats
from harness.bench import Table, need_linux_host, rerun_in_lab
from harness.plot import add_plot_option, save_plot
from lab import debian
from lab.host import Lab
from lab.paths import cached

GUEST_MIB = 192
LAB_OWN_MIB = 1024


def hackbench(arch: str) -> Path:
    """Debian's, unpacked for the guests rather than installed."""
    def unpack(root: Path) -> None:
        with debian.Archive(debian.BASE_SUITE, arch) as archive:
            archive.unpack(["rt-tests"], root)

    return cached(f"rt-tests-{arch}", debian.BASE_SUITE, unpack) / "usr/bin/hackbench"


def exits(vms: list[Vm]) -> Counter[str]:
    """x86 names its counters KIND_exits, and arm64 KIND_exit_stat."""
    total: Counter[str] = Counter()
    for vcpu in (vcpu for vm in vms for vcpu in stats(vm)["vcpus"]):
        total.update({name: count for name, count in vcpu["kvm"].items() if "exit" in name})
    return total


def one_run(vms: list[Vm]) -> tuple[float, Counter[str]]:
    """The mean time that a guest takes, by its own clock, and the exits of all."""
    before = exits(vms)
    for vm in vms:
        vm.send("\n")
    seconds = [float(vm.expect(r"Time: ([\d.]+)\n")[1]) for vm in vms]
    return statistics.mean(seconds), exits(vms) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=["amd64", "arm64"], default=ARCH)
    parser.add_argument("--guests", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--groups", type=int, default=1, help="of 40 tasks, in each guest")
    parser.add_argument("--loops", type=int, default=10, help="messages from each sender")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpus", type=int, default=1, help="of the lab, if it is needed")
    add_plot_option(parser, "crowd")
    args = parser.parse_args()
    program = hackbench(args.arch)
    lab = Lab(args.arch, cpus=args.cpus, memory_mib=max(args.guests) * GUEST_MIB + LAB_OWN_MIB)
    if args.arch != ARCH and not IN_LAB:
        sys.exit(rerun_in_lab(*sys.argv[1:], lab=lab))
    need_linux_host(lab)

    script = f"""
        echo ready
        while read go; do /usr/bin/hackbench --pipe --threads -g {args.groups} -l {args.loops}; done
    """
    runs = {}
    with Vmm() as vmm:
        vms: list[Vm] = []
        for count in sorted(args.guests):
            while len(vms) < count:
                vms.append(vmm.run(*linux_args(script, programs=[program]), "--cpus", 2,
                                   "--memory", GUEST_MIB))
                vms[-1].expect("ready\n")
                one_run(vms[-1:])
            runs[count] = [one_run(vms) for _ in range(args.rounds)]

    times = {count: [seconds for seconds, _ in results] for count, results in runs.items()}
    each = {name: {count: [counted[name] / count for _, counted in results]
                   for count, results in runs.items()}
            for name in sorted({name for results in runs.values() for _, counted in results
                                for name in counted})}
    fewest = min(runs)
    table = Table("hackbench, for each guest", "in the crowd", f"among {fewest}")
    for count in runs:
        for name, figures in {"time": times, **each}.items():
            unit = "s" if name == "time" else ""
            table.add(f"{count} guests: {name}", unit, statistics.median(figures[count]),
                      None if count == fewest else statistics.median(figures[fewest]))
    table.print()
    save_plot(args.plot, f"Two-vCPU guests running hackbench, {ARCH}", {
        heading: {f"{count} guests": samples for count, samples in figures.items()}
        for heading, figures in (("Seconds", times), ("Exits of each guest", each["exits"]))}, 1)


if __name__ == "__main__":
    main()
