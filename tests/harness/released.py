"""The last release, built from the repository's history."""

import tempfile
from pathlib import Path

from lab.debian import run
from lab.paths import ARCH, CHECKOUT, cached

COMMIT = "80d622d59e894e41af5e2050403d6666646efaf4"  # version 0.1.0


def released_vmm() -> Path:
    """Its executable. The first call compiles it."""
    def make(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            run("git", "-C", CHECKOUT, "archive", "--output", f"{scratch}/source.tar", COMMIT)
            run("tar", "-xf", "source.tar", cwd=Path(scratch))
            run("meson", "setup", "-Dtests=false", "build", cwd=Path(scratch))
            run("ninja", "-C", "build", "vmm/vmm", cwd=Path(scratch))
            run("cp", f"{scratch}/build/vmm/vmm", folder)

    return cached(f"released-{ARCH}", COMMIT, make) / "vmm"
