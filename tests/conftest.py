"""Fixtures, and the markers that decide where a test runs (see pytest.ini)."""

import json
import shutil
import signal
import subprocess
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from harness import ARCH, IN_LAB, TIMEOUT_S, Vmm
from harness.devices import root_disk
from harness.host import boots_linux, has_kvm

_VMM = pytest.StashKey[Vmm]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--soak", action="store_true", help="run the soak tests, and only those")
    parser.addoption("--place", help="run only the tests that --plan lists for this place")
    parser.addoption("--plan", type=Path, help="a JSON file to list the tests of each place in")


def _places(item: pytest.Item) -> set[str]:
    """Where a test belongs: `native`, the lab's `stable` or `latest`, and perhaps `arm64` too."""
    marks = {mark.name for mark in item.iter_markers()}
    places = {place for mark, place in (("lab", "stable"), ("lab_latest", "latest"))
              if mark in marks}
    if not places:
        native = "outside" in marks or (boots_linux() if "linux" in marks else has_kvm())
        places = {"native" if native else "stable"}
    if "arm64" in marks and ARCH != "arm64":
        places.add("arm64")
    return places


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    soak = config.getoption("--soak")
    wanted = [item for item in items if bool(item.get_closest_marker("soak")) == soak]
    plan = config.getoption("--plan")
    if place := config.getoption("--place"):
        planned = set(json.loads(plan.read_text())[place])
        wanted = [item for item in wanted if item.nodeid in planned]
        if missing := planned - {item.nodeid for item in wanted}:
            raise pytest.UsageError(f"test ids must be the same everywhere; not here: {missing}")
    elif plan:
        by_place: dict[str, list[str]] = {}
        for item in wanted:
            for place in _places(item):
                by_place.setdefault(place, []).append(item.nodeid)
        plan.write_text(json.dumps(by_place))
        # It needs the network, which the lab lacks.
        if any("debian_disk" in getattr(item, "fixturenames", ()) for item in wanted):
            root_disk()
    config.hook.pytest_deselected(items=list(set(items) - set(wanted)))
    items[:] = wanted


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("x86") and ARCH != "amd64":
        pytest.skip("only for x86-64")
    if not IN_LAB and "native" not in _places(item):
        pytest.skip("needs the lab; run it through ./dev test")
    if IN_LAB == "stable" and _places(item) - {"arm64"} == {"latest"}:
        pytest.skip("needs the lab's latest kernel")


@pytest.fixture(autouse=True)
def _time_limit(request: pytest.FixtureRequest) -> Iterator[None]:
    """Turns a hang into one failure."""
    marker = request.node.get_closest_marker("timeout")
    limit_s = marker.args[0] if marker else 0 if request.config.option.soak else 4 * TIMEOUT_S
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
    with Vmm() as executable:
        request.node.stash[_VMM] = executable
        yield executable


@pytest.fixture
def debian_disk(tmp_path: Path) -> Iterator[Path]:
    """A private copy of a Debian root disk."""
    subprocess.run(["cp", "--sparse=always", root_disk(), tmp_path / "debian"], check=True)
    yield tmp_path / "debian"
    (tmp_path / "debian").unlink()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if report.failed and _VMM in item.stash:
        for process in item.stash[_VMM].processes[-4:]:
            report.sections.append((f"process {process.pid}", process.report()))
