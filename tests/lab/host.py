"""Boots the emulated host and runs one command in it."""

import contextlib
import json
import os
import re
import resource
import shlex
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from . import cpio, debian
from .kernel import Kernel, stock_kernel
from .paths import ARCH, CACHE, CHECKOUT, IN_LAB, LabError, build_dir, cached
from .slots import lab_slots

_HERE = Path(__file__).parent
_VIRTIOFSD = "/usr/lib/qemu/virtiofsd"
_BOOT_LIMIT_S = 300
_SILENCE_LIMIT_S = 60  # a living lab sends heartbeats
# When it enters a guest with V_IRQ set, QEMU's AMD-V updates the CPU's pending requests without its
# lock (helper_vmrun), and so can erase the notice of an interrupt. If that was the timer's, the lab
# stands still until any other interrupt arrives. So a quiet lab is sent one this often.
_PROD_S = 0.1
_DIE_WITH_PARENT = ["setpriv", "--pdeathsig", "KILL"]
_FRAME = struct.Struct("<II")  # see relay.c
_ALIVE, _STDOUT, _STDERR, _STATUS = range(4)
# Newer kernels would spend a quarter of an emulated CPU on DAMON's statistics.
_CMDLINE = ("quiet panic=-1 oops=panic mitigations=off init_on_alloc=0 nokaslr cryptomgr.notests "
            "damon_stat.enabled=0")
_REAL_CLOCK = ["-accel", "tcg,thread=multi"]
_INSTRUCTION_CLOCK = ["-accel", "tcg,thread=single", "-icount", "shift=0,sleep=off"]


@dataclass(frozen=True)
class _Board:
    qemu: str
    cpu: str
    compiler: str
    cmdline: str
    modules: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    cpu_flags: str = ""  # for every model


_BOARDS = {
    # Five-level paging and byte-wise string instructions are slow to emulate. QEMU 7.2's
    # CMPXCHG16B can leak an earlier operand into EFLAGS, which crashes kernels at random.
    "amd64": _Board("qemu-system-x86_64 -M q35,sata=off,smbus=off", "max", "x86_64-linux-gnu-gcc",
                    "console=ttyS0 no_timer_check tsc=reliable", modules=("kvm_amd",),
                    programs=("idle_vms",), cpu_flags=",+svm,+npt,-la57,-erms,-fsrm,-cx16"),
    "arm64": _Board("qemu-system-aarch64 -M virt,virtualization=on,gic-version=3", "neoverse-n1",
                    "aarch64-linux-gnu-gcc", "console=ttyAMA0"),
}


