"""What a disk request costs the host, in system calls and CPU time, on an instruction clock."""

import ctypes
import os
import struct
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from harness import IN_LAB, Process, Vmm, initramfs, stock_kernel
from harness.bench import Table, rerun_in_lab
from harness.devices import MOUNT_TOOLS, blank_disk, tools_disk
from harness.linux import CMDLINE
from harness.qemu import Qemu
from lab.host import Lab

DISK_MIB = 32
CASES = {"Sequential reads of 1 MiB": ("--rw=read --bs=1M --iodepth=4", 256),
         "Sequential writes of 1 MiB": ("--rw=write --bs=1M --iodepth=4", 256),
         "Random reads of 4 KiB": ("--rw=randread --bs=4k --iodepth=16", 8192),
         "Random writes of 4 KiB": ("--rw=randwrite --bs=4k --iodepth=16", 8192)}
SCRIPT = MOUNT_TOOLS + f"""
    yes | dd of=/dev/vda bs=1M count={DISK_MIB} iflag=fullblock oflag=direct 2>/dev/null
    stty -echo; $tool fio --version
    while read -r options; do
        $tool fio --name=job --thread --filename=/dev/vda --direct=1 --ioengine=libaio \\
            --gtod_reduce=1 $options >/dev/null && echo end
    done
"""
PERF_EVENT_OPEN, TRACEPOINT, INHERIT = 298, 2, 2


def count_calls(thread: Path) -> int:
    """Opens a counter of the system calls of a thread, and of those that it starts."""
    event = int(Path("/sys/kernel/tracing/events/raw_syscalls/sys_enter/id").read_text())
    attributes = struct.pack("<IIQ24xQ16x", TRACEPOINT, 64, event, INHERIT)
    fd = ctypes.CDLL(None).syscall(PERF_EVENT_OPEN, attributes, int(thread.name), -1, -1, 0)
    assert fd >= 0, "perf_event_open"
    return int(fd)


def cost(monitor: Process, options: str, requests: int) -> tuple[float, float]:
    """Calls and microseconds for each request. The time leaves out the vCPU's thread."""
    def threads() -> list[Path]:
        return list(Path(f"/proc/{monitor.pid}/task").iterdir())

    def time_ns() -> dict[Path, int]:
        return {thread: int((thread / "schedstat").read_text().split()[0]) for thread in threads()}

    counters, before = [count_calls(thread) for thread in threads()], time_ns()
    size = requests * (1024 if "1M" in options else 4)
    monitor.send(f"{options} --io_size={size}k\n")
    monitor.expect("end\n", timeout=600)
    spent = sorted(ns - before.get(thread, 0) for thread, ns in time_ns().items())
    calls = sum(struct.unpack("<Q", os.read(fd, 8))[0] for fd in counters)
    for fd in counters:
        os.close(fd)
    return calls / requests, sum(spent[:-1]) / requests / 1000


def main() -> None:
    tools, kernel = tools_disk(), stock_kernel().uncompressed
    initrd = initramfs(SCRIPT, modules=["virtio_mmio", "virtio_blk"])
    if not IN_LAB:
        sys.exit(rerun_in_lab(lab=Lab(icount=True)))
    subprocess.run(["mount", "-t", "tracefs", "none", "/sys/kernel/tracing"], check=False)
    with Vmm() as vmm:
        image = blank_disk(vmm.folder / "disk", DISK_MIB)

        def ours(layer: str) -> Callable[[], Process]:
            return lambda: vmm.run("--kernel", kernel, "--initrd", initrd, "--cmdline", CMDLINE,
                                   "--disk", f"{image}{layer}", "--disk", f"{tools},ro")

        costs = {}
        monitors: dict[str, Callable[[], Process]] = {
            "raw": ours(""), "cow": ours(",cow"), "overlay": ours(f",overlay={vmm.folder}/top"),
            "QEMU": lambda: Qemu(
                "-M", "ioapic2=off", "-global", "virtio-mmio.force-legacy=false",
                "-drive", f"id=a,if=none,format=raw,aio=io_uring,file={image}",
                "-drive", f"id=b,if=none,format=raw,readonly=on,file.locking=off,file={tools}",
                "-device", "virtio-blk-device,drive=a,bus=virtio-mmio-bus.2",
                "-device", "virtio-blk-device,drive=b,bus=virtio-mmio-bus.1",
                kernel=kernel, initrd=initrd, cmdline=CMDLINE),
        }
        for name, start in monitors.items():
            with start() as monitor:
                monitor.expect("fio-", timeout=600)
                costs[name] = {case: cost(monitor, *job) for case, job in CASES.items()}
    for mine, peer, target in (("cow", "raw", 0.9), ("overlay", "raw", 0.9), ("raw", "QEMU", 1)):
        table = Table(f"The cost of a request: {mine} against {peer}, all allocated", peer, mine)
        for case in CASES:
            for index, unit in enumerate(("calls", "us")):
                table.add(case, unit, costs[peer][case][index], costs[mine][case][index],
                          at_least=target)
        table.print()


if __name__ == "__main__":
    main()
