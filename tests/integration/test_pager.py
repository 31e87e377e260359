"""The pager's unit tests on other kernels, and with more seeds."""

import os
import subprocess

import pytest

from harness import build_dir


def run_unit(name, **env):
    done = subprocess.run([build_dir() / "tests/unit" / name], env=os.environ | env, text=True,
                          stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert done.returncode == 0 and "SKIPPED" not in done.stdout, done.stdout


@pytest.mark.lab_latest
def test_races_under_read_write_protection():
    run_unit("pager_test")
    run_unit("pager_race_test", PAGER_CASES="small_anonymous_memory")


@pytest.mark.no_kvm
@pytest.mark.soak
def test_many_seeds():
    run_unit("pager_race_test", PAGER_SEEDS="100")
