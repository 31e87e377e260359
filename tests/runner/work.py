"""Queues of checks, and the threads that empty them side by side."""

import os
import signal
import subprocess
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Generic, TypeVar

from lab.paths import LabError

from .report import Report

_T = TypeVar("_T")

# A name, and what returns its problem or None.
Check = tuple[str, Callable[[], str | None]]


class Queue(Generic[_T]):
    """The work of one group. Several threads may take turns at it at once."""

    def __init__(self, name: str, items: Iterable[_T]) -> None:
        self.name = name
        self.items = deque(items)

    def take(self) -> _T | None:
        try:
            return self.items.popleft()
        except IndexError:
            return None

    def take_turn(self, report: Report) -> None:
        """Does some of the work. A LabError means that none of the rest can be done."""
        raise NotImplementedError


class Checks(Queue[Check]):
    def take_turn(self, report: Report) -> None:
        if check := self.take():
            name, find_problem = check
            with report.doing(self.name, name):
                report.check(self.name, name, find_problem())


def problem_of(*command: str | Path, **options: Any) -> str | None:
    """The output of a command if it fails."""
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
                          stderr=subprocess.STDOUT, text=True, errors="replace", **options)
    return done.stdout if done.returncode else None


def work_through(queues: Sequence[Queue[Any]], report: Report, threads: int = 0,
                 fillers: Sequence[Queue[Any]] = ()) -> None:
    """By default with a thread for each CPU. Threads share a queue only when no other is left.

    `fillers` come last, but one more thread works at them at the lowest priority, since many tests
    mostly wait.
    """
    threads = threads or len(os.sched_getaffinity(0))
    lock = threading.Lock()
    hands: Counter[Queue[Any]] = Counter()
    # An exception would wait for the threads, whereas their children end with this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    def work(index: int) -> None:
        if index == threads:
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        while True:
            with lock:
                waiting = [queue for queue in queues if queue.items and index < threads]
                queue = min(waiting or (queue for queue in fillers if queue.items),
                            key=hands.__getitem__, default=None)
                if queue is None:
                    return
                hands[queue] += 1
            try:
                queue.take_turn(report)
            except LabError as error:
                report.check(queue.name, f"{len(queue.items)} more could not run", str(error))
                queue.items.clear()
            with lock:
                hands[queue] -= 1

    with ThreadPoolExecutor(threads + 1) as pool:
        list(pool.map(work, range(threads + bool(fillers))))
