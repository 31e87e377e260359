"""What Firecracker's users would notice: the monitor's own memory, a load and a paused snapshot."""

import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from harness import Process, Vmm
from harness.api import Monitor
from harness.bench import Table, alternate, any_vmm
from harness.firecracker import config, workload
from harness.host import private_dirty_kib

MEMORY_MIB = 512


def started(vmm: Vmm) -> Monitor:
    monitor = Monitor(vmm)
    monitor.put("/machine-config", vcpu_count=1, mem_size_mib=MEMORY_MIB)
    monitor.put("/boot-source", kernel_image_path=workload(),
                boot_args="memory,hot=64K,rest=1ms,progress=1ms")
    monitor.start()
    monitor.expect("progress")
    return monitor


def measure(vmm: Vmm, folder: Path, table: Table) -> None:
    state, memory, plain = folder / "state", folder / "memory", folder / "plain"

    def create_ms() -> float:
        memory.unlink(missing_ok=True)
        start = time.perf_counter()
        source.put("/snapshot/create", snapshot_path=state, mem_file_path=memory)
        return (time.perf_counter() - start) * 1000

    def write_ms() -> float:
        plain.unlink(missing_ok=True)
        start = time.perf_counter()
        with open(plain, "wb") as file:
            file.write(contents)
            os.fsync(file.fileno())
        return (time.perf_counter() - start) * 1000

    def load_ms() -> float:
        with Monitor(vmm) as monitor:
            start = time.perf_counter()
            monitor.put("/snapshot/load", snapshot_path=state, mem_file_path=memory, resume_vm=True)
            monitor.expect(".")
            return (time.perf_counter() - start) * 1000

    def restore_ms() -> float:
        with vmm.restore(state, "--memory-file", memory) as vm:
            vm.expect(".")
            return (time.perf_counter() - vm.started) * 1000

    (path := folder / "vm.json").write_text(json.dumps(config("idle")))
    os.sync()  # or a program that has just been built counts as dirty
    with Process([vmm.path, "--api-sock", vmm.socket_path(), "--config-file", path]) as quiet:
        quiet.expect("ready")
        table.add("The monitor's own private dirty memory, from a config file", "KiB",
                  private_dirty_kib(quiet.pid, 32), at_most=340)
    with started(vmm) as source:
        table.add("The same once its socket has had a client", "KiB",
                  private_dirty_kib(source.pid, MEMORY_MIB), at_most=340)
        source.patch("/vm", state="Paused")
        create_ms()
        contents = memory.read_bytes()
        runs = alternate({"write": write_ms, "create": create_ms}, 7)
    runs |= alternate({"load": load_ms, "restore": restore_ms}, 21)
    ms = {name: statistics.median(values) for name, values in runs.items()}
    table.add("/snapshot/load to the first output, against vmm restore", "ms", ms["load"],
              ms["restore"], at_most=1.1)
    table.add("A paused snapshot, against a write and fsync of its bytes", "ms", ms["create"],
              ms["write"], at_most=1.2)


def main() -> None:
    table = Table(f"Firecracker's form, with {MEMORY_MIB} MiB in use", "Measured", "Against")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, any_vmm() as vmm:
        measure(vmm, Path(folder), table)
    table.print()


if __name__ == "__main__":
    main()
