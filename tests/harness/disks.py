"""The disk that the guest of threads keeps busy (tests/threads/disk.c), and QEMU's tools."""

import os
import socket
import struct
import subprocess
from collections import Counter
from pathlib import Path
from typing import Any

from .api import connect
from .process import Process, wait_until
from .vm import Vm, Vmm

BLOCK = 4096
WORKLOAD = "memory,size=4M,pattern=random,rest=1ms"


def contents(block: int, writes: int = 0) -> bytes:
    hole = not writes and block // 16 % 4 == 3
    return struct.pack("<Q", 0 if hole else writes << 32 | block + 1) * (BLOCK // 8)


def fresh_image(path: Path, mib: int = 4) -> Path:
    with path.open("wb") as image:
        image.truncate(mib << 20)
        for block in range((mib << 20) // BLOCK):
            if any((data := contents(block))[:8]):
                image.seek(block * BLOCK)
                image.write(data)
    return path


def busy_disk_guest(vmm: Vmm, disk: object, *args: object, **options: Any) -> Vm:
    vm = vmm.run("--memory", "16M", "--builtin", WORKLOAD, "--disk", f"{disk},id=busy", *args,
                 **options)
    vm.expect("disk flushed")
    return vm


def carries_on(vm: Process, writes: int = 512) -> None:
    """The guest finds its memory right, and that many more blocks of its disk."""
    vm.send("v")
    assert vm.expect(r"verify .* bad=(\d+) ")[1] == "0", vm.report()
    start = int(vm.expect(r"disk flushed=(\d+)\n")[1])
    while int(vm.expect(r"disk flushed=(\d+)\n")[1]) < start + writes:
        continue


def holds_what_was_flushed(image: bytes, writes: int) -> None:
    """Each block is whole, and at least as new as after the guest's first `writes`."""
    blocks, chance, counts = len(image) // BLOCK, 1, Counter[int]()
    for _ in range(writes):
        chance = (chance * 6364136223846793005 + 1442695040888963407) % 2**64
        counts[(chance >> 33) % blocks] += 1
    for block in range(blocks):
        data = image[block * BLOCK:][:BLOCK]
        found = struct.unpack_from("<II", data)[1]
        assert data == contents(block, found) and found >= counts[block], (block, found)


def qemu_img(*args: object, allowed: tuple[int, ...] = (0,)) -> str:
    done = subprocess.run(["qemu-img", *map(str, args)], text=True, capture_output=True)
    assert done.returncode in allowed, done
    return done.stdout


def flattened(image: Path) -> bytes:
    qemu_img("convert", "-f", "qcow2", image, flat := image.with_suffix(".flat"))
    return flat.read_bytes()


def fork_sockets(parent: Vm, count: int) -> list[int]:
    """Starts a fork through the control socket."""
    parent.wait_ready()
    body = b'{"count": %d}' % count
    with connect(parent.api_sock) as stream:
        stream.sendall(b"PUT /fork HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        head, fds = b"", list[int]()
        while not fds:
            data, fds = socket.recv_fds(stream, 4096, 1)[:2]
            assert data and (head := head + data).startswith(b"HTTP/1.1 101"), head
    with socket.socket(fileno=fds[0]) as carrier:
        return [socket.recv_fds(carrier, 1, 1)[1][0] for _ in range(count)]


def children(parent: Vm, count: int = 1, *args: object) -> list[Vm]:
    """Forks it into monitors in the foreground, so that their guests take commands."""
    found = []
    for fd in fork_sockets(parent, count):
        found.append(parent.vmm.restore("--parent", fd, *args, pass_fds=[fd]))
        os.close(fd)
    # The parent's instant comes only once they have all asked for it.
    wait_until(lambda: all(child.stats()["state"] in ("running", "paused") for child in found))
    return found
