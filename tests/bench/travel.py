"""Migration with a disk. Only the guest of threads can keep one busy here, so QEMU's lies idle."""

import argparse
import os
import tempfile
import time
from pathlib import Path

from harness import Vmm, migrate
from harness.bench import Table, medians, warm_free_memory
from harness.disks import fresh_image
from harness.firecracker import workload
from harness.qemu import Qemu
from harness.vm import threads_vmm

WORKLOAD = "memory,hot=4M,rest=1ms"


def ours(vmm: Vmm, folder: Path, mib: int, disk_mib: int) -> dict[str, float]:
    disk, copy = fresh_image(folder / "disk", disk_mib), folder / "copy"
    with vmm.run("--memory", mib, "--builtin", WORKLOAD, "--disk", f"{disk},id=busy") as source:
        source.expect("disk flushed", timeout=300)
        os.sync()
        warm_free_memory(2 * mib)
        target, report = migrate(source, "--disks", mode="auto", receive=["--disk", copy])
    target.close()
    copy.unlink()
    return {"total": report["total_ms"], "downtime": report["downtime_ms"]}


def theirs(vmm: Vmm, folder: Path, mib: int) -> dict[str, float]:
    def start(disk: Path, *args: str) -> Qemu:
        qemu = Qemu("-drive", f"id=a,if=none,format=raw,file={disk}", "-device",
                    "virtio-blk-device,drive=a", *args, kernel=workload(), memory_mib=mib,
                    cmdline=f"{WORKLOAD} cpus=1")
        qemu.qmp("migrate-set-capabilities", {"capabilities": [
            {"capability": name, "state": True} for name in ("events", "postcopy-ram")]})
        qemu.qmp("migrate-set-parameters", {"max-bandwidth": 1 << 40})
        return qemu

    def stamp_ms(event: dict[str, dict[str, int]]) -> float:
        return event["timestamp"]["seconds"] * 1000 + event["timestamp"]["microseconds"] / 1000

    with (copy := folder / "copy").open("wb") as file:
        file.truncate(mib << 20)
    blocks, pages = vmm.socket_path(), vmm.socket_path()
    with start(fresh_image(folder / "disk", mib)) as source, start(copy, "-incoming",
                                                                   f"unix:{pages}") as target:
        target.qmp("nbd-server-start", {"addr": {"type": "unix", "data": {"path": str(blocks)}}})
        target.qmp("nbd-server-add", {"device": "a", "writable": True})
        source.expect("ready", timeout=300)
        os.sync()
        warm_free_memory(2 * mib)
        begun_ms = time.time() * 1000
        source.qmp("drive-mirror", {"device": "a", "sync": "full", "mode": "existing",
                                    "format": "raw", "target": f"nbd+unix:///a?socket={blocks}"})
        source.event("BLOCK_JOB_READY")
        source.qmp("block-job-cancel", {"device": "a"})
        source.event("BLOCK_JOB_COMPLETED")
        source.qmp("migrate", {"uri": f"unix:{pages}"})
        source.qmp("migrate-start-postcopy")
        figures = {"total": stamp_ms(target.event("MIGRATION", status="completed")) - begun_ms,
                   "downtime": stamp_ms(target.event("RESUME")) - stamp_ms(source.event("STOP"))}
    copy.unlink()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", type=int, default=2048, metavar="MIB", help="and disk")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name, Vmm(threads_vmm()) as vmm:
        folder, mib = Path(name), args.memory
        ms = medians({"vmm": lambda: ours(vmm, folder, mib, mib),
                      "small": lambda: ours(vmm, folder, mib, mib // 8),
                      "QEMU": lambda: theirs(vmm, folder, mib)}, args.rounds)
    table = Table(f"Migration of {mib} MiB and as large a disk", "Measured", "Against",
                  "a guest of threads for vmm")
    table.add("Total, against QEMU's mirror and postcopy", "ms", ms["vmm"]["total"],
              ms["QEMU"]["total"], at_most=1 / 3)
    table.add("Downtime, against QEMU's", "ms", ms["vmm"]["downtime"], ms["QEMU"]["downtime"])
    table.add("Downtime, against an eighth of the disk", "ms", ms["vmm"]["downtime"],
              ms["small"]["downtime"], at_most=1)
    table.print()


if __name__ == "__main__":
    main()
