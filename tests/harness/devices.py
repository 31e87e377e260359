"""Disks, taps and vsock connections for Linux guests."""

import contextlib
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from lab.debian import BASE_SUITE, run, sources
from lab.paths import ARCH, IN_LAB, LabError, build_dir, cached

from .api import connect
from .linux import with_libraries

HOST_IP, GUEST_IP = "192.0.2.1", "192.0.2.2"

# For a guest whose second disk is tools_disk(). After it, `$tool fio ...` runs fio.
MOUNT_TOOLS = """
    mkdir -p /tools; mount -t ext4 -o ro /dev/vdb /tools
    for folder in dev proc sys; do mount --bind /$folder /tools/$folder; done
    tool="chroot /tools"
"""


def blank_disk(path: Path, size_mib: int) -> Path:
    with path.open("wb") as image:
        image.truncate(size_mib << 20)
    return path


def streams() -> dict[str, Path]:
    """The `files` that put tests/lab/streams.c in a guest."""
    return {"usr/bin/streams": build_dir() / "tests/streams"}


def tools_disk() -> Path:
    """A read-only image with this system's fio, which is too large for an initramfs."""
    files = with_libraries(["fio"])

    def make(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as root:
            for name in ("dev", "proc", "sys"):
                Path(root, name).mkdir()
            for name, source in files.items():
                target = Path(root, name.lstrip("/"))
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, target)
            run("mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", root, folder / "disk",
                "256M")

    stamps = {name: path.stat().st_mtime_ns for name, path in files.items()}
    return cached("tools-disk", stamps, make) / "disk"


def root_disk() -> Path:
    """Debian with systemd, where root has no password. Making it needs the network."""
    options = ["--variant=essential", "--include=systemd-sysv,udev", f"--architectures={ARCH}",
               '--customize-hook=sed -i "s/^root:[^:]*/root:/" "$1/etc/shadow"',
               '--customize-hook=echo debian >"$1/etc/hostname"',
               # Both are slow under emulation, and would otherwise run at the first boot.
               '--customize-hook=touch "$1/etc/.updated" "$1/var/.updated"']

    def make(folder: Path) -> None:
        if IN_LAB:
            raise LabError("the lab has no network: run the test through ./dev test")
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "sources.list").write_text(sources(BASE_SUITE))
            run("mmdebstrap", *options, BASE_SUITE, "root.tar", "sources.list", cwd=Path(scratch))
            run(*(["unshare", "--map-root-user"] if os.geteuid() else []), "sh", "-ec",
                "mkdir root; tar -xpf root.tar -C root --no-same-owner --exclude='./dev/*'; "
                'mke2fs -q -t ext4 -d root "$0" 400M', folder / "disk", cwd=Path(scratch))

    return cached("root-disk", (BASE_SUITE, options), make) / "disk"


@contextlib.contextmanager
def taps(count: int) -> Iterator[list[str]]:
    """Taps on a bridge that has HOST_IP. Only for the lab, where they disturb nothing."""
    assert IN_LAB
    names = [f"vmmtap{number}" for number in range(count)]
    with contextlib.ExitStack() as cleanup:
        run("ip", "link", "add", "vmmbridge", "address", "02:00:00:00:00:01", "up",
            "type", "bridge")
        cleanup.callback(run, "ip", "link", "delete", "vmmbridge")
        run("ip", "address", "add", f"{HOST_IP}/24", "dev", "vmmbridge")
        for name in names:
            run("ip", "tuntap", "add", name, "mode", "tap")
            cleanup.callback(run, "ip", "link", "delete", name)
            run("ip", "link", "set", name, "master", "vmmbridge", "up")
        yield names


def vsock_connect(path: Path, port: int) -> socket.socket:
    """Raises ConnectionError if the guest does not accept."""
    stream = connect(path)
    line = b""
    try:
        stream.sendall(b"CONNECT %d\n" % port)
        while not line.endswith(b"\n"):
            if not (byte := stream.recv(1)):
                raise ConnectionRefusedError(f"vsock port {port}")
            line += byte
    except OSError:
        stream.close()
        raise
    assert line.startswith(b"OK "), line
    return stream
