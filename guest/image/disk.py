"""The two disks of an image's VM. guest/linux/image.c mounts them."""

import errno
import io
import os
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from errors import Failure, last_line, program, progress
from source import Image

DEFAULT_PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def tagged(**words: Iterable[str]) -> bytes:
    """Each word behind its letter and before a NUL, like the settings of the agent's protocol."""
    return b"".join((tag + word).encode(errors="replace") + b"\0"
                    for tag, group in words.items() for word in group)


def _check(name: str, status: int, output: bytes) -> None:
    if status and b"No space left" in output:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if status:
        raise Failure(f"{name}: {last_line(output)}")


def write_root(image: Image, path: Path) -> None:
    """A squashfs with the image's files in root/, and beside that its settings."""
    command = [program("sqfstar", "squashfs-tools"), "-quiet", "-no-progress", "-comp", "lz4",
               "-b", "64K", "-mem", "256M", "-exit-on-error", str(path)]
    tree = image.tree()
    volumes = image.config.get("Volumes")
    for folder in ("dev", "proc", "sys", *image.words("WorkingDir"),
                   *(volumes if isinstance(volumes, dict) else [])):
        tree.folder(folder.split("/"))
    if not tree.folder(["tmp"], make=False) and (temporary := tree.folder(["tmp"])):
        temporary.info.mode = 0o1777
    settings = tagged(e=[DEFAULT_PATH, *(word for word in image.words("Env") if "=" in word)],
                      w=image.words("WorkingDir"), u=image.words("User"))
    header = tarfile.TarInfo("settings")
    header.size = len(settings)

    progress(f"Making a disk of {tree.entries} files")
    with tempfile.TemporaryFile() as output:
        with suppress(BrokenPipeError), subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output) as packer:
            with tarfile.open(mode="w|", fileobj=packer.stdin, bufsize=1 << 16,
                              encoding="utf-8") as stream:
                stream.addfile(header, io.BytesIO(settings))
                tree.write(stream, "root")
        output.seek(0)
        _check("sqfstar", packer.wait(), output.read())


def write_scratch(path: Path, size_bytes: int) -> None:
    """An empty ext4 that is nearly all hole. It ends with its VM, so it needs no journal."""
    with open(path, "wb") as file:
        file.truncate(size_bytes)
    done = subprocess.run(
        [program("mke2fs", "e2fsprogs"), "-q", "-F", "-t", "ext4", "-b", "4096", "-m", "0", "-O",
         "^has_journal,^resize_inode,sparse_super2", "-E", "lazy_itable_init=1,num_backup_sb=0",
         path], capture_output=True)
    _check("mke2fs", done.returncode, done.stderr)