@dataclass(frozen=True)
class Lab:
    arch: str = ARCH
    kernel: str = "stable"
    cpus: int = 1  # with more, QEMU's x86 emulation resets guests at random
    memory_mib: int = 4096
    cpu: str = ""  # one of QEMU's models, with any flags; by default the board's
    icount: bool = False  # time is a count of instructions, and idle time is skipped

    def flags(self) -> list[str]:
        """What makes `./dev lab` boot this lab."""
        return [f"--arch={self.arch}", f"--kernel={self.kernel}", f"--cpus={self.cpus}",
                f"--memory={self.memory_mib}M", f"--cpu={self.cpu}", *["--icount"] * self.icount]

    def run(self, command: Sequence[str | Path], *, stdin: int | None = None,
            stdout: IO[bytes] | None = None, stderr: IO[bytes] | None = None,
            cable: socket.socket | None = None) -> int:
        """Returns the command's exit status. Raises LabError if the lab itself dies.

        Two labs that are given the ends of a socket pair as their `cable` each have an Ethernet
        card, for `modprobe virtio_net` to find. Their caller holds `lab_slots(2)` for them.
        """
        if IN_LAB:
            raise LabError("this is already the lab")
        kernel = stock_kernel(self.kernel, self.arch)
        stock_kernel("stable", self.arch)  # for guests, since nothing can be fetched inside
        image = self._initramfs(kernel, command)

        with contextlib.ExitStack() as stack:
            if not cable:
                stack.enter_context(lab_slots(1))
            initrd, log = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            initrd.write(image)
            initrd.flush()
            # Several writers share the log, and QEMU opens it anew.
            log_path = f"/dev/fd/{log.fileno()}"
            messages = stack.enter_context(open(log_path, "ab"))
            files = _share_root(stack, messages)
            inward, lab_input = (stack.enter_context(end) for end in socket.socketpair())
            outward, lab_output = (stack.enter_context(end) for end in socket.socketpair())
            monitor, lab_monitor = (stack.enter_context(end) for end in socket.socketpair())
            board = _BOARDS[self.arch]
            cables = [cable] if cable else []
            ends = [files, lab_input, lab_output, lab_monitor]
            _spawn(stack, messages, [initrd, log, *ends, *cables], [
                *board.qemu.split(), "-cpu", (self.cpu or board.cpu) + board.cpu_flags,
                "-smp", str(self.cpus), *(_INSTRUCTION_CLOCK if self.icount else _REAL_CLOCK),
                *(word for end in cables for word in _network_card(end)),
                "-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
                "-m", str(self.memory_mib), "-M", "memory-backend=ram",
                "-object", f"memory-backend-memfd,id=ram,size={self.memory_mib}M,share=on",
                "-kernel", str(kernel.uncompressed), "-initrd", f"/dev/fd/{initrd.fileno()}",
                "-append", f"{_CMDLINE} {board.cmdline}",
                "-chardev", f"file,id=log,path={log_path},append=on", "-serial", "chardev:log",
                "-chardev", f"socket,id=monitor,fd={lab_monitor.fileno()}",
                "-mon", "monitor,mode=control",
                "-chardev", f"socket,id=files,fd={files.fileno()}",
                "-device", "vhost-user-fs-pci,chardev=files,tag=outer",
                "-device", "virtio-serial-pci,max_ports=3",
                "-chardev", f"socket,id=input,fd={lab_input.fileno()}",
                "-device", "virtserialport,chardev=input,nr=1,name=input",
                "-chardev", f"socket,id=output,fd={lab_output.fileno()}",
                "-device", "virtserialport,chardev=output,nr=2,name=output"])
            for passed_on in ends:
                passed_on.close()
            status = _relay(_frames(outward, not self.icount), inward, stdin,
                            stdout or sys.stdout.buffer, stderr or sys.stderr.buffer)
            last_words = log.read().decode(errors="replace").splitlines()[-60:]
            if status is None:
                last_words += _cpu_state(monitor)
        if status is None:
            raise LabError("\n".join([*last_words, "the lab itself died or hung; "
                                      "this is not a failure of the command"]))
        return status

    def program(self, name: str) -> Path:
        """One of this folder's C files, compiled for the lab."""
        source = _HERE / f"{name}.c"
        compiler = _BOARDS[self.arch].compiler
        return cached(f"{name}-{self.arch}", source.read_bytes(), lambda folder: debian.run(
            compiler, "-D_GNU_SOURCE", "-O2", "-static", "-s", "-o", folder / name, source)) / name

    def _initramfs(self, kernel: Kernel, command: Sequence[str | Path]) -> bytes:
        board = _BOARDS[self.arch]
        system = Path("/") if self.arch == ARCH else debian.foreign_root(self.arch)
        shared = {Path("/var/tmp"),
                  *map(_shared_folder, (CHECKOUT, CACHE, Path.cwd(), Path("/tmp")))}
        env = dict(os.environ, VMM_LAB=self.kernel, VMM_CACHE=str(CACHE), TMPDIR="/run/tmp",
                   VMM_BUILD=str(build_dir(self.arch)), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
                   PATH="/run/lab/bin:/usr/sbin:/usr/bin:/sbin:/bin")
        env.pop("XDG_RUNTIME_DIR", None)
        words = ["env", "-i", "-C", os.getcwd(), *(f"{k}={v}" for k, v in env.items()), *command]
        modules = kernel.module_files(["virtio_pci", "virtio_console", "virtiofs", *board.modules])
        return cpio.archive({
            "init": _HERE / "init.sh",
            "bin/busybox": system / "bin/busybox",
            **{f"modules/{i:02}-{path.name}": path for i, path in enumerate(modules)},
            **{name: self.program(name) for name in board.programs},
            "lab/relay": self.program("relay"),
            "lab/bin/modprobe": '#!/bin/sh\nexec /sbin/modprobe -d /run/lab/kernel "$@"\n',
            "lab/settings": f"SYSTEM={shlex.quote(str(system))}\n"
                            f"KERNEL_ROOT={shlex.quote(str(kernel.root))}\n"
                            f"set -- {shlex.join(sorted(map(str, shared - {Path('/')})))}\n",
            "lab/command": os.fsencode("/bin/cat /run/lab/input | /run/lab/relay /run/lab/output "
                                       f"{shlex.join(map(str, words))}\n"),
        })


