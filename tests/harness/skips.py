"""The skips that are expected, each with its condition. Any other skip is a failure."""

import os
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path

from .host import boots_linux
from .kernel import RELEASE


def _not_root() -> bool:
    return os.geteuid() != 0


def _no_huge_pages() -> bool:
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    return not setting.exists() or "[never]" in setting.read_text()


def cannot_age_huge_pages() -> bool:
    return RELEASE < (6, 8) or _no_huge_pages()


# A pattern for the test's name, words of its reason, and what must hold where it runs.
_EXPECTED: list[tuple[str, str, Callable[[], bool]]] = [
    ("test_aging.py::*", "--user needs root", _not_root),
    ("test_packages.py::*", "needs root", _not_root),
    ("test_migrate.py::test_split_huge_pages_are_mended", "no transparent huge", _no_huge_pages),
    ("*", "cannot age huge pages", cannot_age_huge_pages),
    ("test_exit_mode.py::*_under_shadow_paging", "two-dimensional paging", boots_linux),
    ("tsan/library_test::a_foreign_sigbus_*", "ThreadSanitizer holds signals", lambda: True),
]


def is_expected(name: str, reason: str) -> bool:
    return any(fnmatchcase(name, pattern) and words in reason and condition()
               for pattern, words, condition in _EXPECTED)
