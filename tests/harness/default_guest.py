"""The default guest, made offline from the cached stock kernel."""

import subprocess
import tempfile
from pathlib import Path

from lab.debian import run
from lab.kernel import stock_kernel
from lab.paths import ARCH, CHECKOUT, build_dir, cached

from .released import COMMIT


def make_guest(folder: Path, *args: object) -> None:
    command = [build_dir() / "guest/vmm-make-guest", "--from", stock_kernel().root,
               "--busybox", "/bin/busybox", *args, folder]
    subprocess.run([str(word) for word in command], check=True)


def default_guest() -> Path:
    """A folder for VMM_GUEST_DIR."""
    programs = [build_dir() / "guest" / name for name in ("vmm-make-guest", "vmm-init")]
    inputs = (stock_kernel().root, [path.read_bytes() for path in programs])
    return cached("default-guest/image", inputs, make_guest)


def released_guest() -> Path:
    """The same, as the last release's script and init make it."""
    def make(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            run("git", "-C", CHECKOUT, "archive", "--output", f"{scratch}/source.tar", COMMIT)
            run("sh", "-ec", "tar -xf source.tar; cc -O2 -D_GNU_SOURCE -I. -static "
                "guest/linux/*.c -o guest/linux/vmm-init", cwd=Path(scratch))
            run(f"{scratch}/guest/linux/vmm-make-guest", "--from", stock_kernel().root, "--busybox",
                "/bin/busybox", folder)

    return cached(f"released-guest-{ARCH}", (COMMIT, stock_kernel().root), make)
