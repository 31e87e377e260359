"""Tests that go wrong in every way, for test_runner.py. The suite does not collect this file."""

import os
import signal
import time
from pathlib import Path

import pytest

outside = pytest.mark.outside


@outside
def test_native_first(tmp_path):
    assert tmp_path.is_dir()


@outside
def test_native_skip():
    pytest.skip("not today")


@outside
def test_native_xfail():
    pytest.xfail("known to be broken")


@outside
def test_native_teardown(request):
    request.addfinalizer(lambda: 1 / 0)


@outside
@pytest.mark.timeout(1)
def test_native_sleep():
    time.sleep(600)


@outside
@pytest.mark.timeout(1)
def test_native_deaf_sleep():
    signal.alarm(0)
    time.sleep(600)


@outside
def test_native_crash():
    os.kill(os.getpid(), signal.SIGKILL)


@outside
def test_native_last(tmp_path):
    assert tmp_path.is_dir()


@pytest.mark.lab
def test_in_the_lab_before():
    Path("/run/mark").touch(exist_ok=False)


@pytest.mark.lab
def test_in_the_lab_panic():
    assert Path("/run/mark").exists()
    Path("/proc/sysrq-trigger").write_text("c")


@pytest.mark.lab
def test_in_the_lab_after():
    assert not Path("/run/mark").exists()
