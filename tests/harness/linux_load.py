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
        "cc", "-D_GNU_SOURCE", "-O2", "-static", "-s", "-o", folder / "main", source)) / "main"


def load_program() -> Path:
    """Call it once before entering the lab, where compiling is slow."""
    return guest_program(CHECKOUT / "tests/bench/linux_load.c")


def boot_load(vmm: Vmm, words: str, *args: object) -> Vm:
    """Returns once the load runs. The guest's shell expands `words`."""
    vm = vmm.run(*linux_args(f"chmod +x /load; /load {words}", files={"load": load_program()}),
                 *args)
    vm.expect("ready\n|failed with")
    assert "failed with" not in vm.stdout, vm.report()
    return vm


def samples_per_second(vms: Sequence[Vm], seconds: float) -> float:
    """Of all the guests together, timed by the host."""
    def read() -> tuple[int, float]:
        for vm in vms:
            vm.send("\n")
        return sum(int(vm.expect(r"samples (\d+)\n")[1]) for vm in vms), time.monotonic()

    before, start = read()
    time.sleep(seconds)
    after, end = read()
    return (after - before) / (end - start)
