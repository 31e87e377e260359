"""The pager alone, with plain threads as vCPUs, beside a bare loop of read() and UFFDIO_COPY."""

import argparse
import os
import statistics
import subprocess
from functools import partial

from harness import build_dir
from harness.bench import Table, alternate


def rate(kind: str, threads: int, cpus: set[int]) -> float:
    return float(subprocess.check_output([build_dir() / "tests/pager-alone", kind, str(threads),
                                          "64"], preexec_fn=lambda: os.sched_setaffinity(0, cpus)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench pager", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    every = os.sched_getaffinity(0)
    table = Table("One page for each fault, 64 MiB for each thread", "pager", "bare loop",
                  guest="plain threads")
    for case, threads, cpus in (("1 thread, on one CPU with its handler", 1, {min(every)}),
                                ("1 thread", 1, every), ("2 threads", 2, every)):
        runs = alternate({kind: partial(rate, kind, threads, cpus) for kind in ("pager", "bare")},
                         rounds)
        table.add(case, "pages/s", statistics.median(runs["pager"]),
                  statistics.median(runs["bare"]), at_least=0.9)
    table.print()


if __name__ == "__main__":
    main()
