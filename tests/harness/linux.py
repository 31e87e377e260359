"""Linux guests: Debian's stock kernel, and a busybox initramfs around a test's own script."""

import re
import shutil
import struct
import subprocess
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path

from lab import cpio
from lab.kernel import stock_kernel
from lab.paths import ARCH, IN_LAB, cached

CMDLINE = "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check"
if IN_LAB and ARCH == "amd64":
    # The emulator hides XSETBV from KVM, so Linux would warn of a wrong size and give XSAVE up.
    CMDLINE += " noxsave"

_INIT = """\
#!/bin/busybox sh
/bin/busybox mount -t proc proc /proc
/bin/busybox --install -s /bin
export PATH=/usr/bin:/bin
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
for module in {modules}; do insmod /modules/$module; done
sh /script || echo "init: the script failed with status $?"
poweroff -f
"""


def with_libraries(programs: Iterable[str | Path]) -> dict[str, Path]:
    files = {}
    for program in programs:
        if not (path := shutil.which(program)):
            raise FileNotFoundError(f"no program {program} to put in the guest")
        files[f"usr/bin/{Path(path).name}"] = Path(path)
        listing = subprocess.run(["ldd", path], capture_output=True, text=True).stdout
        files |= {name: Path(name) for name in re.findall(r"\s(/.*) \(0x", listing)}
    return files


def initramfs(script: str, *, modules: Iterable[str] = (), programs: Iterable[str | Path] = (),
              files: Mapping[str, Path | str | bytes] | None = None) -> Path:
    """Returns a cached image that loads `modules`, runs the shell `script` and powers off.

    `programs` come from this system, with their libraries, and go to /usr/bin. Call one by its
    path if busybox has an applet of the same name. `files` maps guest paths to sources or contents.
    """
    module_files = stock_kernel().module_files(modules) if modules else []
    contents: dict[str, Path | str | bytes] = {
        "init": _INIT.format(modules=" ".join(path.name for path in module_files)),
        "script": textwrap.dedent(script),
        "bin/busybox": Path("/bin/busybox"),
        **{f"modules/{path.name}": path for path in module_files},
        **with_libraries(programs),
        **(files or {}),
    }
    inputs = {name: (str(item), item.stat().st_size, item.stat().st_mtime_ns)
              if isinstance(item, Path) else item for name, item in contents.items()}
    return cached("initramfs/image", inputs, lambda folder: (folder / "initrd").write_bytes(
        cpio.archive(contents))) / "initrd"


def linux_args(script: str, *, cmdline: str = "", modules: Iterable[str] = (),
               programs: Iterable[str | Path] = (),
               files: Mapping[str, Path | str | bytes] | None = None) -> list[str]:
    """The --kernel, --initrd and --cmdline with which `vmm run` boots Linux into `script`."""
    initrd = initramfs(script, modules=modules, programs=programs, files=files)
    return ["--kernel", str(stock_kernel().uncompressed), "--initrd", str(initrd),
            "--cmdline", f"{CMDLINE} {cmdline}".strip()]


def tiny_kernel(code: bytes) -> bytes:
    """An x86 ELF file that starts `code` at 1 MiB, in 32-bit mode."""
    note = struct.pack("<III4sI", 4, 4, 18, b"Xen", 0x100000)
    header = struct.pack("<4s3B9xHHIQQQIHHH6x", b"\x7fELF", 2, 1, 1,
                         2, 62, 1, 0, 64, 0, 0, 64, 56, 2)
    segments = (struct.pack("<IIQQQQQQ", 4, 0, 176, 0, 0, len(note), 0, 4)
                + struct.pack("<IIQQQQQQ", 1, 5, 176 + len(note), 0, 0x100000, len(code), 4096, 1))
    return header + segments + note + code
