"""Finds out, by trying, what this machine's own KVM can do."""

import functools
import os
import re
from pathlib import Path

from lab.kernel import stock_kernel
from lab.paths import IN_LAB, cached

from .linux import CMDLINE, initramfs
from .process import wait_until
from .qemu import Qemu

# Real hardware needs about a second.
_BOOT_TIMEOUT_S = 15


def can_open(device: str) -> bool:
    try:
        os.close(os.open(device, os.O_RDWR))
    except OSError:
        return False
    return True


def has_userfaultfd() -> bool:
    return can_open("/dev/userfaultfd")


def has_kvm() -> bool:
    return can_open("/dev/kvm") and has_userfaultfd()


def _try_linux(verdict: Path) -> None:
    # QEMU does the trying, so that a fault in vmm cannot decide where vmm is tested.
    with Qemu(kernel=stock_kernel().uncompressed, initrd=initramfs("echo reached init"),
              cmdline=CMDLINE) as qemu:
        try:
            wait_until(lambda: "reached init" in qemu.stdout or "KVM internal error" in qemu.stderr
                       or not qemu.running, _BOOT_TIMEOUT_S)
        except AssertionError:
            return
    if "reached init" in qemu.stdout:
        (verdict / "boots").touch()


@functools.cache
def boots_linux() -> bool:
    """Whether stock Linux runs under this host's KVM. The answer is kept until it reboots."""
    if IN_LAB:
        return True
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return has_kvm() and (cached("hosts/boot", boot, _try_linux) / "boots").exists()


def private_dirty_kib(pid: int, guest_mib: int) -> int:
    """That of a monitor, less its guest's RAM."""
    mappings = re.findall(r"^Size: +(\d+).*?^Private_Dirty: +(\d+)",
                          Path(f"/proc/{pid}/smaps").read_text(), re.MULTILINE | re.DOTALL)
    # RAM is any mapping of its size; the figure could only be too high if it were missed.
    return sum(int(dirty) for size, dirty in mappings if int(size) != guest_mib * 1024)
