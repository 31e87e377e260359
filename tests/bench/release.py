"""This build beside the last release, alternating: nothing may be more than 5% worse."""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from bench import migrate, snapshot
from harness import Vmm
from harness.aging import ask, run_workload
from harness.api import spec
from harness.bench import Table, medians
from harness.host import has_kvm
from harness.released import released_vmm
from harness.snapshots import start_workload

Measure = Callable[[], Mapping[str, float]]
# The figures' targets, where they are not 1.05.
TARGETS = {"Longest stall in a live snapshot of 2 GiB, ms": 0.2}


def startup(vmm: Vmm, _: Path) -> Iterator[Measure]:
    def measure() -> dict[str, float]:
        with vmm.run("--builtin", "idle") as vm:
            vm.expect("ready")
            return {"Boot to first output, ms": snapshot.elapsed_ms(vm)}

    yield measure


def moving(vmm: Vmm, _: Path) -> Iterator[Measure]:
    def measure() -> dict[str, float]:
        routes = {"Unix socket": migrate.Route(), "TCP": migrate.Route("127.0.0.1"),
                  "TLS": migrate.Route("127.0.0.1", tls=True)}
        runs = {name: migrate.Ours(vmm, route).measure(512) for name, route in routes.items()}
        return {**{f"Postcopy of 512 MiB, {name}, ms": runs[name]["total_ms"] for name in runs},
                "Its downtime, ms": runs["Unix socket"]["downtime_ms"]}

    yield measure


def restoring(vmm: Vmm, folder: Path) -> Iterator[Measure]:
    path = snapshot.save(vmm, folder / "snap", snapshot.TALKATIVE, 1024)
    yield lambda: {f"Restore of 1 GiB, {load}, ms":
                   snapshot.first_output_ms(vmm.restore(path, "--load", load))
                   for load in ("lazy", "map", "eager")}


def saving(vmm: Vmm, folder: Path) -> Iterator[Measure]:
    def measure() -> dict[str, float]:
        vm.control("resume")
        live = snapshot.save_and_time(vm, folder)
        paused = snapshot.save_and_time(vm, folder, "--pause")
        vm.control("pause")
        return {"Live snapshot of 2 GiB, ms": live["total"], "Its pause, ms": live["pause"],
                "Longest stall in a live snapshot of 2 GiB, ms": live["stall"],
                "A write by the guest meanwhile, us": live["write_us"],
                "Paused snapshot of 2 GiB, ms": paused["total"]}

    with start_workload(vmm, snapshot.WRITER, memory="2G") as vm:
        vm.control("pause")
        yield measure


def paging(vmm: Vmm, _: Path) -> Iterator[Measure]:
    cases = {"a handler": "-b 32M", "exits": "-b 32M --faults exit", "prefetch": "--prefetch auto"}
    yield lambda: {f"A page on demand, with {name}, us": 1e6 / vmm.json(
        "stress", "-u", "MINOR", "-s", "shmem", "-b", "128M", *flags.split())["pages_per_sec"]
        for name, flags in cases.items()}


def aging(vmm: Vmm, _: Path) -> Iterator[Measure]:
    def measure() -> dict[str, float]:
        with run_workload(vmm, "--aging", "250ms", size=256, hot=24) as vm:
            ask(vm, "s")
            time.sleep(1.5)
            touch_us = 1e6 / ask(vm, "s")["per_sec"]
            ask(vm, "h")
            start = time.perf_counter()
            vm.control("reclaim", "256M")
            return {"A touch by an aged guest, us": touch_us,
                    "Evicting 256 MiB, ms": (time.perf_counter() - start) * 1000,
                    "Bringing it back, ms": ask(vm, "v")["us"] / 1000}

    yield measure


CASES = {case.__name__: (case, rounds) for case, rounds in (
    (startup, 41), (moving, 9), (restoring, 11), (saving, 5), (paging, 7), (aging, 5))}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench release", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE",
                        help=f"{', '.join(CASES)}; default: all")
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    if not has_kvm():
        parser.exit(message="left out: the release runs only on KVM\n")

    spec()  # or the first request would be timed with it
    table = Table("This build against the last release", "now", "released")
    for case, rounds in (CASES[name] for name in options.cases or CASES):
        with contextlib.ExitStack() as stack:
            contenders = {}
            for name, path in (("now", None), ("released", released_vmm())):
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
                contenders[name] = stack.enter_context(contextlib.contextmanager(
                    partial(case, stack.enter_context(Vmm(path)), folder))())
            result = medians(contenders, options.rounds or rounds)
        for figure, value in result["now"].items():
            label, unit = figure.rsplit(", ", 1)
            table.add(label, unit, value, result["released"][figure],
                      at_most=TARGETS.get(figure, 1.05))
    table.print()


if __name__ == "__main__":
    main()
