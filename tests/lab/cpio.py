"""Writes the archive format of an initramfs."""

import stat
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

_FOLDERS = ("bin", "dev", "mnt", "proc", "run", "sys", "tmp")


def _entry(name: str, mode: int, data: bytes = b"") -> bytes:
    path = name.encode() + b"\0"
    fields = (0, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(path), 0)
    head = b"070701" + b"".join(b"%08x" % field for field in fields) + path
    return head + bytes(-len(head) % 4) + data + bytes(-len(data) % 4)


def archive(files: Mapping[str, Path | str | bytes]) -> bytes:
    """Packs executable files, given by path or by content, with the usual mount points."""
    contents = {name.lstrip("/"): source for name, source in files.items()}
    folders = {str(parent) for name in contents for parent in PurePosixPath(name).parents[:-1]}
    entries = [_entry(name, stat.S_IFDIR | 0o755) for name in sorted(folders.union(_FOLDERS))]
    for name, source in contents.items():
        if isinstance(source, Path):
            source = source.read_bytes()
        data = source.encode() if isinstance(source, str) else source
        entries.append(_entry(name, stat.S_IFREG | 0o755, data))
    return b"".join(entries) + _entry("TRAILER!!!", 0)
