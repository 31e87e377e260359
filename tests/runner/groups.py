"""Runs groups of checks side by side, and adds up their results."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from lab.paths import LabError


@dataclass
class Group:
    """What a group has found so far, and where its output goes."""
    name: str
    log: IO[bytes]
    passed: int = 0
    failed: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    seconds: float = 0

    def say(self, text: str) -> None:
        self.log.write(text.encode() + b"\n")
        self.log.flush()

    def call(self, *command: str | Path, **options: Any) -> int:
        return subprocess.call(command, stdin=subprocess.DEVNULL, stdout=self.log,
                               stderr=self.log, **options)

    def check(self, name: str, problem: str | None) -> None:
        """Counts one check, which passed if there is no problem."""
        if problem is None:
            self.passed += 1
        else:
            self.say(problem)
            self.failed.append(name)


Job = Callable[[Group], object]


def problem_of(*command: str | Path, **options: Any) -> str | None:
    """The output of a command if it fails."""
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
                          stderr=subprocess.STDOUT, text=True, errors="replace", **options)
    return done.stdout if done.returncode else None


def run_group(name: str, job: Job, log: IO[bytes] = sys.stdout.buffer) -> Group:
    group = Group(name, log)
    start = time.monotonic()
    group.say(f"== {name}")
    try:
        job(group)
    except LabError as error:
        group.check("could not run", str(error))
    group.seconds = time.monotonic() - start
    return group


def run_side_by_side(jobs: Mapping[str, Job]) -> list[Group]:
    """Starts the jobs in order, one for each CPU, and prints each one's output when it ends."""
    printing = threading.Lock()
    # An exception would wait for the threads, whereas the labs die with this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    def run(name: str) -> Group:
        with tempfile.TemporaryFile(buffering=0) as log:
            group = run_group(name, jobs[name], log)
            log.seek(0)
            with printing:
                shutil.copyfileobj(log, sys.stdout.buffer)
                sys.stdout.flush()
        return group

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(run, jobs))


def summarize(groups: list[Group]) -> int:
    """Prints the totals last, and returns the exit status."""
    print()
    for group in groups:
        print(f"{group.name:24}{group.seconds:6.0f} s{group.passed:7} ok")
        for line in group.skipped:
            print(f"    skipped: {line}")
        for line in group.failed:
            print(f"    FAILED: {line}")
    failed = sum(len(group.failed) for group in groups)
    print(f"{sum(group.passed for group in groups)} passed, {failed} failed, "
          f"{sum(len(group.skipped) for group in groups)} skipped")
    return 1 if failed else 0
