"""Restore times beside QEMU's, prefetch, the pause of a live snapshot, and the cost of clones."""

import argparse
import os
import re
import shlex
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from harness import Process, Vm, Vmm, build_dir, wait_until
from harness.bench import Table, alternate, any_vmm, medians
from harness.host import has_kvm
from harness.qemu import Qemu
from harness.snapshots import LOADS, MIB, ask, drop_from_cache, start_workload

# Fills all of its memory, and then prints as soon as it runs.
TALKATIVE = "hot=64K,rest=1ms,progress=1ms"
WRITER = "pattern=random,hot=256M"


def middle(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    return {name: statistics.median(runs) for name, runs in alternate(contenders, rounds).items()}


def save(vmm: Vmm, path: Path, keys: str, memory_mib: int) -> Path:
    with start_workload(vmm, keys, memory=f"{memory_mib}M") as vm:
        vm.control("snapshot", path, timeout=600)
    return path


def elapsed_ms(monitor: Process) -> float:
    return (time.perf_counter() - monitor.started) * 1000


def first_output_ms(monitor: Process) -> float:
    with monitor:
        monitor.expect(".")
        taken_ms = elapsed_ms(monitor)
        monitor.expect(r"progress .*bad=0 ")
    return taken_ms


def scaling(vmm: Vmm, folder: Path, table: Table) -> None:
    small, large = (save(vmm, folder / str(mib), TALKATIVE, mib) for mib in (400, 4096))
    ms = middle({"large": lambda: first_output_ms(vmm.restore(large)),
                 "small": lambda: first_output_ms(vmm.restore(small))}, 21)
    table.add("Lazy restore to first output: 4 GiB, against 400 MiB", "ms", ms["large"],
              ms["small"], at_most=1.5)


def peer(vmm: Vmm, folder: Path, table: Table) -> None:
    def qemu(*args: str) -> Qemu:
        return Qemu(*args, kernel=build_dir() / "guest/workload.elf", memory_mib=1024,
                    cmdline=f"memory,{TALKATIVE} cpus=1", pass_fds=[stream.fileno()])

    def theirs() -> float:
        os.lseek(stream.fileno(), 0, os.SEEK_SET)
        return first_output_ms(qemu("-incoming", f"fd:{stream.fileno()}"))

    def ours(load: str) -> Callable[[], float]:
        return lambda: first_output_ms(vmm.restore(path, "--load", load))

    path = save(vmm, folder / "ours", TALKATIVE, 1024)
    if not has_kvm():
        for load, taken_ms in middle({load: ours(load) for load in LOADS}, 5).items():
            table.add(f"Restore of 1 GiB, {load}", "ms", taken_ms)
        return
    with open(f"{folder}/theirs", "w+b") as stream:
        with qemu() as source:
            source.expect("progress")
            source.qmp("migrate-set-parameters", {"max-bandwidth": 1 << 40})
            source.qmp("migrate", {"uri": f"exec:cat >{shlex.quote(stream.name)}"})
            wait_until(lambda: str(source.qmp("query-migrate")["status"]) == "completed")
        os.fsync(stream.fileno())
        ms = middle({"QEMU": theirs, **{load: ours(load) for load in LOADS}}, 5)
    table.add("Lazy restore of 1 GiB, against QEMU", "ms", ms["lazy"], ms["QEMU"], at_most=0.1)
    table.add("Mapped restore of 1 GiB, against QEMU", "ms", ms["map"], ms["QEMU"])
    table.add("Eager restore of 1 GiB, against QEMU", "ms", ms["eager"], ms["QEMU"])


def prefetch(vmm: Vmm, folder: Path, table: Table) -> None:
    path = save(vmm, folder / "snap", "hot=64M,pattern=random,access=read,touch=line,wait=1", 1024)

    def first_pass_ms(*args: str, keep_record: bool = True) -> float:
        """From exec, so that the time spent prefetching counts."""
        if not keep_record:
            (folder / "snap.prefetch").unlink(missing_ok=True)
        drop_from_cache(path)
        with vmm.restore(path, *args) as clone:
            ask(clone, "p")
            return elapsed_ms(clone)

    ms = middle({"plain": lambda: first_pass_ms(keep_record=False), "record": first_pass_ms,
                 "adaptive": lambda: first_pass_ms("--no-prefetch")}, 2)
    table.add("Uncached first pass over 64 MiB of 1 GiB: with the record, against page by page",
              "ms", ms["record"], ms["plain"], at_most=1 / 4)
    table.add("The same, against --no-prefetch, which reads around faults", "ms", ms["record"],
              ms["adaptive"])


def save_and_time(vm: Vm, folder: Path, *args: str) -> dict[str, float]:
    vm.send("s")
    vm.expect(r"^stats .*\n")
    time.sleep(0.1)  # it notices no stall until it has finished printing
    report = vm.json("snapshot", folder / "snap", *args, timeout=600)
    vm.send("s")
    per_sec, stall_ns = map(int, vm.expect(r"^stats .*per_sec=(\d+) .*max_ns=(\d+)\n").groups())
    (folder / "snap").unlink()
    return {"pause": report["downtime_ms"], "stall": stall_ns / 1e6, "total": report["total_ms"],
            "write_us": 1e6 / per_sec}


def pause(vmm: Vmm, folder: Path, table: Table) -> None:
    with start_workload(vmm, WRITER, memory="2G") as vm:
        ms = medians({"live": lambda: save_and_time(vm, folder),
                      "paused": lambda: save_and_time(vm, folder, "--pause")}, 2)
        ask(vm, "v")
    table.add("Pause for a live snapshot of 2 GiB, against --pause", "ms", ms["live"]["pause"],
              ms["paused"]["pause"], at_most=1 / 20)
    table.add("The same, as the longest stall of a guest that writes at random", "ms",
              ms["live"]["stall"], ms["paused"]["stall"])


def clones(vmm: Vmm, folder: Path, table: Table) -> None:
    def used_mib(pid: int) -> float:
        """Its share of what it maps, and its page tables."""
        text = "".join(Path(f"/proc/{pid}", name).read_text()
                       for name in ("smaps_rollup", "status"))
        return sum(map(int, re.findall(r"^(?:Pss|VmPTE):\s+(\d+)", text, re.MULTILINE))) / 1024

    written_bytes = 512 * MIB // 20 // 4096 * 4096
    path = save(vmm, folder / "snap", f"hot={written_bytes >> 10}K,wait=1", 512)
    running = [vmm.restore(path, "--load", "map") for _ in range(20)]
    for clone in running:
        ask(clone, "p")
        ask(clone, "v")
    table.add("20 mapped clones of 512 MiB that read all and write 5%: memory", "MiB",
              sum(used_mib(clone.pid) for clone in running),
              at_most=2 * 512 + 20 * written_bytes / MIB)


CASES = {case.__name__: case for case in (scaling, peer, prefetch, pause, clones)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench snapshot", description=__doc__)
    parser.add_argument("case", nargs="?", choices=CASES, help="default: all")
    parser.add_argument("--folder", default="/var/tmp", help="on the disk to measure; needs 5 GiB")
    options = parser.parse_args()
    table = Table("Snapshots of the bare-metal guest", ours="Measured", peer="Against")
    for name in [options.case] if options.case else CASES:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder, any_vmm() as vmm:
            CASES[name](vmm, Path(folder), table)
    table.print()


if __name__ == "__main__":
    main()
