"""Unpacks Debian packages of any suite or architecture, leaving the machine's apt state alone."""

import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from .paths import CHECKOUT, IN_LAB, LabError, cached

BASE_SUITE = "bookworm"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def run(*command: str | Path, cwd: Path | None = None) -> str:
    """Returns the command's output, or raises LabError with it."""
    env = dict(os.environ, LC_ALL="C", PATH=os.environ["PATH"] + ":/usr/sbin:/sbin")
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True,
                          stdin=subprocess.DEVNULL)
    if done.returncode:
        raise LabError(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def sources(suite: str) -> str:
    """A source list for `suite` on the mirrors that this machine already uses."""
    release = platform.freedesktop_os_release().get("VERSION_CODENAME", "")
    listing = run("apt-get", "indextargets", "--no-release-info", "--format",
                  "$(RELEASE) $(REPO_URI)")
    mirrors = dict(line.split(" ", 1) for line in reversed(listing.splitlines()))
    if release not in mirrors:
        raise LabError(f"apt has no source for '{release}'; the lab needs a Debian mirror")
    pairs = [(mirrors[release], suite)]
    if suite == BASE_SUITE and f"{release}-security" in mirrors:
        pairs.append((mirrors[f"{release}-security"], f"{suite}-security"))
    return "".join(f"deb [signed-by={KEYRING}] {uri} {name} main\n" for uri, name in pairs)


class Archive:
    """One suite for one architecture, with apt's state in a temporary folder."""

    def __init__(self, suite: str, arch: str) -> None:
        if IN_LAB:
            raise LabError("the lab has no network: fetch Debian packages before entering it")
        self._folder = tempfile.TemporaryDirectory(prefix="libvmm-apt-")
        state = Path(self._folder.name)
        self._debs = state / "archives"
        (self._debs / "partial").mkdir(parents=True)
        (state / "lists/partial").mkdir(parents=True)
        (state / "status").touch()
        (state / "sources.list").write_text(sources(suite))
        self._options = [f"-o{option}" for option in (
            f"Dir::State={state}", f"Dir::State::status={state}/status", f"Dir::Cache={state}",
            f"Dir::Etc::sourcelist={state}/sources.list", "Dir::Etc::sourceparts=-",
            f"APT::Architecture={arch}", f"APT::Architectures={arch}", "APT::Sandbox::User=root",
            "Acquire::Languages=none", "Acquire::Retries=3", "Debug::NoLocking=true")]
        run("apt-get", *self._options, "update", "--error-on=any")

    def __enter__(self) -> "Archive":
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def depends(self, package: str) -> list[str]:
        listing = run("apt-cache", *self._options, "depends", "--important", package)
        return re.findall(r"Depends: ([a-z0-9][^\s:]*)", listing)

    def unpack(self, packages: Iterable[str], root: Path, *, dependencies: bool = False) -> None:
        if dependencies:
            run("apt-get", *self._options, "install", "--download-only", "--yes",
                "--no-install-recommends", *packages)
        else:
            run("apt-get", *self._options, "download", *packages, cwd=self._debs)
        for name in ("bin", "sbin", "lib"):
            (root / "usr" / name).mkdir(parents=True, exist_ok=True)
            if not (root / name).exists():
                (root / name).symlink_to(f"usr/{name}")
        for deb in sorted(self._debs.glob("*.deb")):
            run("bash", "-o", "pipefail", "-c",
                'dpkg-deb --fsys-tarfile "$1" | tar -x --keep-directory-symlink -C "$2" '
                "--exclude=./usr/share/{doc,man,locale,info}", "unpack", deb, root)
            deb.unlink()


def _listed(pattern: str) -> set[str]:
    return {name for path in (CHECKOUT / "tests/packages").glob(pattern)
            for name in re.sub(r"#.*", "", path.read_text()).split()}


def foreign_root(arch: str) -> Path:
    """A root file system for `arch`: the sysroot of cross builds and the system of its lab.

    It holds the C and Python libraries of tests/packages/*.txt and all of tests/packages/ARCH/.
    """
    libraries = {name for name in _listed("*.txt")
                 if re.fullmatch(r"(?!libclang)z?lib.*-dev|python3-.*", name)}
    packages = sorted(libraries | _listed(f"{arch}/*.txt"))

    def make(root: Path) -> None:
        print(f"lab: unpacking Debian for {arch}", file=sys.stderr)
        with Archive(BASE_SUITE, arch) as archive:
            archive.unpack(packages, root, dependencies=True)
        # The cross linker would follow absolute links out of the sysroot.
        for link in root.glob("usr/lib/*-linux-gnu/*.so"):
            if link.is_symlink() and (target := link.readlink()).is_absolute():
                link.unlink()
                link.symlink_to(os.path.relpath(f"{root}{target}", link.parent))
        # What the packages' installation scripts would have done.
        (root / "usr/bin/awk").symlink_to("mawk")
        (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/bash\n"
                                         "nobody:x:65534:65534::/nonexistent:/bin/false\n")
        (root / "etc/group").write_text("root:x:0:\nnogroup:x:65534:\n")
        (root / "etc/hosts").write_text("127.0.0.1 localhost\n::1 localhost\n")
        # Bytecode is portable, and compiling it under emulation would take minutes.
        run(sys.executable, "-m", "compileall", "-qq", "-s", root, "-p", "/",
            *root.glob("usr/lib/python3*"))

    return cached(f"root-{arch}", (BASE_SUITE, packages), make)
