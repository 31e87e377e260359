"""Forks, and the detached monitors that their children are."""

import os
import re
import signal
from pathlib import Path

import pytest

from harness import migrate, wait_until
from harness.api import Api
from harness.disks import busy_disk_guest, carries_on, children, fresh_image, qemu_img
from harness.migration import busy_guest, verify


def finish(parent):
    report = Api(parent.api_sock).get("/job/wait")
    assert (report["kind"], report["status"]) == ("fork", "completed"), report


@pytest.mark.threads
@pytest.mark.arm64
@pytest.mark.slow("arm64")
def test_children_fork_again_migrate_and_outlive_their_parent(vmm, tmp_path):
    parent = busy_guest(vmm, "--cpus", 2, memory="16M")
    first, second = children(parent, 2)
    finish(parent)
    verify(parent)
    parent.control("stop")
    [grandchild] = children(first)
    finish(first)
    verify(first)
    first.control("stop")
    assert second.json("snapshot", tmp_path / "saved")["live"]
    for vm in (grandchild, migrate(second)[0], vmm.restore(tmp_path / "saved")):
        verify(vm)


@pytest.mark.threads("only")
@pytest.mark.parametrize("disk", ["{raw}", "{raw},cow", "{qcow2},format=qcow2,overlay={raw}.top"])
def test_each_has_the_disk_as_it_was(vmm, tmp_path, disk):
    raw, qcow2 = fresh_image(tmp_path / "raw", 16), tmp_path / "qcow2"
    qemu_img("convert", "-c", "-O", "qcow2", raw, qcow2)
    vm = busy_disk_guest(vmm, disk.format(raw=raw, qcow2=qcow2))
    for generation in range(4):
        first, second = children(vm, 2)
        finish(vm)
        if "," in disk:
            assert Api(vm.api_sock).get("/job")["bytes"] < 14 << 20  # without the base
        for each in (vm, first, second):
            carries_on(each, 128)
        for each in (vm, second):
            each.control("stop")
        raw.unlink(missing_ok=True)
        vm = first
    carries_on(migrate(vm)[0], 2048)


@pytest.mark.threads
def test_a_child_is_aged(vmm, tmp_path):
    parent = busy_guest(vmm, keys=",hot=64K,rest=1ms")
    [child] = children(parent, 1, "--aging", "100ms")
    verify(child)
    wait_until(lambda: (child.stats()["working_set_bytes"] or 1 << 30) < 12 << 20)
    verify(child)


def held_fork(vmm):
    """A parent of 1 GiB in the middle of its copy."""
    parent = busy_guest(vmm, memory="1G", keys=",wait=1")
    [child] = children(parent)
    wait_until(lambda: Api(parent.api_sock).get("/job")["done_bytes"])
    return parent, child


@pytest.mark.threads("only")
def test_a_parent_that_is_stopped_finishes_the_copy_first(vmm):
    parent, child = held_fork(vmm)
    assert Api(parent.api_sock).get("/job")["status"] == "running"
    stopper = vmm.spawn("stop", parent.api_sock)
    finish(parent)
    assert stopper.wait() == 0
    verify(child)


@pytest.mark.threads("only")
@pytest.mark.parametrize("how", ["kill", "cancel"])
def test_a_child_never_gets_zeros_for_what_its_parent_did_not_copy(vmm, how):
    parent, child = held_fork(vmm)
    if how == "kill":
        os.kill(parent.pid, signal.SIGKILL)
    else:
        assert Api(parent.api_sock).call("DELETE", "/job")["status"] == "cancelled"
        verify(parent)
    child.send("v")
    assert child.wait() == 1 and "before it had copied all" in child.stderr
    assert "bad" not in child.stdout


@pytest.mark.threads
def test_the_command_leaves_named_children_that_share_memory(vmm):
    assert vmm("run", "--detach", "--name", "mother", "--memory", "64M", "--log-format", "json",
               "--builtin", "memory,access=read,rest=20ms,progress=20ms").stdout == "mother\n"
    vmm.adopt_detached("mother")
    wait_until(lambda: "progress" in vmm("logs", "mother").stdout)
    report = vmm.json("fork", "mother", "--name", "kid", "--count", 3)
    assert [child["name"] for child in report["children"]] == ["kid-1", "kid-2", "kid-3"]
    assert 0 < report["downtime_ms"] < report["total_ms"]
    for child in report["children"]:
        assert vmm.adopt_detached(child["socket"]) == child["pid"]
        wait_until(lambda: len({*re.findall(r"passes=\d+", vmm("logs", child["name"]).stdout)}) > 2)
        private = re.search(r"Anonymous: +(\d+)",
                            Path(f"/proc/{child['pid']}/smaps_rollup").read_text())
        assert int(private[1]) < 4096 and "bad=0" in vmm("logs", child["name"]).stdout
        assert b"--log-format=json" in Path(f"/proc/{child['pid']}/cmdline").read_bytes()
    assert "has the name 'kid-1'" in vmm("fork", "mother", "--name", "kid-1", check=False).stderr
    vmm.adopt_detached(name := vmm("fork", "kid-1").stdout.strip())
    assert name.startswith("kid-1-")
    failed = vmm("fork", "mother", "--name", "x", "--net", "tap=none", check=False)
    assert "no network interface" in failed.stderr and failed.returncode == 1
    assert len(vmm.json("list")["vms"]) == 5


@pytest.mark.threads
def test_a_detached_vm_leaves_its_log_and_its_ending(vmm):
    failed = vmm("run", "--detach", "--builtin", "hello", "--disk", "/none", check=False)
    assert (failed.returncode, failed.stdout) == (1, "") and "/none" in failed.stderr
    name = vmm("run", "--detach", "--memory", "16M", "--builtin", "idle,tick=10ms").stdout.strip()
    vmm.adopt_detached(name)
    vmm.end_later(os.pidfd_open(vmm.json("upgrade", name)["pid"]))
    follower = vmm.spawn("logs", "-f", name)
    follower.expect("ready.*\n(tick.*\n){20}")
    vmm("stop", name)
    assert follower.wait() == 0 and follower.stdout == vmm("logs", name).stdout
    assert vmm.json("wait", name) == {"reason": "stopped", "status": 0}
    assert "nor a log" in vmm("logs", "other", check=False).stderr
