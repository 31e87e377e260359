"""Each virtio device under Debian's stock drivers."""

import contextlib
import random
import socket
import time
from itertools import pairwise
import subprocess

import pytest

from harness import TIMEOUT_S, initramfs, linux_args, stock_kernel, wait_until
from harness.aging import stats
from harness.api import Api
from harness.devices import blank_disk, streams, vsock_connect
from harness.linux import CMDLINE
from lab.debian import run

MIB = 1 << 20
SO_SNDBUFFORCE = 32
VIRTIO = ["virtio_mmio", "virtio_blk"]
# Runs each line of the console's input, and then prints its status.
SERVE = """
    stty -echo; echo serving
    while read -r line; do eval "$line"; echo "status $?"; done
"""
# Under emulation, udev takes most of a boot, and longer than systemd would wait for a device.
WITHOUT_UDEV = "systemd.wants=console-getty.service " + " ".join(
    f"systemd.mask={name}.service" for name in (
        "systemd-udevd", "systemd-udev-trigger", "serial-getty@ttyS0", "getty@tty1", "getty-static",
        "modprobe@", "e2scrub_reap"))


def boot(vmm, *args, modules=(), setup=""):
    vm = vmm.run(*linux_args(setup + SERVE, modules=[*VIRTIO, *modules], files=streams()), *args)
    vm.expect("serving\n")
    return vm


def attempt(vm, line):
    vm.send(line + "\n")
    answer = vm.expect(r"(?s)(.*?)status (\d+)\n")
    return int(answer[2]), answer[1]


def shell(vm, line):
    status, output = attempt(vm, line)
    assert status == 0, f"{line}: {output}"
    return output.strip()


def save_and_restore(vm, path, *args):
    vm.control("pause")
    vm.control("snapshot", path)
    vm.control("stop")
    assert vm.wait() == 0
    return vm.vmm.restore(path, *args)


