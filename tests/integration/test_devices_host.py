"""The host's side of the devices, with the built-in guest: files, locks, console and sandbox."""

import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from harness import migrate, wait_until
from harness.devices import blank_disk

IDLE = ("--builtin", "idle", "--memory", "32M")
HELLO = ("run", "--builtin", "hello", "--memory", "32M")


def idle(vmm, *args, **options):
    vm = vmm.run(*IDLE, *args, **options)
    vm.expect("ready")
    return vm


def refusal(vmm, *args):
    done = vmm(*args, check=False)
    assert done.returncode == 1 and not done.stdout, done
    assert done.stderr.count("\n") == 1, done.stderr
    return done.stderr


def cpu_ticks(vm):
    return sum(map(int, Path(f"/proc/{vm.pid}/stat").read_text().rpartition(")")[2].split()[11:13]))


@pytest.mark.parametrize("flags, cause", [
    ("--disk missing.img", "missing.img: No such file"),
    ("--disk .,ro", "neither a file nor a block device"),
    ("--disk fifo,ro", "neither a file nor a block device"),
    ("--disk disk --disk disk", "is locked"),
    ("--disk disk,ro,id=a --disk disk,ro,id=a", "two disks have the id 'a'"),
    ("--net tap=vmm-no-such-tap", "there is no tap vmm-no-such-tap"),
    ("--net tap=vmm-a-name-that-is-too-long", "at most 15 bytes"),
    ("--net tap=vmm-no-such-tap,mac=02:00:00:00:00", "not a MAC address"),
    ("--net tap=vmm-no-such-tap,mac=01:00:00:00:00:01", "multicast"),
    ("--vsock disk", "is not a socket"),
    ("--vsock-cid 2", "CID"),
])
def test_a_device_that_cannot_work_is_refused_before_boot(vmm, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    blank_disk(tmp_path / "disk", 1)
    os.mkfifo("fifo")
    assert cause in refusal(vmm, *HELLO, *flags.split())
    assert (tmp_path / "disk").stat().st_size == 1 << 20


def test_an_image_has_one_writer_or_many_readers(vmm, tmp_path):
    disk = blank_disk(tmp_path / "my disk", 1)
    writer = idle(vmm, "--disk", disk)
    assert f"{disk} is locked" in refusal(vmm, *HELLO, "--disk", f"{disk},ro")
    writer.kill()
    writer.wait()
    idle(vmm, "--disk", f"{disk},ro")
    assert "hello" in vmm(*HELLO, "--disk", f"{disk},ro").stdout
    assert "is locked" in refusal(vmm, *HELLO, "--disk", disk)


def test_the_lock_and_the_vsock_path_move_with_the_guest(vmm, tmp_path):
    disk, path = blank_disk(tmp_path / "disk", 1), vmm.socket_path()
    host = ("--disk", disk, "--vsock", path)
    vm = idle(vmm, *host)
    for mode in ("postcopy", "precopy"):
        vm, _ = migrate(vm, mode=mode, receive=host)
        assert "is locked" in refusal(vmm, *HELLO, "--disk", disk)
        assert "in use" in refusal(vmm, *HELLO, "--vsock", path)
    vm.control("stop")
    assert vm.wait() == 0 and not path.exists()


def test_a_target_without_the_disk_leaves_the_source_running_with_its_lock(vmm, tmp_path):
    disk, taken = blank_disk(tmp_path / "disk", 1), blank_disk(tmp_path / "taken", 1)
    vm = idle(vmm, "--disk", f"{disk},id=data")
    idle(vmm, "--disk", taken)
    for flags, cause in (((), "disk 'data'"),
                         (("--disk", blank_disk(tmp_path / "large", 2)), "has 2097152"),
                         (("--disk", taken), "taken is locked")):
        target = vmm.receive(*flags)
        done = vm.control("migrate", target.address, check=False)
        assert done.returncode == 1 and cause in done.stderr
        assert vm.stats()["state"] == "running"
        assert "is locked" in refusal(vmm, *HELLO, "--disk", disk)


def test_a_restore_opens_only_the_files_that_it_is_given(vmm, tmp_path):
    first, second = blank_disk(tmp_path / "first", 1), blank_disk(tmp_path / "second", 2)
    vm = idle(vmm, "--disk", f"{first},id=a", "--disk", f"{second},ro,id=b", "--rng", "--balloon")
    vm.control("snapshot", tmp_path / "saved")
    assert "disk 'b'" in refusal(vmm, "restore", tmp_path / "saved", "--disk", first)
    assert "is locked" in refusal(vmm, "restore", tmp_path / "saved", "--same-paths")
    clone = vmm.restore(tmp_path / "saved", "--disk", blank_disk(tmp_path / "copy", 1),
                        "--disk", f"{second},id=b")
    clone.send("c")
    clone.expect("count")


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_a_closed_input_and_a_stalled_output_cost_nothing(vmm, kind):
    reader, writer = os.pipe() if kind == "pipe" else [end.detach() for end in socket.socketpair()]
    with open(reader, "rb", buffering=0) as output:
        os.set_blocking(writer, False)
        with pytest.raises(BlockingIOError):
            while True:
                os.write(writer, b"." * 4096)
        os.set_blocking(writer, True)
        vm = vmm.run(*IDLE, stdout=writer)
        os.close(writer)
        vm.close_stdin()

        def rests():
            before = cpu_ticks(vm)
            time.sleep(0.5)
            return cpu_ticks(vm) == before

        for verb, state in (("pause", "paused"), ("resume", "running")):
            vm.control(verb)
            assert vm.stats()["state"] == state
            wait_until(rests, what="the monitor to use no CPU")
        seen = b""
        while b"ready" not in seen:
            seen = seen[-8:] + output.read(65536)
    vm.control("stop")
    assert vm.wait() == 0


def test_every_thread_is_confined(vmm, tmp_path):
    vm = idle(vmm, "--disk", f"{blank_disk(tmp_path / 'disk', 1)},no-io-uring", "--cpus", 2)
    vm.stats()
    statuses = [path.read_text() for path in Path(f"/proc/{vm.pid}/task").glob("*/status")]
    assert any("vmm-disk" in status for status in statuses)
    for status in statuses:
        assert "Seccomp:\t2" in status and "NoNewPrivs:\t1" in status, status


@pytest.mark.x86
def test_a_violation_names_the_call(vmm, tmp_path):
    """A preloaded library makes the device thread stray, with a call that could do no harm."""
    source = """
        #include <sys/syscall.h>
        #include <unistd.h>
        int epoll_wait(int fd, void *events, int count, int timeout) {
            int ready = syscall(SYS_epoll_wait, fd, events, count, timeout);
            syscall(SYS_chroot, 0);
            return ready;
        }"""
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "stray.so", "-xc", "-"],
                   input=source, text=True, check=True)
    done = vmm("run", *IDLE, env=vmm.env | {"LD_PRELOAD": str(tmp_path / "stray.so")}, check=False)
    assert done.returncode in (1, -signal.SIGSYS)
    assert "sandbox" in done.stderr and "chroot" in done.stderr
