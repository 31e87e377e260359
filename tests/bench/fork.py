"""Forks and rollbacks of the bare-metal guest, with its memory full and a full disk."""

import argparse
import os
import re
import shlex
import statistics
import tempfile
import time
from pathlib import Path

from harness import Vm, Vmm, wait_until
from harness.api import Api
from harness.bench import Table, alternate, any_vmm, medians, warm_free_memory
from harness.firecracker import workload
from harness.host import has_kvm
from harness.qemu import Qemu

TALKATIVE = "memory,hot=64K,rest=1ms,progress=1ms"


def start(vmm: Vmm, mib: int, keys: str, *args: object) -> Vm:
    vm = vmm.run("--memory", mib, "--builtin", keys, *args)
    vm.expect("ready", timeout=300)
    return vm


def fork_once(vmm: Vmm, parent: Vm, mib: int) -> dict[str, float]:
    warm_free_memory(2 * mib)
    log = vmm.folder / "vmm/child.sock.log"
    log.unlink(missing_ok=True)
    command = vmm.spawn("fork", parent.api_sock, "--name", "child")
    while not (log.exists() and log.stat().st_size):
        assert command.running or not command.wait(), command.report()
        time.sleep(0.0002)
    first_ms = (time.perf_counter() - command.started) * 1000
    assert command.wait(300) == 0
    vmm("stop", "child")
    report = Api(parent.api_sock).get("/job")
    return {"first": first_ms, "pause": report["downtime_ms"], "total": report["total_ms"]}


def qemu_save_and_load_ms(folder: Path, mib: int) -> float:
    def qemu(*args: str) -> Qemu:
        return Qemu(*args, kernel=workload(), memory_mib=mib, cmdline=f"{TALKATIVE} cpus=1")

    path = shlex.quote(str(folder / "qemu"))
    with qemu() as source:
        source.expect("progress", timeout=300)
        source.qmp("migrate-set-parameters", {"max-bandwidth": 1 << 40})
        warm_free_memory(2 * mib)
        begun = time.perf_counter()
        source.qmp("migrate", {"uri": f"exec:cat >{path}"})
        wait_until(lambda: str(source.qmp("query-migrate")["status"]) == "completed")
    with qemu("-incoming", f"exec:cat {path}") as child:
        child.expect(".")
        return (time.perf_counter() - begun) * 1000


def forks(vmm: Vmm, folder: Path, mib: int, table: Table) -> None:
    def cold_start() -> dict[str, float]:
        with vmm.run("--builtin", "idle") as vm:
            vm.expect("ready")
            return {"first": (time.perf_counter() - vm.started) * 1000}

    def with_disk(size: int) -> Vm:
        with (folder / f"disk{size}").open("wb") as disk:
            disk.writelines([os.urandom(1 << 20)] * size)
            os.fsync(disk.fileno())
        return start(vmm, size, TALKATIVE, "--disk", disk.name, "--disk-dir", folder)

    with with_disk(mib) as vm, with_disk(mib // 4) as small:
        ms = medians({
            "fork": lambda: fork_once(vmm, vm, mib),
            "quarter": lambda: fork_once(vmm, small, mib // 4),
            "snapshot": lambda: {"pause": vm.json("snapshot", folder / "saved")["downtime_ms"]},
            "cold": cold_start})
    pause, first = ms["fork"]["pause"], ms["fork"]["first"]
    table.add("The parent's pause, against a live snapshot's", "ms", pause, ms["snapshot"]["pause"],
              at_most=3)
    table.add("The same against a quarter of the size", "ms", pause, ms["quarter"]["pause"])
    table.add("To the child's first output, against a cold start", "ms", first, ms["cold"]["first"],
              at_most=2)
    if has_kvm():
        table.add("The same against QEMU's save and load, with no disk", "ms", first,
                  qemu_save_and_load_ms(folder, mib), at_most=1 / 30)
    table.add("Until the child no longer needs its parent", "ms", ms["fork"]["total"])


def used_mib() -> float:
    """Memory that has no file behind it, and what the kernel spends on page tables."""
    text = Path("/proc/meminfo").read_text()
    names = "AnonPages|Shmem|PageTables|SecPageTables"
    return sum(map(int, re.findall(rf"^(?:{names}): +(\d+)", text, re.MULTILINE))) / 1024


def crowd(vmm: Vmm, mib: int, count: int, table: Table) -> None:
    before, written = used_mib(), mib // 20
    with start(vmm, mib, f"memory,readonly={mib - written - 2}M,rest=200ms,progress=1ms") as vm:
        found = vmm.json("fork", vm.api_sock, "--count", count, timeout=3000)["children"]
        for child in found:
            vmm.end_later(os.pidfd_open(child["pid"]))
            vmm("pause", child["name"])
        for child in found:
            vmm("resume", child["name"])
            wait_until(lambda: len(set(re.findall(
                r"passes=(\d+)", vmm("logs", child["name"]).stdout))) > 2, 600)
            vmm("pause", child["name"])
        table.add(f"Memory with {count} children of {mib} MiB that read all and write 5%", "MiB",
                  used_mib() - before, at_most=2 * mib + count * (written + 3))
        for child in found:
            vmm("stop", child["name"])


def rollbacks(vmm: Vmm, folder: Path, mib: int, table: Table) -> None:
    def rollback_ms() -> float:
        vm.send("p")
        vm.expect("pass ")
        begun = time.perf_counter()
        vm.control("rollback")
        return (time.perf_counter() - begun) * 1000

    def restore_ms() -> float:
        with vmm.restore(folder / "saved", "--load", "eager") as clone:
            clone.send("c")
            clone.expect("count")
            return (time.perf_counter() - clone.started) * 1000

    with start(vmm, mib, f"memory,hot={mib * 1024 // 400 * 4}K,wait=1", "--disk-dir", folder) as vm:
        vm.control("snapshot", folder / "saved")
        vm.control("checkpoint")
        runs = alternate({"rollback": rollback_ms, "restore": restore_ms}, 7)
    table.add("Rollback of a scattered 1%, against an eager restore", "ms",
              statistics.median(runs["rollback"]), statistics.median(runs["restore"]),
              at_most=1 / 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", type=int, default=2048, metavar="MIB", help="and disk")
    parser.add_argument("--children", type=int, default=50)
    parser.add_argument("--child-memory", type=int, default=256, metavar="MIB",
                        help="with shadow paging, each child takes 10 s to read 1 GiB")
    args = parser.parse_args()
    table = Table(f"Forks and rollbacks of {args.memory} MiB", "Measured", "Against")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, any_vmm() as vmm:
        forks(vmm, Path(folder), args.memory, table)
        rollbacks(vmm, Path(folder), args.memory, table)
        if args.children:
            crowd(vmm, args.child_memory, args.children, table)
    table.print()


if __name__ == "__main__":
    main()
