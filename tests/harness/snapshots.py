"""Snapshots of the memory workload, and a reader of their files that follows docs/snapshots.md."""

import itertools
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .vm import Vm, Vmm

KIB, MIB = 1 << 10, 1 << 20
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
MEMORY_OFFSET = 64 * KIB
LOADS = ("lazy", "map", "eager")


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
    """A snapshot that holds its own memory. No checksum is verified."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata_offset, length = struct.unpack("<QQ", self.read(16, 16))
        self.metadata = dict(sections(self.read(self.metadata_offset, length)))
        self.page_bytes, self.pages = struct.unpack("<IQ", self.metadata["SNAP"][-22:-10])
        self.table_offset = MEMORY_OFFSET + self.pages * self.page_bytes
        self.table = struct.unpack(f"<{self.pages}Q", self.read(self.table_offset, 8 * self.pages))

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
            merged[span] = diff.read(MEMORY_OFFSET + span.start, diff.page_bytes)
    if merged == wanted:
        return []
    return [page for page, span in enumerate(spans) if merged[span] != wanted[span]]
