"""Debian's Linux source, and a kernel made from it in the style of Firecracker's older ones."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .debian import BASE_SUITE, Archive, run
from .paths import ARCH, cached

SOURCE_PACKAGE = "linux-source-6.12"

# No ACPI, PCI or PVH: the MP table and the command line describe the whole machine.
_WITHOUT_ACPI = """64BIT SMP X86_MPPARSE HYPERVISOR_GUEST PARAVIRT KVM_GUEST PRINTK TTY SERIAL_8250
    SERIAL_8250_CONSOLE BLK_DEV_INITRD BINFMT_ELF BINFMT_SCRIPT PROC_FS SYSFS DEVTMPFS MULTIUSER
    FUTEX POSIX_TIMERS BLOCK BLK_DEV VIRTIO_MENU VIRTIO_MMIO VIRTIO_MMIO_CMDLINE_DEVICES VIRTIO_BLK
    INPUT INPUT_KEYBOARD KEYBOARD_ATKBD SERIO SERIO_I8042 VT RTC_CLASS RTC_DRV_CMOS""".split()


@contextlib.contextmanager
def linux_source(*parts: str) -> Iterator[Path]:
    """Unpacks the named files and folders, or everything, for the length of the block."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        tarball = Path(f"usr/src/{SOURCE_PACKAGE}.tar.xz")
        root = Path("/")
        if not (root / tarball).exists():
            root = scratch
            with Archive(BASE_SUITE, ARCH) as archive:
                archive.unpack([SOURCE_PACKAGE], root)
        run("tar", "-xf", root / tarball, *(f"{SOURCE_PACKAGE}/{part}" for part in parts),
            cwd=scratch)
        yield scratch / SOURCE_PACKAGE


def kernel_without_acpi() -> Path:
    """An x86-64 vmlinux. The first call compiles it, in a few minutes."""
    def make(folder: Path) -> None:
        print(f"lab: compiling a small kernel from {SOURCE_PACKAGE}", file=sys.stderr)
        with linux_source() as source:
            run("make", "tinyconfig", cwd=source)
            run("scripts/config", *(word for name in _WITHOUT_ACPI for word in ("-e", name)),
                cwd=source)
            run("make", f"-j{os.cpu_count()}", "olddefconfig", "vmlinux", cwd=source)
            run("cp", source / "vmlinux", folder)

    return cached("kernel-without-acpi", (SOURCE_PACKAGE, _WITHOUT_ACPI), make) / "vmlinux"
