"""Sends each pytest test to the place where it can run, with one lab boot for each place."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from lab.host import Lab
from lab.paths import CHECKOUT, LabError

from .build import build
from .groups import Group, Job, problem_of

_PYTEST = ["/usr/bin/python3", "-m", "pytest", "-q"]

# Slowest first, which is the best order to start them in.
_PLACES = {"stable": Lab(), "arm64": Lab("arm64"), "native": None, "latest": Lab(kernel="latest")}


def _count(group: Group, report: Path, status: int) -> None:
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else []:
        name = f"{case.get('classname', '').rpartition('.')[2]}::{case.get('name')}"
        if case.find("failure") is not None or case.find("error") is not None:
            group.failed.append(name)
        elif (skip := case.find("skipped")) is not None:
            group.skipped.append(f"{name}: {skip.get('message')}")
        else:
            group.passed += 1
    if status and not group.failed:
        group.failed.append(f"pytest exited with status {status}")


def _run(args: Sequence[str], report: Path, lab: Lab | None, group: Group) -> None:
    command = [*_PYTEST, f"--junitxml={report}", *args]
    if lab:
        build(lab.arch)
        status = lab.run(command, stdout=group.log, stderr=group.log)
    else:
        status = group.call(*command)
    _count(group, report, status)


def jobs(args: Sequence[str], scratch: Path, only: Lab | None = None) -> dict[str, Job]:
    """A job for each place that the chosen tests need, or one that runs them all in `only`."""
    if only:
        return {f"lab {only.arch} {only.kernel}":
                functools.partial(_run, args, scratch / "report.xml", only)}
    plan_file = scratch / "plan.json"
    if problem := problem_of(*_PYTEST, "--collect-only", f"--plan={plan_file}", *args):
        raise LabError(problem)
    plan = json.loads(plan_file.read_text())
    every_file = {test.partition("::")[0] for tests in plan.values() for test in tests}
    found: dict[str, Job] = {}
    for place, lab in _PLACES.items():
        if place in plan:
            # Importing a file is slow under emulation, so leave out those with nothing to run.
            unused = every_file - {test.partition("::")[0] for test in plan[place]}
            options = [f"--plan={plan_file}", f"--place={place}", *args,
                       *(f"--ignore={CHECKOUT / name}" for name in unused)]
            found[f"lab {lab.arch} {lab.kernel}" if lab else "native"] = functools.partial(
                _run, options, scratch / f"{place}.xml", lab)
    return found
