"""Linux guests that run tests/bench/linux_load.c."""

import time
from collections.abc import Sequence
from pathlib import Path

from lab import debian
from lab.paths import ARCH, CHECKOUT, cached

from .linux import linux_args
from .vm import Vm, Vmm


def guest_program(source: Path) -> Path:
    return cached(f"guest-{source.stem}-{ARCH}", source.read_bytes(), lambda folder: debian.run(
        "cc", "-D_GNU_SOURCE", "-O2", "-static", "-s", "-o", folder / "main", source,
        "-lm")) / "main"


def load_program() -> Path:
    """Call it once before entering the lab, where compiling is slow."""
    return guest_program(CHECKOUT / "tests/bench/linux_load.c")


def load_args(words: str, before: str = "", programs: Sequence[str] = ()) -> list[str]:
    """Call it once before entering the lab, too. The guest's shell expands `words`."""
    return linux_args(f"{before}chmod +x /load; /load {words}", programs=programs,
                      files={"load": load_program()})


def boot_load(vmm: Vmm, load: Sequence[str], *args: object) -> Vm:
    """Returns once the load is ready."""
    vm = vmm.run(*load, *args)
    vm.expect("ready\n|failed with")
    assert "failed with" not in vm.stdout, vm.report()
    return vm


def samples_per_second(vms: Sequence[Vm], seconds: float, phases: Sequence[int] = ()) -> float:
    """Of all the guests together, timed by the host from before they are first asked."""
    def read() -> int:
        for vm, phase in zip(vms, phases or [0] * len(vms)):
            vm.send(f"{phase}\n")
        return sum(int(vm.expect(r"samples (\d+)\n")[1]) for vm in vms)

    start = time.monotonic()
    before = read()
    time.sleep(max(0, start + seconds - time.monotonic()))
    return (read() - before) / (time.monotonic() - start)
