"""The suite cannot pass by accident, and one bad test costs no other its result."""

import re

import pytest

from harness import CHECKOUT, Process

pytestmark = pytest.mark.outside

# With one thread, so that the tests share a session until one of them ends it.
RUN = """
import sys
from runner import integration, report, work
integration.GRACE_S = 5
results = report.Report()
work.work_through(integration.places(sys.argv[1:], results), results, threads=1)
sys.exit(results.summarize())
"""


def run(*args):
    with Process(["/usr/bin/python3", "-c", RUN, *args], cwd=CHECKOUT) as runner:
        runner.wait(200)
    verdicts = re.findall(r"^ *\d+:\d+ (ok|FAILED|skipped) .*::test_(\S+)$", runner.stdout, re.M)
    return runner, {name: verdict for verdict, name in verdicts}


def test_each_mishap_is_named_and_costs_one_test():
    runner, verdicts = run("tests/integration/mishaps.py", "-k", "native")
    assert verdicts == {
        "native_first": "ok", "native_skip": "FAILED", "native_xfail": "FAILED",
        "native_teardown": "FAILED", "native_sleep": "FAILED", "native_deaf_sleep": "FAILED",
        "native_crash": "FAILED", "native_last": "ok"}, runner.report()
    for words in ("does not expect here: not today", "still running after 1 s", "it hung",
                  "ended with status -9"):
        assert words in runner.stdout
    assert runner.popen.returncode == 1
    assert runner.stdout.endswith("\n2 passed, 6 failed, 0 skipped\n")


@pytest.mark.slow
def test_the_death_of_a_lab_costs_one_test():
    runner, verdicts = run("tests/integration/mishaps.py", "-k", "in_the_lab")
    assert verdicts == {"in_the_lab_before": "ok", "in_the_lab_panic": "FAILED",
                        "in_the_lab_after": "ok"}, runner.report()
    assert "the lab itself died" in runner.stderr


def test_choosing_nothing_is_a_failure():
    runner, _ = run("tests/integration/mishaps.py", "-k", "no_such_test")
    assert runner.popen.returncode and "no test was chosen" in runner.stderr
