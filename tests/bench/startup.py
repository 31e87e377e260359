"""How soon a guest speaks, and how much memory the monitor itself needs, beside QEMU microvm."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

from harness import Process, Vmm, build_dir, initramfs, stock_kernel
from harness.bench import Table, alternate, rerun_in_lab
from harness.host import boots_linux, private_dirty_kib
from harness.linux import CMDLINE
from harness.qemu import Qemu

MEMORY_MIB = 256
MEMORY = f"{MEMORY_MIB}M"

Start = Callable[[], Process]


def milliseconds_until(pattern: str, start: Start) -> float:
    with start() as monitor:
        monitor.expect(pattern)
        return (time.perf_counter() - monitor.started) * 1000


def own_dirty_mib(start: Start) -> float:
    with start() as monitor:
        monitor.expect("ready")
        return private_dirty_kib(monitor.pid, MEMORY_MIB) / 1024


def compare(measure: Callable[[Start], float], ours: Start, peer: Start,
            rounds: int) -> tuple[float, float]:
    samples = alternate({"vmm": lambda: measure(ours), "QEMU": lambda: measure(peer)}, rounds)
    return statistics.median(samples["vmm"]), statistics.median(samples["QEMU"])


def bare_metal(vmm: Vmm) -> None:
    def monitors(workload: str) -> tuple[Start, Start]:
        return (lambda: vmm.run("--builtin", workload, "--memory", MEMORY),
                lambda: Qemu(kernel=build_dir() / "guest/workload.elf",
                             cmdline=f"{workload} cpus=1", memory_mib=MEMORY_MIB))

    table = Table(f"Start-up of the bare-metal guest, 1 vCPU, {MEMORY_MIB} MiB")
    table.add("From exec to the first output", "ms",
              *compare(lambda start: milliseconds_until("hello", start), *monitors("hello"), 21),
              at_most=1 / 5)
    ours, peer = compare(own_dirty_mib, *monitors("idle"), 5)
    table.add("The monitor's private dirty memory", "MiB", ours, at_most=2)
    table.add("The same, beside QEMU's", "MiB", ours, peer)
    table.print()


def linux(vmm: Vmm) -> None:
    kernel, initrd = stock_kernel().uncompressed, initramfs("echo reached init")
    table = Table(f"Start-up of Debian's cloud kernel, 1 vCPU, {MEMORY_MIB} MiB")
    table.add("From exec to init", "ms", *compare(
        lambda start: milliseconds_until("reached init", start),
        lambda: vmm.run("--kernel", kernel, "--initrd", initrd, "--cmdline", CMDLINE,
                        "--memory", MEMORY),
        lambda: Qemu(kernel=kernel, initrd=initrd, cmdline=CMDLINE, memory_mib=MEMORY_MIB), 5),
        at_most=1)
    table.print()


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench startup", description=__doc__)
    parser.add_argument("guest", nargs="?", choices=["bare-metal", "linux"], help="default: both")
    guest = parser.parse_args().guest
    with Vmm() as vmm:
        if guest != "linux":
            bare_metal(vmm)
        if guest != "bare-metal":
            if not boots_linux():
                return rerun_in_lab("linux")
            linux(vmm)
    return 0


if __name__ == "__main__":
    sys.exit(main())