@pytest.mark.linux
@pytest.mark.arm64
def test_disks_and_entropy(vmm, tmp_path):
    data = random.Random(1).randbytes(MIB)
    (tmp_path / "source").write_bytes(data)
    ring, plain = blank_disk(tmp_path / "ring", 4), blank_disk(tmp_path / "plain", 4)
    vm = boot(vmm, "--disk", f"{tmp_path}/source,ro,id=source", "--disk", ring,
              "--disk", f"{plain},no-io-uring", "--rng", modules=["virtio_rng"])

    assert shell(vm, "cat /sys/block/vda/ro /sys/block/vda/serial") == "1\nsource"
    for name, image in (("vdb", ring), ("vdc", plain)):
        shell(vm, f"dd if=/dev/vda of=/dev/{name} bs=1M seek=3 conv=fsync")
        assert image.read_bytes() == bytes(3 * MIB) + data
        shell(vm, f"blkdiscard /dev/{name}")
        assert image.stat().st_blocks == 0

    blank_disk(ring, 8)
    Api(vm.api_sock).patch("/drives/disk1", drive_id="disk1", path_on_host=ring)
    wait_until(lambda: shell(vm, "cat /sys/block/vdb/size").endswith(str(8 * MIB // 512)))
    assert shell(vm, "cat /sys/class/misc/hw_random/rng_current") == "virtio_rng.0"
    assert int(shell(vm, "head -c 4096 /dev/hwrng | gzip | wc -c")) > 4096


@pytest.mark.lab
def test_a_failure_on_the_host_is_an_error_in_the_guest(vmm, tmp_path):
    """Writes to a full file system fail at once. Those to a device on one fail when flushed."""
    with contextlib.ExitStack() as cleanup:
        run("mount", "-t", "tmpfs", "-o", "size=1M", "full", tmp_path)
        cleanup.callback(run, "umount", "--lazy", tmp_path)
        disks = []
        for option in ("", ",no-io-uring"):
            loop = run("losetup", "--find", "--show", blank_disk(tmp_path / f"l{len(disks)}", 8))
            cleanup.callback(run, "losetup", "--detach", loop.strip())
            disks += [f"--disk={blank_disk(tmp_path / f'f{len(disks)}', 8)}{option}",
                      f"--disk={loop.strip()}{option}"]
        vm = boot(vmm, *disks)

        for name in ("vda", "vdb", "vdc", "vdd"):
            status, output = attempt(vm, f"dd if=/dev/zero of=/dev/{name} bs=1M count=4 conv=fsync")
            assert status and "Input/output error" in output, (name, output)
        assert "disk0: cannot write the image: No space left" in vm.stderr
        # The host's kernel has forgotten the lost writes by now.
        for name in ("vdb", "vdd"):
            assert attempt(vm, f"dd if=/dev/null of=/dev/{name} conv=fsync")[0]
        shell(vm, "dd if=/dev/zero of=/dev/vda bs=4k count=1 conv=fsync")


@pytest.mark.linux
@pytest.mark.parametrize("size_mib", [96, pytest.param(1024, marks=pytest.mark.soak)])
def test_freed_memory_goes_back_to_the_host_before_and_after_a_restore(vmm, tmp_path, size_mib):
    vm = boot(vmm, "--balloon", "--memory", size_mib + 160, modules=["virtio_balloon"],
              setup="mkdir /ram; mount -t tmpfs -o size=100%,huge=always ram /ram")

    def guest_free_mib():
        return Api(vm.api_sock).get("/balloon/statistics").get("free_memory", 0) // MIB

    def fill_and_free():
        shell(vm, f"dd if=/dev/zero of=/ram/file bs=1M count={size_mib}")
        # The statistics may be from halfway through that, so the guest itself is asked.
        free_mib = int(shell(vm, "grep MemFree /proc/meminfo").split()[-2]) >> 10
        wait_until(lambda: 0 < guest_free_mib() < free_mib + size_mib // 4)
        full = stats(vm)["resident_bytes"]
        shell(vm, "rm /ram/file")
        wait_until(lambda: stats(vm)["resident_bytes"] < full - size_mib * MIB * 3 // 4,
                   what="the host to get the memory")
        wait_until(lambda: guest_free_mib() > free_mib + size_mib * 3 // 4, what="the statistics")

    def set_balloon(amount_mib):
        Api(vm.api_sock).patch("/balloon", amount_mib=amount_mib)
        wait_until(lambda: Api(vm.api_sock).get("/balloon/statistics")["actual_mib"] == amount_mib)

    Api(vm.api_sock).patch("/balloon/statistics", stats_polling_interval_s=1)
    fill_and_free()
    set_balloon(16)
    # Else the rest of the snapshot arrives after ten seconds, and hides what the guest gives back.
    vm = save_and_restore(vm, tmp_path / "saved", "--no-prefetch")
    shell(vm, "true")
    set_balloon(0)
    fill_and_free()
    (tmp_path / "saved").unlink()


@pytest.mark.linux
@pytest.mark.parametrize("saves", [2, pytest.param(30, marks=pytest.mark.soak)])
@pytest.mark.slow("lab")
def test_vsock_through_pauses_and_saves_under_churn(vmm, tmp_path, saves):
    path = vmm.socket_path()
    vm = boot(vmm, "--vsock", path, "--memory", "128M", modules=["vmw_vsock_virtio_transport"])

    def echoes():
        with vsock_connect(path, 7) as stream:
            stream.sendall(b"hello")
            stream.shutdown(socket.SHUT_WR)
            return stream.makefile("rb").read() == b"hello"

    with pytest.raises(ConnectionRefusedError):
        vsock_connect(path, 7)
    shell(vm, "streams echo vsock 7")
    vm.control("pause")
    vm.control("resume")
    assert echoes()

    # Port 8 takes connections and never looks at them, so some are open at every save.
    with socket.socket(socket.AF_UNIX) as churn, socket.socket(socket.AF_UNIX) as listener:
        for port, server in ((8, churn), (9, listener)):
            server.bind(f"{path}_{port}")
            server.listen(1000)
            server.settimeout(TIMEOUT_S)
        shell(vm, "streams churn vsock 8 &")
        for _ in range(saves):
            shell(vm, "streams read vsock 9 &")
            with listener.accept()[0] as peer, vsock_connect(path, 7):
                peer.sendall(b"first\n")
                vm.expect("first\n")
                churn.accept()[0].close()
                vm = save_and_restore(vm, tmp_path / "saved", "--vsock", path)
                assert peer.recv(1) == b""
            wait_until(lambda: stats(vm)["state"] == "running")
            assert echoes()
            # The second is for a reader that had not yet gone back to waiting.
            vm.expect("(Connection reset by peer|Transport endpoint is not connected)\n")


@pytest.mark.linux
@pytest.mark.slow("lab")
def test_vsock_takes_tiny_writes_for_a_guest_that_reads_slowly(vmm):
    path, data = vmm.socket_path(), bytes(number % 251 for number in range(130_000))
    vm = boot(vmm, "--vsock", path, "--memory", "128M", modules=["vmw_vsock_virtio_transport"])
    shell(vm, "streams echo vsock 7")
    with vsock_connect(path, 7) as stream:
        shell(vm, "killall -STOP streams")
        stream.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, 8 * MIB)
        # Linux joins packets of up to 128 bytes, so the next size is its worst case.
        for start, end in pairwise([*range(500), *range(500, len(data), 129), len(data)]):
            stream.sendall(data[start:end])
            time.sleep(0.002)  # so that each is a packet, for as long as the monitor takes them
        shell(vm, "killall -CONT streams")
        assert stream.makefile("rb").read(len(data)) == data


@pytest.mark.linux
@pytest.mark.x86
@pytest.mark.parametrize("options", [
    pytest.param(WITHOUT_UDEV, id="trimmed", marks=pytest.mark.slow),
    pytest.param("systemd.default_device_timeout_sec=0", id="whole", marks=pytest.mark.soak)])
def test_a_debian_root_disk_boots_to_a_login_and_powers_off_clean(vmm, debian_disk, options):
    # Debian's kernel has the virtio drivers as modules, so it needs an initramfs to find the disk.
    order = " ".join(path.name for path in stock_kernel().module_files(VIRTIO))
    initrd = initramfs("", modules=VIRTIO, files={"init": f"""#!/bin/busybox sh
        for module in {order}; do /bin/busybox insmod /modules/$module; done
        /bin/busybox mkdir /new
        /bin/busybox mount -t devtmpfs dev /dev
        /bin/busybox mount -t ext4 /dev/vda /new
        exec /bin/busybox switch_root /new /sbin/init
        """})
    vm = vmm.run("--kernel", stock_kernel().uncompressed, "--initrd", initrd, "--disk", debian_disk,
                 "--cmdline", f"{CMDLINE} {options}")
    vm.expect("debian login: ")
    vm.send("root\n")
    vm.expect("root@debian:~# ")
    vm.send("echo written >/note; poweroff\n")
    assert vm.wait() == 0

    assert "needs_recovery" not in run("dumpe2fs", "-h", debian_disk)
    subprocess.run(["/sbin/e2fsck", "-f", "-n", debian_disk], check=True)
    assert "written\n" in run("debugfs", "-R", "cat note", debian_disk)
