"""What the tests and benchmarks of aging share."""

import contextlib
import mmap
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lab.paths import ARCH, IN_LAB

from .api import Api
from .process import wait_until
from .vm import Vm, Vmm

MIB = 1 << 20
# Where the guest's RAM begins, for the workload's `base`.
RAM_MIB = {"amd64": 0, "arm64": 2048}[ARCH]
CGROUPS = Path("/sys/fs/cgroup")
# Enough for a page that was seen once to leave the working set again.
STEADY_PASSES = 4

_ANSWERS = {"v": "verify", "p": "pass", "s": "stats", "c": "count", "h": "held"}


def run_workload(vmm: Vmm, *args: object, size: int = 32, hot: int = 4, keys: str = "",
                 **options: Any) -> Vm:
    """The bare-metal guest, once it has filled `size` MiB. Half of `hot` is only read."""
    workload = f"memory,size={size}M,hot={hot}M,readonly={hot * 512}K,pattern=random"
    workload += f",page={mmap.PAGESIZE >> 10}K{keys}"
    vm = vmm.run("--memory", size + 8, "--builtin", workload, *args, **options)
    vm.expect("^ready ")
    vm.wait_ready()
    return vm


def ask(vm: Vm, command: str) -> dict[str, int]:
    """Gives the bare-metal guest a command, and returns its answer, which must have no bad page."""
    vm.send(command)
    line = vm.expect(rf"^{_ANSWERS[command]} .*\n")[0]
    answer = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", line)}
    assert answer["bad"] == 0, vm.report()
    return answer


def stats(vm: Vm) -> Any:
    """Like Vm.stats, without the cost of starting a process."""
    vm.wait_ready()
    return Api(vm.api_sock).get("/stats")


def settle(vm: Vm, key: str, low: float, high: float = float("inf")) -> Any:
    """Waits until one of the VM's statistics stays within bounds, and returns them all.

    Every sample counts, until STEADY_PASSES different passes of aging have been seen in a row.
    """
    samples: list[Any] = []
    passes: set[int] = set()

    def steady() -> bool:
        samples.append(now := stats(vm))
        if now[key] is not None and low <= now[key] <= high:
            passes.add(now["aging_passes"])
        else:
            passes.clear()
        return len(passes) >= STEADY_PASSES

    try:
        wait_until(steady, what=f"{low} <= {key} <= {high} over {STEADY_PASSES} passes")
    except AssertionError as error:
        raise AssertionError(f"{error}; it was {[now[key] for now in samples[-20:]]}") from None
    return samples[-1]


def await_passes(vm: Vm, count: int) -> None:
    goal = int(stats(vm)["aging_passes"]) + count
    wait_until(lambda: int(stats(vm)["aging_passes"]) >= goal, what=f"{count} passes of aging")


def cgroup_of(pid: int) -> Path:
    return CGROUPS / Path(f"/proc/{pid}/cgroup").read_text().split("0::/")[1].strip()


def counters(path: Path) -> dict[str, int]:
    """Of a file such as /proc/vmstat, /proc/meminfo or memory.stat."""
    lines = re.findall(r"^(\w+):?\s+(\d+)", path.read_text(), re.MULTILINE)
    return {key: int(value) for key, value in lines}


@contextlib.contextmanager
def host_setting(path: str, value: str, afterwards: str) -> Iterator[None]:
    assert IN_LAB, "only the lab's host-wide settings may change"
    Path(path).write_text(value)
    try:
        yield
    finally:
        Path(path).write_text(afterwards)


@contextlib.contextmanager
def zram_swap(size_mib: int) -> Iterator[None]:
    assert IN_LAB, "only the lab may be given swap"
    subprocess.run(["modprobe", "zram"], check=True)
    Path("/sys/block/zram0/disksize").write_text(f"{size_mib}M")
    for program in ("mkswap", "swapon"):
        subprocess.run([program, "/dev/zram0"], check=True, stdout=subprocess.DEVNULL)
    try:
        yield
    finally:
        subprocess.run(["swapoff", "/dev/zram0"], check=True)
        Path("/sys/block/zram0/reset").write_text("1")
