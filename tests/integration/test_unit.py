"""The cmocka programs of tests/unit, plainly and under ThreadSanitizer."""

import os
import re

import pytest

from harness import CHECKOUT, Process, build_dir
from harness.placement import needs
from harness.skips import is_expected
from runner.build import TSAN_DIR, build_tsan

LIMIT_S = 900
# A case gives its reason by printing it before it skips.
SKIP = re.compile(r"\[ RUN      \] (\S+)\n((?:[^[].*\n)*)\[  SKIPPED \] \1\n")

pytestmark = pytest.mark.timeout(LIMIT_S + 10)


def programs(*kvm_marks):
    for source in sorted(CHECKOUT.glob("tests/unit/*_test.c")):
        needs_kvm = re.search(r"unit/guest\.h|/dev/kvm", source.read_text())
        yield pytest.param(source.stem, marks=kvm_marks if needs_kvm else pytest.mark.no_kvm)


def run_cases(command, label, record_property):
    with Process(command, env={"TSAN_OPTIONS": "halt_on_error=1", **os.environ},
                 cwd=build_dir()) as program:
        assert program.wait(LIMIT_S) == 0, f"{program.report()}\n{program.stderr[-20000:]}"
    skips = {f"{label}::{case}": why.strip() for case, why in SKIP.findall(program.stdout)}
    passed = program.stdout.count("[       OK ]")
    assert passed and passed + len(skips) == program.stdout.count("[ RUN      ]"), program.report()
    assert not {name: why for name, why in skips.items() if not is_expected(name, why)}
    record_property("passed", passed)
    record_property("skipped", skips)


@pytest.mark.parametrize("name", programs())
def test_plainly(name, record_property):
    run_cases([build_dir() / "tests/unit" / name], name, record_property)


@needs(build_tsan)
@pytest.mark.parametrize("name", programs(pytest.mark.slow("lab")))
def test_under_thread_sanitizer(name, record_property):
    # GCC's ThreadSanitizer cannot cope with the address randomization of recent kernels.
    run_cases(["setarch", "-R", TSAN_DIR / "tests/unit" / name], f"tsan/{name}", record_property)
