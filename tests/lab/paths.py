"""Where things are, and the cache that keeps downloads and images outside the checkout."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("VMM_CACHE")
             or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "libvmm")

# Architectures go by Debian's names.
ARCH = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]

# Inside the lab, the flavour of its kernel; otherwise empty.
IN_LAB = os.environ.get("VMM_LAB", "")


class LabError(Exception):
    """The tooling failed, as opposed to the command or test that it was to run."""


def build_dir(arch: str = ARCH) -> Path:
    """The build folder for `arch`. VMM_BUILD overrides the native one."""
    override = os.environ.get("VMM_BUILD") if arch == ARCH else None
    return CHECKOUT / (override or f"build-{arch}")


def digest(*inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


@contextlib.contextmanager
def locked(name: str) -> Iterator[None]:
    CACHE.joinpath("locks").mkdir(parents=True, exist_ok=True)
    with open(CACHE / "locks" / name, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(name: str, inputs: object, make: Callable[[Path], object]) -> Path:
    """Returns the folder that `make` filled for these inputs, calling it only the first time."""
    final = CACHE / f"{name}-{digest(inputs)}"
    if final.exists():
        return final
    with locked(final.name.replace("/", "-")):
        if final.exists():
            return final
        final.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=final.parent))
        try:
            make(draft)
            draft.chmod(0o755)
            try:
                draft.rename(final)
            except OSError:
                # Locks do not reach from one lab to another, so two can make the same thing.
                if not final.exists():
                    raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return final
