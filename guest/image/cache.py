"""The cache of converted images. docs/images.md has its layout, and vmm/cli/image.c reads it."""

import fcntl
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import disk
import source
from errors import Failure, last_line, progress


def _is_sound(path: Path) -> bool:
    """A finished file has its size as its time, which any later write upsets."""
    return path.exists() and path.stat().st_mtime_ns == path.stat().st_size * 1000


def _publish(made: Path, path: Path) -> None:
    with open(made, "rb") as file:
        os.fsync(file.fileno())
    os.utime(made, ns=(0, made.stat().st_size * 1000))
    path.parent.mkdir(parents=True, exist_ok=True)
    made.replace(path)


@contextmanager
def _turn(cache: Path) -> Iterator[Path]:
    """Waits for other changes to the cache, and gives an empty folder to work in."""
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(cache / "lock", "wb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress("Waiting for another vmm that is preparing an image")
            fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(cache / "work", ignore_errors=True)
        (cache / "work").mkdir()
        try:
            yield cache / "work"
        finally:
            shutil.rmtree(cache / "work", ignore_errors=True)


def _names(cache: Path) -> dict[Path, str]:
    """Each link to an image, and the reference that it stands for."""
    return {Path(cache, "names", note.stem): os.fsdecode(note.read_bytes())
            for note in sorted(cache.glob("names/*.txt"))}


def _forget(cache: Path, links: list[Path]) -> None:
    for link in links:
        link.unlink(missing_ok=True)
        link.with_suffix(".txt").unlink(missing_ok=True)
    used = {link.resolve() for link in _names(cache)}
    for folder in cache.glob("images/*"):
        if folder.resolve() not in used:
            shutil.rmtree(folder)


def _convert(cache: Path, reference: str, key: str, work: Path) -> None:
    image = source.fetch(reference, key, work)
    folder, link = cache / "images" / image.digest, cache / "names" / key
    if not (_is_sound(folder / "root") and _is_sound(folder / "command")):
        (work / "command").write_bytes(disk.tagged(e=image.words("Entrypoint"),
                                                   c=image.words("Cmd")))
        disk.write_root(image, work / "root")
        shutil.rmtree(folder, ignore_errors=True)
        _publish(work / "command", folder / "command")
        _publish(work / "root", folder / "root")
    link.parent.mkdir(exist_ok=True)
    link.with_suffix(".txt").write_bytes(os.fsencode(reference))
    (work / "link").symlink_to(f"../images/{image.digest}")
    (work / "link").replace(link)
    _forget(cache, [other for other, name in _names(cache).items()
                    if name == reference and other != link])


def prepare(cache: Path, reference: str, key: str, space_bytes: int, pull: bool) -> None:
    scratch = cache / f"scratch-{space_bytes}"
    with _turn(cache) as work:
        if pull or not all(_is_sound(cache / "names" / key / name) for name in ("root", "command")):
            _convert(cache, reference, key, work)
        if not _is_sound(scratch):
            disk.write_scratch(work / "scratch", space_bytes)
            _publish(work / "scratch", scratch)


def make_guest(cache: Path, folder: Path) -> None:
    here = Path(__file__).resolve().parent
    maker = here.parent / "vmm-make-guest"
    with _turn(cache):
        progress("Making the default guest, which takes Debian's kernel")
        done = subprocess.run([maker if maker.exists() else here.parents[2] / "bin/vmm-make-guest",
                               "--", folder], capture_output=True)
    if done.returncode:
        raise Failure(last_line(done.stderr))


def describe(cache: Path) -> list[dict[str, Any]]:
    return [{"image": name, "digest": link.resolve().name,
             "bytes": sum(path.stat().st_blocks * 512 for path in link.iterdir()),
             "templates": len(list(link.glob("*.template")))}
            for link, name in _names(cache).items() if link.exists()]


def remove(cache: Path, wanted: str) -> None:
    """By its reference or the start of its digest. Running VMs keep what they have open."""
    with _turn(cache):
        links = [link for link, name in _names(cache).items()
                 if name == wanted
                 or (len(wanted) >= 12 and link.resolve().name.startswith(wanted))]
        if not links:
            raise Failure("it is not in the cache; see 'vmm image list'")
        _forget(cache, links)
