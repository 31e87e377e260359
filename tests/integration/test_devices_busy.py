"""A guest that keeps its disk, network and vsock busy while it is moved again and again."""

import random
import socket
import threading
import time

import pytest

from harness import TIMEOUT_S, linux_args, migrate, wait_until
from harness.aging import stats
from harness.devices import (GUEST_IP, MOUNT_TOOLS, blank_disk, streams, taps, tools_disk,
                             vsock_connect)
from harness.placement import needs

MODULES = ["virtio_mmio", "virtio_blk", "virtio_net", "vmw_vsock_virtio_transport"]
SCRIPT = MOUNT_TOOLS + rf"""
    ip address add {GUEST_IP}/24 dev eth0; ip link set eth0 up
    streams echo tcp 7; streams echo vsock 7
    (
        $tool fio --thread --name=check --filename=/dev/vda --direct=1 --ioengine=libaio \
            --iodepth=16 --rw=randwrite --bsrange=4k-128k --fsync=64 \
            --verify=crc32c --verify_fatal=1 --verify_backlog=32 --verify_state_save=0 \
            --time_based --runtime=1d --minimal >/report
        [ -e /stopping ] || echo "fio failed"
    ) &
    echo started
    read word; touch /stopping; kill $(pidof fio); wait
    dmesg | grep "I/O error"
    echo "error and KiB verified: $(grep '^3;' /report | cut -d';' -f5,6)"
"""
CHUNK_BYTES = 70_000


class Echo(threading.Thread):
    """Sends random bytes and checks that the same come back. It may reconnect only if told so."""

    def __init__(self, connect, reconnects):
        super().__init__(daemon=True)
        self.connect, self.reconnects = connect, reconnects
        self.chunks, self.connections, self.stopping, self.failure = 0, 0, False, None
        self.start()

    def exchange(self, stream, source):
        while not self.stopping:
            rest = source.randbytes(CHUNK_BYTES)
            stream.sendall(rest)
            while rest:
                if not (got := stream.recv(len(rest))):
                    raise ConnectionResetError("the stream has ended")
                assert rest.startswith(got), "a byte differs"
                rest = rest[len(got):]
            self.chunks += 1
            time.sleep(0.05)  # or the lab's one CPU does nothing else

    def try_connect(self):
        try:
            return self.connect()
        except TimeoutError:
            raise
        except OSError:
            return None

    def run(self):
        source = random.Random(self.reconnects)
        while not self.stopping and not self.failure:
            try:
                with wait_until(self.try_connect) as stream:
                    self.connections += 1
                    self.exchange(stream, source)
            except ConnectionError as error:
                self.failure = None if self.reconnects else error
            except Exception as error:
                self.failure = error

    def progress(self):
        if self.failure:
            raise self.failure
        return self.chunks


def move_by(how, vm, host, path):
    if how != "snapshot":
        mode, faults = ("postcopy", ("--faults", "exit")) if how == "exit" else (how, ())
        vm, report = migrate(vm, mode=mode, receive=(*host, *faults))
        assert mode != "postcopy" or report["faults"], "the guest never ran ahead of its memory"
        return vm
    # The disk must not change between the snapshot and the restore.
    vm.control("pause")
    vm.control("snapshot", path)
    vm.control("stop")
    assert vm.wait() == 0
    vm = vm.vmm.restore(path, *host)
    wait_until(lambda: stats(vm)["state"] == "running")
    return vm


@pytest.mark.lab
@needs(tools_disk)
@pytest.mark.parametrize("how, moves, cpus", [
    ("postcopy", 3, 1),
    pytest.param("postcopy", 10, 1, marks=[pytest.mark.slow, pytest.mark.timeout(1800)]),
    *(pytest.param(*case, marks=pytest.mark.soak)
      for case in (("postcopy", 10, 2), ("auto", 5, 1), ("exit", 5, 1), ("snapshot", 10, 1))),
])
def test_disk_tcp_and_vsock_carry_on(vmm, tmp_path, how, moves, cpus):
    disk, path = blank_disk(tmp_path / "disk", 16), vmm.socket_path()
    with taps(2) as names:
        def host(move):
            """The guest stays on a tap for one move and changes it at the next."""
            return ("--disk", f"{disk},no-io-uring" if move % 3 == 2 else disk,
                    "--disk", f"{tools_disk()},ro", "--net", f"tap={names[move // 2 % 2]}",
                    "--vsock", path)

        def see_the_disk_change():
            before = disk.stat().st_mtime_ns
            wait_until(lambda: disk.stat().st_mtime_ns != before or "fio failed" in vm.stdout)
            assert "fio failed" not in vm.stdout

        vm = vmm.run(*linux_args(SCRIPT, modules=MODULES, files=streams()), "--cpus", cpus,
                     *host(0))
        vm.expect("started\n")
        see_the_disk_change()
        echoes = [Echo(lambda: socket.create_connection((GUEST_IP, 7), TIMEOUT_S), False),
                  Echo(lambda: vsock_connect(path, 7), True)]
        try:
            for move in range(moves + 1):
                if move:
                    source, vm = vm, move_by(how, vm, host(move), tmp_path / "saved")
                    assert "fio failed" not in source.stdout
                see_the_disk_change()
                marks = [stream.progress() for stream in echoes]
                wait_until(lambda: all(stream.progress() > mark
                                       for stream, mark in zip(echoes, marks)), what="both echoes")
                # A move resets vsock, so each must have met an open connection.
                wait_until(lambda: echoes[1].progress() and echoes[1].connections > move,
                           what="a new vsock connection")
        finally:
            for stream in echoes:
                stream.stopping = True
        for stream in echoes:
            stream.join()
            stream.progress()
        vm.send("finish\n")
        assert vm.wait() == 0
        vm.expect(r"verified: 0;[1-9]\d*\n")
        assert "fio failed" not in vm.stdout and "I/O error" not in vm.stdout
