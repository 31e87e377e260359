"""What the benchmarks share: fair sampling, and a table of results against targets."""

import json
import math
import mmap
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from lab.host import Lab
from lab.paths import ARCH, IN_LAB

from .host import boots_linux, has_kvm
from .vm import Vmm, threads_vmm

MADV_POPULATE_WRITE = 23

# Student's t for a 95% interval, for 2 samples and up. The last is on the safe side of any more.
_T_95 = (12.71, 4.3, 3.18, 2.78, 2.57, 2.45, 2.37, 2.31, 2.26, 2.23, 2.2)

_T = TypeVar("_T")


def any_vmm() -> Vmm:
    """For the bare-metal guest: on KVM if there is one, and otherwise on threads."""
    return Vmm(None if has_kvm() else threads_vmm())


def alternate(contenders: Mapping[str, Callable[[], _T]], rounds: int = 5,
              warmup: int = 1) -> dict[str, list[_T]]:
    """Runs the contenders in turn, so that drift hits all alike, and discards the warm-up."""
    samples: dict[str, list[_T]] = {name: [] for name in contenders}
    for _ in range(warmup + rounds):
        for name, measure in contenders.items():
            samples[name].append(measure())
    return {name: values[warmup:] for name, values in samples.items()}


def medians(contenders: Mapping[str, Callable[[], Mapping[str, float]]], rounds: int = 5,
            warmup: int = 1) -> dict[str, dict[str, float]]:
    """Like `alternate` for runs that return named figures; gives result[contender][figure]."""
    return {name: {figure: statistics.median(run[figure] for run in runs) for figure in runs[0]}
            for name, runs in alternate(contenders, rounds, warmup).items()}


def warm_free_memory(memory_mib: int) -> None:
    """A host that is itself a VM gives free memory away, and then pays for each first touch.

    That cost belongs to neither monitor, so both start with memory that has just been in use.
    """
    with mmap.mmap(-1, memory_mib * 5 // 4 << 20, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory.madvise(MADV_POPULATE_WRITE)


def paired_ratio(ours: Sequence[float], peer: Sequence[float]) -> tuple[float, float, float]:
    """The geometric mean of each round's ratio, and the ends of its 95% interval."""
    logs = [math.log(a / b) for a, b in zip(ours, peer, strict=True)]
    mean, reach = statistics.fmean(logs), math.inf
    if len(logs) > 1:
        reach = _T_95[:len(logs) - 1][-1] * statistics.stdev(logs) / math.sqrt(len(logs))
    return math.exp(mean), math.exp(mean - reach), math.exp(mean + reach)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


class Table:
    """Results, printed as Markdown and labelled with where they were measured."""

    def __init__(self, title: str, ours: str = "vmm", peer: str = "QEMU", guest: str = "",
                 place: str = "") -> None:
        self._place = place or ("in the lab (emulated: only ratios mean anything)" if IN_LAB
                                else "natively")
        guest = guest or ("" if has_kvm() or place else
                          "a guest of threads, as there is no KVM")
        self._title = f"{title}, with {guest}" if guest else title
        self._rows = [["Case", ours, peer, "Ratio", "Target", "Result"]]

    def add(self, case: str, unit: str, ours: float, peer: float | None = None, *,
            at_most: float | None = None, at_least: float | None = None) -> None:
        """A target bounds ours/peer or, where there is no peer, the figure itself."""
        judged, suffix = ours, f" {unit}"
        if peer is not None:
            judged, suffix = ours / peer if peer else float("inf"), "x"
        target = result = ""
        if at_most is not None:
            target, result = f"<= {_number(at_most)}", "met" if judged <= at_most else "MISSED"
        elif at_least is not None:
            target, result = f">= {_number(at_least)}", "met" if judged >= at_least else "MISSED"
        compared = ["", ""] if peer is None else [f"{_number(peer)} {unit}", f"{_number(judged)}x"]
        self._rows.append([case, f"{_number(ours)} {unit}", *compared, target and target + suffix,
                           result])

    def add_rounds(self, case: str, unit: str, ours: Sequence[float], peer: Sequence[float],
                   **target: float) -> None:
        """For a figure of each round: gives geometric means, and the ratio's interval."""
        self.add(case, unit, statistics.geometric_mean(ours), statistics.geometric_mean(peer),
                 **target)
        self._rows[-1][3] = "{:.3f}x ({:.3f} to {:.3f})".format(*paired_ratio(ours, peer))

    def print(self) -> None:
        print(f"\n{self._title}, {self._place}; {ARCH}, CPUs: {os.cpu_count()}, "
              f"Linux {os.uname().release}\n")
        widths = [max(map(len, column)) for column in zip(*self._rows)]
        for row in (self._rows[0], ["-" * width for width in widths], *self._rows[1:]):
            print("|", " | ".join(map(str.ljust, row, widths)), "|", flush=True)


def rerun_in_lab(*args: str, lab: Lab = Lab()) -> int:
    """Runs this script again in the lab with `args`, and returns its status."""
    sys.stdout.flush()
    return lab.run(["/usr/bin/python3", sys.argv[0], *args])


def in_each_lab(labs: Mapping[str, Lab], measure: Callable[[], _T]) -> dict[str, _T]:
    """Has this script run `measure` in each lab, side by side, and returns the results.

    They travel as JSON. Inside a lab the call does not return.
    """
    if IN_LAB:
        Path(os.environ["BENCH_RESULT"]).write_text(json.dumps(measure()))
        sys.exit(0)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ThreadPoolExecutor() as pool:
        def run(name: str) -> int:
            return labs[name].run(["env", f"BENCH_RESULT={folder}/{name}", "/usr/bin/python3",
                                   *sys.argv])

        if status := max(pool.map(run, labs)):
            sys.exit(status)
        return {name: json.loads(Path(folder, name).read_text()) for name in labs}


def need_linux_host(lab: Lab = Lab()) -> None:
    """Returns where Linux guests can run; elsewhere the whole script moves to the lab."""
    if not boots_linux():
        sys.exit(rerun_in_lab(*sys.argv[1:], lab=lab))
