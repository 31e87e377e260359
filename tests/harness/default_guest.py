"""The default guest, made offline from the cached stock kernel."""

import subprocess
from pathlib import Path

from lab.kernel import stock_kernel
from lab.paths import build_dir, cached


def make_guest(folder: Path, *args: object) -> None:
    command = [build_dir() / "guest/vmm-make-guest", "--from", stock_kernel().root,
               "--busybox", "/bin/busybox", *args, folder]
    subprocess.run([str(word) for word in command], check=True)


def default_guest() -> Path:
    """A folder for VMM_GUEST_DIR."""
    programs = [build_dir() / "guest" / name for name in ("vmm-make-guest", "vmm-init")]
    inputs = (stock_kernel().root, [path.read_bytes() for path in programs])
    return cached("default-guest/image", inputs, make_guest)
