"""Prints each result as it comes and what is taking long, and adds up the results."""

import contextlib
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

_QUIET_S = 20
_GIST_LINES = 4


@dataclass
class _Group:
    passed: int = 0
    failed: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    seconds: float = 0


def _gist(problem: str) -> str:
    """Where a check failed and why, for a reader who has only the end of the output."""
    lines = problem.splitlines()
    chosen = [line for line in lines if re.match(r"E  |\S+\.py:\d+: in test_", line)] or lines
    return "".join(f"\n        {line[:160]}" for line in chosen[:_GIST_LINES])


class Report:
    """Any thread may call it. A group is a place where tests run, or a kind of check."""

    def __init__(self) -> None:
        self._groups: defaultdict[str, _Group] = defaultdict(_Group)
        self._lock = threading.RLock()
        self._doing: dict[int, tuple[str, float]] = {}
        self._start = self._last_said = time.monotonic()
        threading.Thread(target=self._break_silences, daemon=True).start()

    def say(self, text: str, detail: str = "") -> None:
        with self._lock:
            self._last_said = time.monotonic()
            minutes, seconds = divmod(int(self._last_said - self._start), 60)
            print(f"{minutes:2}:{seconds:02} {text}\n{detail}".rstrip(), flush=True)

    def _break_silences(self) -> None:
        while True:
            time.sleep(_QUIET_S / 4)
            with self._lock:
                now = time.monotonic()
                if self._doing and now - self._last_said >= _QUIET_S:
                    self.say("busy    " + "; ".join(f"{what}, for {now - since:.0f} s"
                                                    for what, since in self._doing.values()))

    @contextlib.contextmanager
    def doing(self, group: str, name: str) -> Iterator[None]:
        """Names what this thread is busy with, and charges the time to the group."""
        start = time.monotonic()
        with self._lock:
            self._doing[threading.get_ident()] = (f"{group}: {name}", start)
        try:
            yield
        finally:
            with self._lock:
                del self._doing[threading.get_ident()]
                self._groups[group].seconds += time.monotonic() - start

    def _line(self, verdict: str, group: str, name: str, detail: str = "") -> None:
        _, since = self._doing.get(threading.get_ident(), ("", time.monotonic()))
        self.say(f"{verdict:7}{time.monotonic() - since:6.1f} s  {group}: {name}", detail)

    def check(self, group: str, name: str, problem: str | None, cases: int = 1) -> None:
        """Counts a check of so many cases, which passed if there is no problem."""
        with self._lock:
            if problem is None:
                self._groups[group].passed += cases
            else:
                self._groups[group].failed.append(name + _gist(problem))
            self._line("ok" if problem is None else "FAILED", group, name, problem or "")

    def skip(self, group: str, name: str, reason: str) -> None:
        with self._lock:
            self._groups[group].skipped.append(f"{name}: {reason}")
            self._line("skipped", group, name)

    @property
    def failures(self) -> int:
        return sum(len(group.failed) for group in self._groups.values())

    def summarize(self) -> int:
        """Prints the totals last, and returns the exit status."""
        self.say("done")
        groups = self._groups.values()
        for name, group in self._groups.items():
            print(f"{name:24}{group.seconds:6.0f} s{group.passed:7} ok")
            for line in group.skipped:
                print(f"    skipped: {line}")
            for line in group.failed:
                print(f"    FAILED: {line}")
        print(f"{sum(group.passed for group in groups)} passed, {self.failures} failed, "
              f"{sum(len(group.skipped) for group in groups)} skipped")
        return 1 if self.failures else 0
