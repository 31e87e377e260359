"""A host with kvm_intel and EPT, which QEMU cannot emulate. It has no PMU.

Bochs is slow and shares no files, so everything is in an initramfs and a shell script does the
work. Its clock counts instructions, so load outside trips no timeout inside.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from . import cpio
from .debian import run as run_tool
from .kernel import stock_kernel
from .paths import LabError
from .slots import lab_slots

_SILENCE_LIMIT_S = 900
_STATUS = "lab: status "
_LOADER = (Path("/usr/lib/ISOLINUX/isolinux.bin"),
           Path("/usr/lib/syslinux/modules/bios/ldlinux.c32"))

# Bochs gives a wrong size for compacted XSAVE areas, upon which Linux would give XSAVE up.
_CMDLINE = ("console=ttyS0,115200 quiet panic=0 oops=panic mitigations=off init_on_alloc=0 nokaslr "
            "cryptomgr.notests no_timer_check tsc=reliable clearcpuid=xsaves,xsavec")

# Idle time costs as much as work, so the fewer instructions there are in a second the better.
_MACHINE = """\
cpu: model=corei7_skylake_x, count=1, ips=50000000, reset_on_triple_fault=0
memory: guest=1536, host=1536
clock: sync=none, time0=utc
romimage: file=/usr/share/bochs/BIOS-bochs-latest, options=fastboot
vgaromimage: file=/usr/share/vgabios/vgabios.bin
vga: update_freq=1
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
display_library: term
speaker: enabled=0
sound: driver=dummy
log: log
panic: action=fatal
error: action=ignore
info: action=ignore
"""

_INIT = f"""\
#!/bin/busybox sh
/bin/busybox mount -t proc proc /proc
/bin/busybox --install -s /bin
export PATH=/usr/bin:/bin
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
ip link set lo up
for module in /modules/*; do insmod "$module"; done
cd /tmp && sh /script
echo "{_STATUS}$?"
exec sleep 3600
"""


def _make_disc(folder: Path, files: Mapping[str, Path | str | bytes]) -> None:
    kernel = stock_kernel("stable", "amd64")
    disc = folder / "disc"
    disc.mkdir()
    for part in _LOADER:
        shutil.copy(part, disc)
    shutil.copy(kernel.image, disc / "linux")
    (disc / "initrd").write_bytes(cpio.archive({
        "init": _INIT,
        "bin/busybox": Path("/bin/busybox"),
        **{f"modules/{i:02}-{path.name}": path
           for i, path in enumerate(kernel.module_files(["kvm_intel"]))},
        **files,
    }))
    (disc / "isolinux.cfg").write_text(f"default linux initrd=initrd {_CMDLINE}\n")
    run_tool("xorriso", "-as", "mkisofs", "-o", folder / "boot.iso", "-b", "isolinux.bin",
             "-no-emul-boot", "-boot-load-size", "4", "-boot-info-table", disc)


def _follow(bochs: subprocess.Popen[bytes], folder: Path, on_line: Callable[[str], object]) -> int:
    heard, pending = time.monotonic(), b""
    with open(folder / "console", "rb") as console:
        while bochs.poll() is None and time.monotonic() - heard < _SILENCE_LIMIT_S:
            time.sleep(0.2)
            *lines, pending = (pending + console.read()).split(b"\n")
            for line in (raw.decode(errors="replace").rstrip() for raw in lines):
                if line.startswith(_STATUS):
                    return int(line.removeprefix(_STATUS))
                heard = time.monotonic()
                on_line(line)
                if "end Kernel panic" in line:
                    bochs.kill()
    raise LabError(f"{(folder / 'log').read_text(errors='replace')[-2000:]}"
                   "the Intel lab itself died or hung")


def run(script: str, files: Mapping[str, Path | str | bytes],
        on_line: Callable[[str], object]) -> int:
    """Boots, runs `script` in busybox's shell, and returns its status.

    `files` maps paths inside to sources or contents. `on_line` gets the console as it comes.
    """
    if not (shutil.which("bochs") and shutil.which("xorriso") and all(map(Path.exists, _LOADER))):
        raise LabError("the Intel lab needs the packages in tests/packages/all/bochs.txt")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="libvmm-bochs-")))
        _make_disc(folder, {**files, "script": script})
        (folder / "machine").write_text(_MACHINE)
        (folder / "debugger").write_text("continue\n")  # Debian's build starts in its debugger
        (folder / "console").touch()
        log = stack.enter_context(open(folder / "log", "ab"))
        stack.enter_context(lab_slots(1))
        # An idle CPU has Bochs wait for its input, a millisecond at a time; this one never waits.
        bochs = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", "bochs", "-q", "-f", "machine", "-rc", "debugger"],
            cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log,
            env=dict(os.environ, TERM="vt100"), start_new_session=True)
        stack.callback(bochs.wait)
        stack.callback(bochs.kill)
        status = _follow(bochs, folder, on_line)
    return status
