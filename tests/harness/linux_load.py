"""Linux guests that run tests/bench/linux_load.c."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from lab import debian
from lab.paths import ARCH, CHECKOUT, cached

from .linux import linux_args
from .vm import Vm, Vmm

# On an instruction clock, QEMU's AMD-V can deliver an injected interrupt again, masked or not,
# until the guest's next exit. With no paravirtual EOI and no tickless idle, that exit comes before
# the handler takes any lock. The guest then has no kvmclock, and must be told the clock's rate.
EXITS_AT_ONCE = "nopv nohz=off tsc_early_khz=1000000 lpj=4000000"
# A guest that takes its clock for this much faster has that many fewer ticks to be hit by.
SLOWDOWN = 16
FEW_TICKS = f"{EXITS_AT_ONCE} tsc_early_khz={SLOWDOWN}000000"

_T = TypeVar("_T")


class LabFault(Exception):
    """The interrupt came in the few instructions that are left, and the guest has panicked."""


def despite_lab_faults(measure: Callable[[], _T]) -> Callable[[], _T]:
    def run() -> _T:
        for _ in range(4):
            try:
                return measure()
            except LabFault:
                print("The emulator has made a guest panic, so this run is made again.", flush=True)
        return measure()

    return run


def guest_program(source: Path) -> Path:
    return cached(f"guest-{source.stem}-{ARCH}", source.read_bytes(), lambda folder: debian.run(
        "cc", "-D_GNU_SOURCE", "-O2", "-static", "-s", "-o", folder / "main", source,
        "-lm")) / "main"


def load_program() -> Path:
    """Call it once before entering the lab, where compiling is slow."""
    return guest_program(CHECKOUT / "tests/bench/linux_load.c")


def load_args(words: str, before: str = "", programs: Sequence[str] = (),
              cmdline: str = EXITS_AT_ONCE) -> list[str]:
    """Call it once before entering the lab, too. The guest's shell expands `words`."""
    return linux_args(f"{before}chmod +x /load; /load {words}", programs=programs,
                      cmdline=cmdline, files={"load": load_program()})


def boot_load(vmm: Vmm, load: Sequence[str], *args: object) -> Vm:
    """Returns once the load is ready."""
    vm = vmm.run(*load, *args)
    vm.expect("ready\n|failed with")
    assert "failed with" not in vm.stdout, vm.report()
    return vm


def samples_per_second(vms: Sequence[Vm], seconds: float, delays_ms: Sequence[int] = ()) -> float:
    """Of all the guests together, timed by the host from before they are first asked."""
    def read() -> int:
        for vm, delay in zip(vms, delays_ms or [0] * len(vms)):
            if not vm.running and "Fatal exception in interrupt" in vm.stdout:
                raise LabFault
            assert vm.running, vm.report()
            vm.send(f"{delay}\n")
        return sum(int(vm.expect(r"samples (\d+)\n")[1]) for vm in vms)

    start = time.monotonic()
    before = read()
    time.sleep(max(0, start + seconds - time.monotonic()))
    return (read() - before) / (time.monotonic() - start)
