"""Decides from its markers where a test runs: `native`, or in the labs named `ARCH KERNEL`."""

from collections.abc import Callable, Iterable
from typing import Any

import pytest

from lab.paths import ARCH

from .devices import root_disk
from .host import boots_linux, has_kvm, has_userfaultfd
from .process import LAB_TIMEOUT_S, NATIVE_TIMEOUT_S

NATIVE = "native"
_STABLE, _LATEST, _OLDEST = (f"{ARCH} {kernel}" for kernel in ("stable", "latest", "oldest"))
_ARM64 = "arm64 stable"
# The order to start them in: one that is left for last is shared by every CPU.
_ORDER = [_ARM64, _LATEST, _OLDEST, NATIVE, _STABLE]


def needs(function: Callable[[], object]) -> pytest.MarkDecorator:
    """Marks a test for which `function` is first called outside the lab, once in a run.

    The lab has no network, and compiles slowly. It can read the cache and the build folder.
    The runner imports `function`, so it cannot be in a test file.
    """
    return pytest.mark.needs.with_args(function)


def _fits_here(marks: set[str]) -> bool:
    if "outside" in marks:
        return True
    if "linux" in marks:
        return boots_linux()
    return has_userfaultfd() if marks & {"no_kvm", "on_threads"} else has_kvm()


def places(item: pytest.Item, only_in: str = "") -> set[str]:
    """Everywhere that --all runs it."""
    marks = {mark.name for mark in item.iter_markers()}
    if "on_threads" in marks:
        marks.discard("arm64")
    found = {place for mark, place in (("lab", _STABLE), ("lab_latest", _LATEST)) if mark in marks}
    if only_in:
        other_kernel = found == {_LATEST} and only_in.split()[1] in ("stable", "oldest")
        found = set() if "outside" in marks or other_kernel else {only_in}
    else:
        found = found or {NATIVE if _fits_here(marks) else _STABLE}
        if "arm64" in marks and ARCH != "arm64":
            found.add(_ARM64)
        if marks & {"arm64", "lab_oldest"} and "outside" not in marks:
            found.add(_OLDEST)
    return {place for place in found
            if "x86" not in marks or (ARCH if place == NATIVE else place).startswith("amd64")}


def _is_slow(item: pytest.Item, place: str) -> bool:
    words = set(place.split()) | (set() if place == NATIVE else {"lab"})
    return any(not mark.args or words.intersection(mark.args) for mark in item.iter_markers("slow"))


def time_limit_s(item: pytest.Item, in_lab: bool) -> float:
    """0 for none. It outlasts one wait, which would say more about what went wrong."""
    if marker := item.get_closest_marker("timeout"):
        return float(marker.args[0])
    if item.get_closest_marker("soak"):
        return 0
    return 1.5 * LAB_TIMEOUT_S if in_lab else 4 * NATIVE_TIMEOUT_S


def _preparations(item: pytest.Item) -> list[str]:
    functions = [mark.args[0] for mark in item.iter_markers("needs")]
    if "debian_disk" in getattr(item, "fixturenames", ()):
        functions.append(root_disk)
    return [f"{function.__module__}:{function.__name__}" for function in functions]


def plan(items: Iterable[pytest.Item], only_in: str, everything: bool, named: bool) -> Any:
    """The tests of each place, and how many runs were left out as slow."""
    tests: dict[str, list[Any]] = {place: [] for place in (*_ORDER, only_in)}
    left_out = 0
    for item in items:
        for place in places(item, only_in):
            slow = _is_slow(item, place) and not named
            if (slow or (place == _OLDEST and not only_in)) and not everything:
                left_out += 1
            else:
                tests[place].append({"id": item.nodeid, "needs": _preparations(item),
                                     "limit_s": time_limit_s(item, place != NATIVE)})
    return {"places": {place: found for place, found in tests.items() if found},
            "left_out": left_out}
