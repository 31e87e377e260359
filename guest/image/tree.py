"""An image's files as a tree in memory. No entry touches the host's disk, so none escapes."""

import copy
import os
import stat
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from errors import Failure

MAX_ENTRIES = 4_000_000
MAX_DEPTH = 256
MAX_LINKS = 40
MAX_HEADER_BYTES = 1 << 20
WHITEOUT, OPAQUE, XATTR = ".wh.", ".wh..wh..opq", "SCHILY.xattr."


@dataclass(eq=False)
class Node:
    """Hard links share one."""

    info: tarfile.TarInfo
    source: tarfile.TarFile | Path | None = None  # of a regular file's contents
    children: dict[str, "Node"] = field(default_factory=dict)


def _new_folder() -> Node:
    info = tarfile.TarInfo()
    info.type, info.mode = tarfile.DIRTYPE, 0o755
    return Node(info)


class _Header(tarfile.TarInfo):
    """tarfile reads a long name or a set of attributes whole, whatever its size."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> "_Header":
        header = super().frombuf(buf, encoding, errors)
        if header.size < 0 or (header.type in b"xXgLK" and header.size > MAX_HEADER_BYTES):
            raise Failure(f"a layer has a header of {header.size} bytes")
        return header


def _parts(name: str) -> list[str]:
    parts = [part for part in os.path.normpath("/" + name).split("/") if part]
    if any(len(os.fsencode(part)) > 255 or "\0" in part for part in parts):
        raise Failure(f"a layer has the impossible name {name[:80]}")
    return parts


class Tree:
    def __init__(self) -> None:
        self.root = _new_folder()
        self.entries = 0

    def folder(self, parts: list[str], make: bool = True) -> Node | None:
        """Follows links as the guest would, for whom there is nothing above the root."""
        trail, left, links = [self.root], parts[::-1], 0
        while left:
            name = left.pop()
            node = trail[-1].children.get(name)
            if name in ("", ".", ".."):
                if name == ".." and len(trail) > 1:
                    trail.pop()
            elif node and node.info.issym():
                if (links := links + 1) > MAX_LINKS:
                    raise Failure(f"the links in /{'/'.join(parts)} form a loop")
                left += node.info.linkname.split("/")[::-1]
                trail = trail[:1] if node.info.linkname.startswith("/") else trail
            elif node and node.info.isdir():
                trail.append(node)
            elif make:
                trail[-1].children[name] = _new_folder()
                trail.append(trail[-1].children[name])
                self._count()
            else:
                return None
            if len(trail) > MAX_DEPTH:
                raise Failure(f"its folders are nested more than {MAX_DEPTH} deep")
        return trail[-1]

    def _count(self) -> None:
        self.entries += 1
        if self.entries > MAX_ENTRIES:
            raise Failure(f"it has more than {MAX_ENTRIES} files")

    def _add(self, parts: list[str], node: Node) -> None:
        if not parts:
            self.root.info = node.info if node.info.isdir() else self.root.info
        elif parent := self.folder(parts[:-1]):
            old = parent.children.get(parts[-1])
            if old and old.info.isdir() and node.info.isdir():
                node.children = old.children
            parent.children[parts[-1]] = node

    def _linked(self, info: tarfile.TarInfo) -> Node:
        parts = _parts(info.linkname)
        parent = self.folder(parts[:-1], make=False) if parts else None
        node = parent.children.get(parts[-1]) if parent else None
        if not node or node.info.isdir():
            raise Failure(f"{info.name} is a hard link to {info.linkname}, which is not a file")
        return node

    def add_layer(self, path: Path) -> None:
        layer = tarfile.TarFile(path, tarinfo=_Header, encoding="utf-8")
        entries = []
        # Whiteouts are for the layers below, wherever they stand in this one.
        for info in layer:
            self._count()
            parts = _parts(info.name)
            if not any(part.startswith(WHITEOUT) for part in parts):
                entries.append((parts, info))
            elif parent := self.folder(parts[:-1], make=False):
                if parts[-1] == OPAQUE:
                    parent.children.clear()
                parent.children.pop(parts[-1].removeprefix(WHITEOUT), None)
        for parts, info in entries:
            self._add(parts, self._linked(info) if info.islnk() else Node(info, layer))

    def add_folder(self, top: Path) -> None:
        """The user's own files become root's, as in a container that has no root behind it."""
        describer = tarfile.TarFile(os.devnull, "w")
        left: list[list[str]] = [[]]
        while left:
            self._count()
            path = top.joinpath(*(parts := left.pop()))
            if stat.S_ISSOCK(path.lstat().st_mode):
                continue
            info = describer.gettarinfo(path, "/".join([".", *parts]))
            info.uid = 0 if info.uid == os.geteuid() else info.uid
            info.gid = 0 if info.gid == os.getegid() else info.gid
            info.pax_headers = {
                XATTR + name: os.getxattr(path, name, follow_symlinks=False).decode(
                    errors="surrogateescape")
                for name in os.listxattr(path, follow_symlinks=False) if name != "security.selinux"}
            self._add(parts, self._linked(info) if info.islnk() else Node(info, path))
            if info.isdir():
                left += [[*parts, name] for name in sorted(os.listdir(path), reverse=True)]

    def _walk(self, node: Node, name: str) -> Iterator[tuple[str, Node]]:
        # The guest's overlay would take such a device for a whiteout.
        if not (node.info.ischr() and not node.info.devmajor and not node.info.devminor):
            yield name, node
        for child in sorted(node.children):
            yield from self._walk(node.children[child], f"{name}/{child}")

    def write(self, stream: tarfile.TarFile, top: str) -> None:
        first_names: dict[Node, str] = {}
        for name, node in self._walk(self.root, top):
            info = copy.copy(node.info)
            info.name, info.uname, info.gname = name, "", ""
            info.mtime = min(max(int(info.mtime), 0), 2**32 - 1)
            info.pax_headers = {
                key: value for key, value in info.pax_headers.items()
                if key.startswith((XATTR + "user.", XATTR + "security.", XATTR + "trusted."))
                and not key.startswith(XATTR + "trusted.overlay.")}
            if first_names.setdefault(node, name) != name:
                info.type, info.linkname = tarfile.LNKTYPE, first_names[node]
            if not info.isreg():
                info.size = 0
                stream.addfile(info)
                continue
            info.type = tarfile.REGTYPE
            if isinstance(node.source, Path):
                with open(node.source, "rb") as contents:
                    stream.addfile(info, contents)
            elif node.source:
                stream.addfile(info, node.source.extractfile(node.info))