def _network_card(cable: socket.socket) -> list[str]:
    return ["-netdev", f"socket,id=cable,fd={cable.fileno()}", "-device",
            f"virtio-net-pci,netdev=cable,romfile=,mac=02:00:00:00:00:{cable.fileno() % 256:02x}"]


def _shared_folder(path: Path) -> Path:
    """What a lab of another architecture takes from outside so that `path` is there."""
    path = path.resolve()
    top = Path(*path.parts[:2])
    return path if top.name in ("usr", "etc") else top


def _spawn(stack: contextlib.ExitStack, log: IO[bytes], keep: Sequence[IO[bytes] | socket.socket],
           command: list[str]) -> None:
    process = subprocess.Popen(_DIE_WITH_PARENT + command, stdin=subprocess.DEVNULL, stdout=log,
                               stderr=log, pass_fds=[item.fileno() for item in keep],
                               start_new_session=True)
    stack.callback(process.wait)
    stack.callback(process.kill)


def _share_root(stack: contextlib.ExitStack, log: IO[bytes]) -> socket.socket:
    """Starts a file server for the outer root, and returns the only connection to it."""
    connection = stack.enter_context(socket.socket(socket.AF_UNIX))
    with socket.socket(socket.AF_UNIX) as listener:
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            listener.bind(f"{folder}/files")
            listener.listen()
            connection.connect(f"{folder}/files")
        as_root = ["unshare", "--map-root-user"] if os.geteuid() else []
        _spawn(stack, log, [listener], [
            *as_root, "prlimit", f"--nofile={_file_limit()}", _VIRTIOFSD,
            f"--fd={listener.fileno()}", "--rlimit-nofile=0",
            "-o", "source=/,sandbox=chroot,cache=always,no_readdirplus,log_level=warn"])
    return connection


def _file_limit() -> int:
    """The file server holds a descriptor for every file that the lab has seen."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def _feed(source: int | None, inward: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while source is not None and (data := os.read(source, 65536)):
            inward.sendall(data)
    with contextlib.suppress(OSError):
        inward.shutdown(socket.SHUT_WR)


def _frames(outward: socket.socket, prod: bool) -> Iterator[tuple[int, int, bytes]]:
    """Each frame's kind, value and data, until the lab ends or falls silent."""
    pending = b""
    deadline = time.monotonic() + _BOOT_LIMIT_S
    outward.settimeout(_PROD_S)
    while time.monotonic() < deadline:
        try:
            if not (received := outward.recv(65536)):
                return
        except TimeoutError:
            with contextlib.suppress(OSError):
                outward.send(b"?" * prod)
            continue
        except ConnectionResetError:
            return
        pending += received
        while len(pending) >= _FRAME.size:
            kind, value = _FRAME.unpack_from(pending)
            end = _FRAME.size + (value if kind in (_STDOUT, _STDERR) else 0)
            if len(pending) < end:
                break
            yield kind, value, pending[_FRAME.size:end]
            pending = pending[end:]
        # Unless it is prodded it speaks by its own clock, which may be far slower.
        deadline = time.monotonic() + _SILENCE_LIMIT_S * (1 if prod else 10)


def _relay(frames: Iterator[tuple[int, int, bytes]], inward: socket.socket, stdin: int | None,
           stdout: IO[bytes], stderr: IO[bytes]) -> int | None:
    """Passes the command's streams on. Returns its status, or None if the lab ended first."""
    feeder = threading.Thread(target=_feed, args=(stdin, inward), daemon=True)
    for kind, value, data in frames:
        if kind == _STATUS:
            return value
        if feeder.ident is None:
            feeder.start()
        if kind != _ALIVE:
            stream = stdout if kind == _STDOUT else stderr
            stream.write(data)
            stream.flush()
    return None


def _cpu_state(monitor: socket.socket) -> list[str]:
    """Where a hung lab's CPU is, and which interrupts it has yet to take."""
    requests = [{"execute": "qmp_capabilities"}, *(
        {"execute": "human-monitor-command", "arguments": {"command-line": f"info {what}"}}
        for what in ("registers", "lapic")), {"execute": "quit"}]
    text = ""
    monitor.settimeout(_SILENCE_LIMIT_S)
    with contextlib.suppress(OSError), monitor.makefile() as replies:
        monitor.sendall("".join(map(json.dumps, requests)).encode())
        for reply in replies:
            text += json.loads(reply).get("return") or ""
    return re.findall(r"^(?:[RE]?IP=| PC=|PSTATE=|LVTT|Timer|ISR|IRR)[^\r\n]*", text, re.MULTILINE)
