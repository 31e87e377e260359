"""Checkpoints and rollback."""

import mmap
import subprocess

import pytest

from harness import migrate, wait_until
from harness.disks import busy_disk_guest, carries_on, children, fresh_image
from harness.migration import busy_guest, verify


def passes(vm):
    vm.send("c")
    return int(vm.expect(r"count .* bad=0 passes=(\d+)")[1])


def run_a_pass(vm):
    vm.send("p")
    vm.expect("pass .* bad=0 ")


@pytest.mark.threads
@pytest.mark.arm64
def test_any_checkpoint_can_be_returned_to_in_any_order(vmm):
    vm = busy_guest(vmm, "--cpus", 2, memory="16M",
                    keys=f",wait=1,hot=512K,page={mmap.PAGESIZE >> 10}K")
    assert "no checkpoint" in vm.control("rollback", check=False).stderr
    reports, at = [], {}
    for tag in "abc":
        at[tag] = passes(vm)
        reports.append(vm.json("checkpoint", tag))
        run_a_pass(vm)
    assert reports[0]["bytes"] > 12 << 20 and 512 << 10 <= reports[2]["bytes"] < 1 << 20
    for tag in "bacab":
        assert 512 << 10 <= vm.json("rollback", tag)["bytes"] < 1 << 20
        assert passes(vm) == at[tag]
        run_a_pass(vm)
    # Only now, since KVM may log a page that it maps for a read as written.
    for tag in "cab":
        vm.control("rollback", tag)
        verify(vm)
    vm.control("checkpoint", "--delete")
    vm.control("rollback")
    assert passes(vm) == at["b"] != at["c"]
    assert "no checkpoint 'c'" in vm.control("rollback", "c", check=False).stderr


@pytest.mark.threads("only")
@pytest.mark.parametrize("layer", ["", ",cow", ",overlay={}/top"])
def test_disks_go_back_with_memory(vmm, tmp_path, layer):
    vm = busy_disk_guest(vmm, f"{fresh_image(tmp_path / 'base')}{layer.format(tmp_path)}")
    vm.control("snapshot", tmp_path / "full", "--disks")
    for step in "+a +b a +c b +a c a b".split():
        vm.control("checkpoint" if "+" in step else "rollback", step[-1])
        carries_on(vm, 128)
    vm.control("snapshot", tmp_path / "diff", "--disks", "--diff", tmp_path / "full")
    carries_on(vmm.restore(tmp_path / "diff", "--disk-dir", tmp_path), 1024)
    carries_on(migrate(vm, "--disks", receive=["--disk-dir", tmp_path])[0], 1024)


@pytest.mark.threads
@pytest.mark.parametrize("origin", ["fork", "lazy", "evicted"])
def test_it_works_wherever_memory_is(vmm, tmp_path, origin):
    aging = ["--reclaim-after", "100ms"] if origin == "evicted" else []
    vm = busy_guest(vmm, *aging, keys=",wait=1")
    if origin == "fork":
        [vm] = children(vm)
    elif origin == "lazy":
        vm.control("snapshot", tmp_path / "saved")
        vm = vmm.restore(tmp_path / "saved", "--no-prefetch")
    vm.control("checkpoint")
    run_a_pass(vm)
    wait_until(lambda: not aging or vm.stats()["evicted_bytes"] > 16 << 20)
    vm.control("rollback")
    assert passes(vm) == 0
    verify(vm)


@pytest.mark.threads("only")
def test_a_vm_keeps_sixteen_and_reuses_their_room(vmm, tmp_path):
    vm = busy_guest(vmm, "--disk-dir", tmp_path, memory="8M", keys=",wait=1")
    for tag in range(16):
        vm.control("checkpoint", tag)
    assert "at most 16" in vm.control("checkpoint", check=False).stderr
    for _ in range(10):
        run_a_pass(vm)
        vm.control("checkpoint", 7)
    [pool] = [path for path in (tmp_path / f"/proc/{vm.pid}/fd").iterdir()
              if str(path.readlink()).startswith(str(tmp_path))]
    assert pool.stat().st_size < 24 << 20
    vm.control("rollback", 3)
    verify(vm)


@pytest.mark.lab
@pytest.mark.threads("only")
def test_a_full_host_disk_fails_the_checkpoint_and_not_the_guest(vmm, tmp_path, request):
    (small := tmp_path / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2M", "small", small], check=True)
    request.addfinalizer(lambda: subprocess.run(["umount", "--lazy", small], check=True))
    vm = busy_disk_guest(vmm, fresh_image(tmp_path / "base"), "--disk-dir", small)
    for verb in ("checkpoint", "fork"):
        assert "No space left" in vm.control(verb, check=False).stderr
    subprocess.run(["mount", "-o", "remount,size=5M", small], check=True)
    vm.control("checkpoint")
    carries_on(vm, 512)
    assert "was given up as the guest wrote" in vm.control("rollback", check=False).stderr
    carries_on(vm, 64)
