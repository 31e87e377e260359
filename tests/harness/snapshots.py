"""Snapshots of the memory workload, and a reader of their files that follows docs/snapshots.md."""

import bisect
import contextlib
import ctypes
import fcntl
import itertools
import os
import re
import signal
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lab.host import Lab

from .process import Process, wait_until
from .vm import Vm, Vmm

KIB, MIB = 1 << 10, 1 << 20
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
MEMORY_OFFSET = 64 * KIB
LOADS = ("lazy", "map", "eager")
# Fixtures are made there. Its TSC counts instructions, so it has the same rate on every machine.
X86_LAB = Lab("amd64", cpu="EPYC", icount=True, memory_mib=512)
_IN_MODIFY = 2
_ZEROS = 1


def start_workload(vmm: Vmm, keys: str, *args: object, memory: str = "64M", cpus: int = 1,
                   **options: Any) -> Vm:
    """Returns once the guest has filled its memory."""
    vm = vmm.run("--builtin", f"memory,{keys}", "--memory", memory, "--cpus", cpus, *args,
                 **options)
    vm.expect(r"ready .*\n")
    return vm


def ask(vm: Vm, command: str) -> dict[str, int]:
    """Gives the workload a command, and returns its answer unless it has seen a bad page."""
    answer = {"v": "verify", "p": "pass", "c": "count", "h": "held"}[command]
    vm.send(command)
    words = vm.expect(rf"^{answer} (.*)\n")[1].split()
    figures = {key: int(value) for key, value in (word.split("=") for word in words)}
    assert figures["pages"] or command in "ch", vm.report()
    assert figures["bad"] == 0, vm.report()
    return figures


def drop_from_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def waiting_faults(pid: int) -> int:
    """How many faults an outside handler has yet to read."""
    counts = [0]
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(OSError):
            counts += map(int, re.findall(r"^pending:\s+(\d+)", path.read_text(), re.MULTILINE))
    return max(counts)


def _written_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/io").read_text().split("wchar:")[1].split()[0])


@contextlib.contextmanager
def stopped_midway(vm: Vm, folder: Path, least_bytes: int) -> Iterator[Callable[[], int]]:
    """Has the kernel stop the monitor at each write in `folder`, so a save cannot outrun a test.

    Gives a function that lets it write `least_bytes`, and returns how many it has written.
    """
    libc, start_bytes = ctypes.CDLL(None), _written_bytes(vm.pid)

    def stopped() -> bool:
        # Not waitid(): a vCPU that waits for a page cannot stop, and its pager has stopped.
        states = []
        for thread in Path(f"/proc/{vm.pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                states.append((thread / "stat").read_text())
        return all(") T " in state or "(vmm-vcpu" in state for state in states)

    def advance() -> int:
        while wait_until(stopped) and _written_bytes(vm.pid) - start_bytes < least_bytes:
            events.read(65536)  # or the next would be merged with this one, and send no signal
            vm.kill(signal.SIGCONT)
        return _written_bytes(vm.pid) - start_bytes

    try:
        with open(libc.inotify_init1(os.O_CLOEXEC), "rb", buffering=0) as events:
            assert libc.inotify_add_watch(events.fileno(), bytes(folder), _IN_MODIFY) >= 0
            fcntl.fcntl(events, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
            fcntl.fcntl(events, fcntl.F_SETOWN, vm.pid)
            fcntl.fcntl(events, fcntl.F_SETSIG, signal.SIGSTOP)
            yield advance
    finally:
        vm.kill(signal.SIGCONT)


def flip_bit(path: Path, offset: int) -> None:
    """A second call undoes it."""
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 0x10]), offset)


def sections(state: bytes) -> Iterator[tuple[str, bytes]]:
    """The type and payload of each section of saved state."""
    magic, _, count = struct.unpack_from("<8sII", state)
    assert magic == b"VMMSTATE"
    offset = 16
    for _ in range(count):
        kind, _, _, length = struct.unpack_from("<4sIII", state, offset)
        yield kind.decode(), state[offset + 16:offset + 16 + length]
        offset += 16 + length + 8


class SnapshotFile:
    """A snapshot that holds its own memory, and no disk. No checksum is verified."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata_offset, length = struct.unpack("<QQ", self.read(16, 16))
        self.metadata = dict(sections(self.read(self.metadata_offset, length)))
        self.page_bytes, self.pages = struct.unpack("<IQ", self.metadata["SNAP"][-22:-10])
        self.places: dict[int, int] = {}  # of a diff's pages, among those that it has
        if "PACK" in self.metadata:
            self._read_records()
        else:
            self.table_offset = MEMORY_OFFSET + self.pages * self.page_bytes
            self.table = list(struct.unpack(f"<{self.pages}Q",
                                            self.read(self.table_offset, 8 * self.pages)))

    def _read_records(self) -> None:
        _, packed, count = struct.unpack("<QQQ", self.metadata["PACK"])
        ends = [end for end, in struct.iter_unpack("<I", self.metadata["TEND"])]
        self.table_offset = MEMORY_OFFSET + packed * self.page_bytes
        self.table = [0] * self.pages
        records = struct.iter_unpack("<QII", self.read(self.table_offset, 16 * count))
        for number, (entry, place, index) in enumerate(records):
            page = 512 * bisect.bisect_right(ends, number) + index
            self.table[page] = entry
            if entry != _ZEROS:
                self.places[page] = place

    def read(self, offset: int, length: int) -> bytes:
        with self.path.open("rb") as file:
            return os.pread(file.fileno(), length, offset)

    def memory(self) -> bytes:
        return self.read(MEMORY_OFFSET, self.pages * self.page_bytes)


def differing_pages(full: Path, chain: list[Path]) -> list[int]:
    """The pages in which a full snapshot differs from a chain, which starts with its base."""
    reference = SnapshotFile(full)
    spans = [slice(page * reference.page_bytes, (page + 1) * reference.page_bytes)
             for page in range(reference.pages)]
    merged, wanted = bytearray(SnapshotFile(chain[0]).memory()), reference.memory()
    for diff in map(SnapshotFile, chain[1:]):
        for span in itertools.compress(spans, diff.table):
            merged[span] = bytes(diff.page_bytes)
        for page, place in diff.places.items():
            merged[spans[page]] = diff.read(MEMORY_OFFSET + place * diff.page_bytes,
                                            diff.page_bytes)
    if merged == wanted:
        return []
    return [page for page, span in enumerate(spans) if merged[span] != wanted[span]]


def page_handler(vmm: Vmm, memory: object, batch_pages: int = 1) -> tuple[Process, Path]:
    """An outside handler for a memory file, and its socket."""
    path = vmm.socket_path()
    handler = Process([sys.executable, "-I", Path(__file__).with_name("page_handler.py"), path,
                       memory, batch_pages])
    vmm.adopt(handler)
    handler.expect("listening")
    return handler, path
