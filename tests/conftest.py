"""Fixtures, and what the markers of pytest.ini do."""

import json
import shutil
import signal
import subprocess
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from harness import IN_LAB, Vmm, placement
from harness.devices import root_disk
from harness.s3 import Server, serve
from harness.skips import is_expected
from harness.vm import threads_vmm

_VMM = pytest.StashKey[Vmm]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--soak", action="store_true", help="run the soak tests, and only those")
    parser.addoption("--all", action="store_true", help="run the slow tests too")
    parser.addoption("--only-in", default="", metavar="'ARCH KERNEL'", help="run in this lab")
    parser.addoption("--plan", type=Path, help="a JSON file to list the tests of each place in")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("threads"):
        on_threads = pytest.param("threads", marks=pytest.mark.on_threads)
        metafunc.parametrize("vmm", [on_threads] if marker.args else ["kvm", on_threads],
                             indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    items[:] = [item for item in items
                if bool(item.get_closest_marker("soak")) == config.option.soak]
    if config.option.plan:
        named = config.option.keyword or any("::" in arg for arg in config.args)
        plan = placement.plan(items, config.option.only_in, config.option.all, bool(named))
        if not plan["places"]:
            raise pytest.UsageError("no test was chosen"
                                    + ("; --all has some" if plan["left_out"] else ""))
        config.option.plan.write_text(json.dumps(plan))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if not IN_LAB and placement.NATIVE not in placement.places(item):
        pytest.fail("this test needs the lab; run it through ./dev test", pytrace=False)


@pytest.fixture(autouse=True)
def _time_limit(request: pytest.FixtureRequest) -> Iterator[None]:
    """Turns a hang into one failure."""
    limit_s = placement.time_limit_s(request.node, bool(IN_LAB))
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"still running after {limit_s:g} s"))
    signal.alarm(int(limit_s))
    yield
    signal.alarm(0)


@pytest.fixture
def tmp_path(tmp_path: Path) -> Iterator[Path]:
    """In the lab it is in memory, so each test gives it back."""
    yield tmp_path
    if IN_LAB:
        shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture
def vmm(request: pytest.FixtureRequest) -> Iterator[Vmm]:
    """The executable under test. Whatever is started through it ends with the test."""
    with Vmm(threads_vmm() if getattr(request, "param", "") == "threads" else None) as executable:
        request.node.stash[_VMM] = executable
        yield executable


@pytest.fixture
def s3(vmm: Vmm) -> Iterator[Server]:
    with serve(vmm) as server:
        yield server


@pytest.fixture
def debian_disk(tmp_path: Path) -> Iterator[Path]:
    """A private copy of a Debian root disk."""
    subprocess.run(["cp", "--sparse=always", root_disk(), tmp_path / "debian"], check=True)
    yield tmp_path / "debian"
    (tmp_path / "debian").unlink()


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report() -> Generator[None, Any, None]:
    report = (yield).get_result()
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"a file may not skip: {report.longrepr}"


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if report.skipped:
        name = f"{item.path.name}::{item.name}"
        reason = getattr(report, "wasxfail", None) or report.longreprtext
        if isinstance(report.longrepr, tuple):
            reason = report.longrepr[2].removeprefix("Skipped: ")
        if is_expected(name, reason):
            item.user_properties += [("passed", 0), ("skipped", {name: reason})]
        else:
            report.outcome = "failed"
            report.longrepr = f"a skip that tests/harness/skips.py does not expect here: {reason}"
    if report.failed and _VMM in item.stash:
        for process in item.stash[_VMM].processes[-4:]:
            report.sections.append((f"process {process.pid}", process.report()))
