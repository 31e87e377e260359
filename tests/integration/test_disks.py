"""Copy-on-write disks and qcow2, with qemu-img as the judge."""

import os
import re
import struct
import subprocess

import pytest

from harness import migrate, wait_until
from harness.api import Api
from harness.disks import (WORKLOAD, busy_disk_guest, carries_on, flattened, fresh_image,
                           holds_what_was_flushed, qemu_img)

pytestmark = pytest.mark.threads("only")


@pytest.fixture
def base(tmp_path):
    return fresh_image(tmp_path / "base.img")


def flushed(vm):
    return int(["0", *re.findall(r"disk flushed=(\d+)\n", vm.stdout)][-1])


def as_qcow2(base, *options):
    qemu_img("convert", "-f", "raw", "-O", "qcow2", *options, base, image := base.with_suffix(".q"))
    return image


def test_many_vms_share_a_base_and_leave_nothing(vmm, base, tmp_path):
    before = base.read_bytes()
    vms = [busy_disk_guest(vmm, f"{base},cow", "--disk-dir", tmp_path / "a/b") for _ in range(3)]
    assert "is locked" in vmm("run", "--builtin", "hello", "--disk", base, check=False).stderr
    assert "can be exchanged" in Api(vms[0].api_sock).refusal(
        "PATCH", "/drives/busy", {"drive_id": "busy", "path_on_host": base})
    for vm in vms:
        carries_on(vm, 2048)
        vm.control("stop")
    assert base.read_bytes() == before and not os.listdir(tmp_path / "a/b")


@pytest.mark.parametrize("kind", ["raw", "compressed"])
def test_an_overlay_keeps_the_writes(vmm, base, tmp_path, kind):
    disk = base if kind == "raw" else f"{as_qcow2(base, '-c')},format=qcow2"
    vm = busy_disk_guest(vmm, f"{disk},overlay={tmp_path / 'top'}")
    carries_on(vm)
    vm.control("pause")
    vm.control("snapshot", tmp_path / "saved")
    vm.control("stop")
    qemu_img("check", tmp_path / "top")
    holds_what_was_flushed(flattened(tmp_path / "top"), flushed(vm))
    assert "only the base" in vmm("restore", tmp_path / "saved", "--disk", disk, check=False).stderr
    carries_on(vm := vmm.restore(tmp_path / "saved", "--same-paths"))
    target, report = migrate(vm, mode="auto", receive=["--same-paths"])
    carries_on(target)
    target.control("stop")
    qemu_img("check", tmp_path / "top")
    assert report["disk_bytes"] == 0


@pytest.mark.parametrize("options", ["-c", "-ocompat=0.10", "-ocluster_size=512",
                                     "-ocluster_size=2M", "-opreallocation=metadata"])
def test_qemus_images_are_read_and_written(vmm, base, options):
    image = as_qcow2(base, options)
    carries_on(vm := busy_disk_guest(vmm, f"{image},format=qcow2"))
    vm.control("stop")
    qemu_img("check", image)
    holds_what_was_flushed(flattened(image), flushed(vm))


@pytest.mark.parametrize("step", [7, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["overlay", "compressed"])
def test_a_kill_at_any_write_loses_nothing_that_was_flushed(vmm, base, tmp_path, kind, step):
    top, most = tmp_path / "base.q", 0
    for write in range(8, 130, step):
        top.unlink(missing_ok=True)
        disk = f"{base},overlay={top}"
        if kind == "compressed":
            disk = f"{as_qcow2(base, '-c')},format=qcow2"
        vm = vmm.run("--memory", "16M", "--builtin", WORKLOAD, "--disk", f"{disk},id=busy", prefix=[
            "strace", "-fo/dev/null", "-etrace=pwrite64",
            f"-einject=pwrite64:signal=KILL:when={write}"])
        assert vm.wait() == -9
        qemu_img("check", top, allowed=(0, 3))  # 3 is for leaks
        holds_what_was_flushed(flattened(top), flushed(vm))
        most = max(most, flushed(vm))
    assert most >= 64


def test_the_format_is_never_guessed_and_no_backing_file_opened(vmm, base, tmp_path):
    def refusal(disk):
        [line] = vmm("run", "--builtin", "hello", "--disk", disk, check=False).stderr.splitlines()
        return line

    qemu_img("create", "-f", "qcow2", "-b", base, "-F", "raw", top := tmp_path / "top")
    [disk] = vmm.run("--builtin", "idle", "--disk", f"{top},ro").stats()["devices"]
    assert disk["capacity_bytes"] == top.stat().st_size // 512 * 512
    assert "may not choose" in refusal(f"{top},format=qcow2,cow")
    assert "is an overlay of" in refusal(f"{fresh_image(tmp_path / 'other')},overlay={top}")
    assert "is not a qcow2" in refusal(f"{base},format=qcow2")
    assert "neither cow nor ro" in refusal(f"{base},cow,overlay={top}")
    assert "is a whole disk" in refusal(f"{base},overlay={as_qcow2(base)}")
    for option, words in [("extended_l2=on", "subclusters"), ("compression_type=zstd", "zstd"),
                          (f"data_file={tmp_path}/data", "separate data"),
                          ("refcount_bits=8", "can only read it")]:
        assert words in refusal(f"{as_qcow2(base, '-o', option)},format=qcow2")


def test_a_damaged_table_fails_the_request_and_says_so(vmm, base):
    with (image := as_qcow2(base)).open("r+b") as file:
        file.seek(struct.unpack_from(">Q", file.read(48), 40)[0])
        file.write(struct.pack(">Q", 1 << 40))
    vm = vmm.run("--memory", "16M", "--builtin", WORKLOAD,
                 "--disk", f"{image},format=qcow2,id=busy")
    vm.expect("error the disk has failed")
    vm.expect_stderr("is damaged: its first table points out of the file")


@pytest.mark.lab
@pytest.mark.parametrize("layer", ["cow", "overlay={}/top"])
def test_a_guest_waits_while_the_host_disk_is_full(vmm, base, tmp_path, layer, request):
    (small := tmp_path / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512K", "small", small], check=True)
    request.addfinalizer(lambda: subprocess.run(["umount", "--lazy", small], check=True))
    vm = busy_disk_guest(vmm, f"{base},{layer.format(small)}", "--disk-dir", small)
    vm.expect_stderr("No space left on device; the guest waits until there is room")
    subprocess.run(["mount", "-o", "remount,size=16M", small], check=True)
    stalled = flushed(vm)
    wait_until(lambda: flushed(vm) > stalled + 256)
    assert vm.stats()["devices"][0]["errors"] == 0 and "error" not in vm.stdout
