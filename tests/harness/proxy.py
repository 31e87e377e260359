"""Stands between a migration's source and its target, and does harm at a chosen message."""

import contextlib
import ctypes
import itertools
import socket
import struct
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

MESSAGES = ("HELLO WELCOME ABORT PING OFFER ACCEPT PAGES MARK STALE STATE READY COMMIT RUNNING "
            "WANT FETCH PROGRESS DONE BYE SUMS").split()
HEADER = struct.Struct("<4sIIQI")
_TLS_HEADER = struct.Struct(">BHH")
_HELLO_PAGE_BYTES = HEADER.size + 12


def xxh3(data: bytes, seed: int = 0) -> int:
    function = ctypes.CDLL("libxxhash.so.0").XXH3_64bits_withSeed
    function.restype = ctypes.c_uint64
    return int(function(data, ctypes.c_size_t(len(data)), ctypes.c_uint64(seed)))


def encode(name: str, body: bytes, number: int) -> bytes:
    start = HEADER.pack(b"VMMm", MESSAGES.index(name) + 1, len(body), xxh3(body), 0)[:-4]
    return start + struct.pack("<I", xxh3(start, number) & 0xffffffff) + body


@dataclass
class Frame:
    """A message, or where the stream is encrypted one record, named TLS."""

    name: str
    checked: bytes  # the part under a checksum
    pages: bytes
    connection: "Connection"
    sink: socket.socket
    number: int  # in its direction

    @property
    def body(self) -> bytes:
        return self.checked[HEADER.size:]

    def rewrite(self, body: bytes) -> bool:
        """Gives it another body, with checksums to match."""
        self.checked = encode(self.name, body, self.number)
        return True


# Returns whether the frame should still be passed on.
Harm = Callable[[Frame], bool | None]


@dataclass
class Trap:
    """Springs once, on the frame of this name that has `skip` others before it.

    Frames shorter than `least_bytes` do not count.
    """

    name: str
    harm: Harm
    skip: int = 0
    least_bytes: int = 0
    met: int = 0
    sprung: threading.Event = field(default_factory=threading.Event)


class Connection:
    def __init__(self, source: socket.socket, target: socket.socket) -> None:
        self.ends = (source, target)
        self.stalled = False
        self.was_cut = False
        self.page_bytes = 0

    def cut(self) -> None:
        self.was_cut = True
        for end in self.ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def _read(stream: socket.socket, length: int) -> bytes:
    data = b""
    while len(data) < length:
        if not (part := stream.recv(length - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += part
    return data


def _data_pages(body: bytes) -> int:
    return sum((carried & ~zero).bit_count()
               for carried, zero in struct.iter_unpack("<QQ", body[12:]))


def _read_frame(stream: socket.socket, connection: Connection) -> tuple[str, bytes, bytes]:
    start = _read(stream, _TLS_HEADER.size)
    if not start.startswith(b"VMM"):
        return "TLS", start + _read(stream, _TLS_HEADER.unpack(start)[2]), b""
    header = start + _read(stream, HEADER.size - len(start))
    _, kind, length, _, _ = HEADER.unpack(header)
    name, body = MESSAGES[kind - 1], _read(stream, length)
    if name == "HELLO":
        connection.page_bytes = struct.unpack_from("<I", header + body, _HELLO_PAGE_BYTES)[0]
    pages = _data_pages(body) if name == "PAGES" else 0
    return name, header + body, _read(stream, pages * connection.page_bytes)


class Proxy:
    """Listens on the Unix socket `path`, and passes each connection on to the Unix `target`."""

    def __init__(self, path: Path, target: str, *traps: Trap) -> None:
        self.address = f"unix:{path}"
        self.traps = list(traps)
        self.seen: Counter[str] = Counter()
        self.down = False
        # Sees each frame before the traps do. No other frame passes meanwhile.
        self.watch: Callable[[Frame], object] = lambda _: None
        self._release: threading.Event | None = None
        self._target = target.removeprefix("unix:")
        self._connections: list[Connection] = []
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        self.cut()
        if self._release:
            self._release.set()
        for thread in self._threads:
            thread.join()
        for connection in self._connections:
            for end in connection.ends:
                end.close()

    def hold_postcopy_for(self, trap: Trap) -> None:
        """Passes no page on after COMMIT until `trap` has sprung, so the end cannot come first."""
        self._release = trap.sprung

    def cut(self, _: Frame | None = None) -> bool:
        """Closes every connection."""
        for connection in list(self._connections):
            connection.cut()
        return False

    def go_down(self, _: Frame | None = None) -> bool:
        """The same, and closes new ones at once until `down` is cleared."""
        self.down = True
        return self.cut()

    def stall(self, _: Frame | None = None) -> bool:
        """Passes nothing more on over the present connections, not even their end."""
        for connection in list(self._connections):
            connection.stalled = True
        return False

    def _accept(self) -> None:
        while True:
            try:
                source, _ = self._listener.accept()
            except OSError:
                return
            target = socket.socket(socket.AF_UNIX)
            connection = Connection(source, target)
            self._connections.append(connection)
            if self.down or target.connect_ex(self._target):
                source.close()
                target.close()
                continue
            for ends in ((source, target), (target, source)):
                thread = threading.Thread(target=self._relay, args=(connection, *ends), daemon=True)
                self._threads.append(thread)
                thread.start()

    def _trap_for(self, frame: Frame) -> Trap | None:
        if self._release and frame.name == "PAGES" and self.seen["COMMIT"]:
            self._release.wait()
        with self._lock:
            if frame.connection.stalled or frame.connection.was_cut:
                return None
            self.watch(frame)
            self.seen[frame.name] += 1
            length = len(frame.checked) + len(frame.pages)
            traps = [trap for trap in self.traps
                     if trap.name == frame.name and length >= trap.least_bytes]
            for trap in traps:
                trap.met += 1
            return next((trap for trap in traps if trap.met == trap.skip + 1), None)

    def _relay(self, connection: Connection, stream: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError, EOFError):
            for number in itertools.takewhile(lambda _: not connection.stalled, itertools.count()):
                frame = Frame(*_read_frame(stream, connection), connection, sink, number)
                trap = self._trap_for(frame)
                passed = not trap or trap.harm(frame)
                if trap:
                    trap.sprung.set()
                if passed and not connection.stalled:
                    sink.sendall(frame.checked + frame.pages)
        if not connection.stalled:
            # What is on its way in the other direction still arrives, as over a network.
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_WR)
            with contextlib.suppress(OSError):
                stream.shutdown(socket.SHUT_RD)
