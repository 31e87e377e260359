"""What the benchmarks share: fair sampling, and a table of results against targets."""

import mmap
import os
import statistics
import sys
from collections.abc import Callable, Mapping
from typing import TypeVar

from lab.host import Lab
from lab.paths import ARCH, IN_LAB

from .host import boots_linux, has_kvm
from .vm import Vmm, threads_vmm

MADV_POPULATE_WRITE = 23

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


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


class Table:
    """Results, printed as Markdown and labelled with where they were measured."""

    def __init__(self, title: str, ours: str = "vmm", peer: str = "QEMU", guest: str = "") -> None:
        guest = guest or ("" if has_kvm() else "a guest of threads, as there is no KVM")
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

    def print(self) -> None:
        place = "in the lab (emulated: only ratios mean anything)" if IN_LAB else "natively"
        print(f"\n{self._title}, {place}; {ARCH}, CPUs: {os.cpu_count()}, "
              f"Linux {os.uname().release}\n")
        widths = [max(map(len, column)) for column in zip(*self._rows)]
        for row in (self._rows[0], ["-" * width for width in widths], *self._rows[1:]):
            print("|", " | ".join(map(str.ljust, row, widths)), "|", flush=True)


def rerun_in_lab(*args: str, lab: Lab = Lab()) -> int:
    """Runs this script again in the lab with `args`, and returns its status."""
    sys.stdout.flush()
    return lab.run(["/usr/bin/python3", sys.argv[0], *args])


def need_linux_host(lab: Lab = Lab()) -> None:
    """Returns where Linux guests can run; elsewhere the whole script moves to the lab."""
    if not boots_linux():
        sys.exit(rerun_in_lab(*sys.argv[1:], lab=lab))
