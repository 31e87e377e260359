"""The lab keeps its promises, since other tests' verdicts rest on them."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import CHECKOUT, Process, wait_until
from lab.host import Lab

LAB = [CHECKOUT / "dev", "lab", "--memory", "512M", "--"]
LAB_TIMEOUT_S = 300
outside = pytest.mark.outside


@outside
def test_streams_status_and_folder_are_passed_on(tmp_path):
    folder = tmp_path / "a b"
    folder.mkdir()
    data = os.urandom(1 << 20)
    script = 'sleep 600 & cat; echo "$1" >&2; pwd > here; exit 7'
    done = subprocess.run([*LAB, "sh", "-c", script, "sh", "it's $HOME"], cwd=folder, input=data,
                          capture_output=True, timeout=LAB_TIMEOUT_S)
    assert (done.returncode, done.stderr) == (7, b"it's $HOME\n")
    assert done.stdout == data
    assert (folder / "here").read_text() == f"{folder}\n"


@outside
def test_death_of_the_lab_is_told_from_failure_of_the_command():
    with Process([*LAB, "sh", "-c", "echo c > /proc/sysrq-trigger"]) as lab:
        assert lab.wait(LAB_TIMEOUT_S) == 199
        assert "Kernel panic" in lab.stderr
        assert "the lab itself died" in lab.stderr


@outside
def test_killing_the_lab_leaves_no_process():
    def alive(pid):
        try:
            return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
        except OSError:
            return False

    with Process([*LAB, "sh", "-c", "echo up; sleep 600"]) as lab:
        lab.expect("up", LAB_TIMEOUT_S)
        children = subprocess.check_output(["pgrep", "-P", str(lab.pid)], text=True).split()
        assert len(children) == 2  # QEMU and its file server
        lab.kill()
        wait_until(lambda: not any(map(alive, children)))


def exit_storm(lab, seconds):
    with tempfile.TemporaryFile() as output:
        assert lab.run([lab.program("exit_storm"), str(seconds)], stdout=output) == 0
        output.seek(0)
        return int(output.read().split()[1])


@outside
@pytest.mark.x86
@pytest.mark.slow
@pytest.mark.timeout(LAB_TIMEOUT_S)
def test_an_interrupt_that_the_emulator_loses_does_not_hang_the_lab():
    assert exit_storm(Lab(memory_mib=512), 60) > 1000


@pytest.mark.lab
@pytest.mark.lab_latest
@pytest.mark.arm64
def test_the_lab_is_a_complete_host():
    for device in ("kvm", "userfaultfd", "net/tun", "loop-control"):
        os.close(os.open(f"/dev/{device}", os.O_RDWR))
    assert "memory" in Path("/sys/fs/cgroup/cgroup.controllers").read_text().split()
    assert Path("/sys/kernel/debug/kvm").is_dir()
    subprocess.run(["modprobe", "veth"], check=True)
    assert Path("/sys/module/veth").is_dir()
