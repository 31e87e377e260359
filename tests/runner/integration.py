"""Sends each pytest test to the place where it can run, one at a time, and watches over it."""

import contextlib
import functools
import json
import os
import pkgutil
import select
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab.host import Lab
from lab.paths import CHECKOUT, LabError, digest, locked

from .build import build
from .report import Report
from .work import Queue, problem_of

# A lab that starts afresh now and then carries little from one test to another.
_SESSION_S = 240
# A test ends itself at its time limit, and then has this long to tidy up and say why.
GRACE_S = 60


@dataclass(frozen=True)
class Test:
    id: str
    limit_s: float  # 0 for none
    needs: Sequence[str]  # functions to call first, outside the lab

    @property
    def name(self) -> str:
        return self.id[self.id.partition("::")[0].rfind("/") + 1:]


class _Lost(Exception):
    """The session has ended or hung."""


class _Session:
    """One runner.serve, on this host or in a boot of a lab."""

    def __init__(self, lab: Lab | None, options: Sequence[str]) -> None:
        inside = [sys.executable, "-m", "lab", *lab.flags(), "--"] if lab else []
        self._process = subprocess.Popen(
            ["setpriv", "--pdeathsig", "INT", *inside, sys.executable, "-m", "runner.serve",
             *options], cwd=CHECKOUT, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
            start_new_session=True)

    def receive(self, limit_s: float = 0) -> Any:
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], limit_s or None)[0]:
            raise _Lost(f"it hung: there was no answer within {limit_s:g} s")
        if not (line := self._process.stdout.readline()).endswith(b"\n"):
            raise _Lost(f"its session ended with status {self._process.wait()}; see above")
        return json.loads(line)

    def run(self, test: Test, following: Test | None) -> Any:
        assert self._process.stdin
        request = json.dumps([test.id, following and following.id]) + "\n"
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), request.encode())
        return self.receive(test.limit_s and test.limit_s + GRACE_S)

    def close(self) -> None:
        """Also ends whatever its tests left running."""
        with self._process, contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


@functools.cache
def _call_once(function: str) -> str | None:
    try:
        pkgutil.resolve_name(function)()
    except Exception:
        return traceback.format_exc()
    return None


def _prepare(test: Test, report: Report) -> str | None:
    """Makes what the test needs, or returns the problem."""
    for function in test.needs:
        with report.doing("preparing", function), locked(f"needs-{digest(CHECKOUT, function)}"):
            if problem := _call_once(function):
                return problem
    return None


class Place(Queue[Test]):
    """The tests of this host, or of one kind of lab."""

    def __init__(self, lab: Lab | None, tests: Sequence[Test], options: Sequence[str]) -> None:
        super().__init__(f"lab {lab.arch} {lab.kernel}" if lab else "native", tests)
        self._lab, self._options = lab, options

    def _take_prepared(self, report: Report) -> Test | None:
        while (test := self.take()) and (problem := _prepare(test, report)):
            report.check(self.name, test.name, problem)
        return test

    def take_turn(self, report: Report) -> None:
        if not (test := self._take_prepared(report)):
            return
        with contextlib.ExitStack() as stack:
            with report.doing(self.name, "starting"):
                if self._lab:
                    build(self._lab.arch)
                session = _Session(self._lab, self._options)
                stack.callback(session.close)
                try:
                    session.receive()
                except _Lost as lost:
                    raise LabError(f"before {test.name}, {lost}") from None
            self._run_from(test, session, report)

    def _run_from(self, test: Test | None, session: _Session, report: Report) -> None:
        end = time.monotonic() + _SESSION_S
        while test:
            following = self._take_prepared(report) if time.monotonic() < end else None
            with report.doing(self.name, test.name):
                try:
                    answer = session.run(test, following)
                except _Lost as lost:
                    report.check(self.name, test.name, str(lost))
                    self.items.extendleft([following] if following else [])
                    return
                if answer["passed"] or not answer["skipped"]:
                    report.check(self.name, test.name, answer["problem"], answer["passed"])
                for name, reason in answer["skipped"].items():
                    report.skip(self.name, name, reason)
            test = following


def places(args: Sequence[str], report: Report) -> list[Place]:
    """Collects the tests that pytest's `args` choose. See conftest.py for the rules."""
    with tempfile.NamedTemporaryFile("r") as file, report.doing("preparing", "collecting"):
        if problem := problem_of(sys.executable, "-m", "pytest", "-qq", "--collect-only",
                                 f"--plan={file.name}", *args):
            raise LabError(problem)
        plan = json.loads(Path(file.name).read_text())
    options = [arg for arg in args if arg in ("-s", "-l", "--soak") or arg.startswith("--tb=")]
    found = [Place(Lab(*place.split()) if place != "native" else None,
                   [Test(**test) for test in tests], options)
             for place, tests in plan["places"].items()]
    report.say("to run: " + ", ".join(f"{len(place.items)} in {place.name}" for place in found)
               + (f"; --all would add {plan['left_out']}" if plan["left_out"] else ""))
    return found
