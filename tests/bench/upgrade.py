"""`vmm upgrade` of a large guest beside a small one, with shared memory and by copying."""

import time
from functools import partial

from harness import Vmm
from harness.bench import Table, medians
from harness.host import has_kvm
from harness.snapshots import start_workload
from harness.vm import threads_vmm


def measure(vmm: Vmm, backend: str, memory: str) -> dict[str, float]:
    with start_workload(vmm, "hot=1M,rest=1ms", "--memory-backend", backend, memory=memory) as vm:
        vm.wait_ready()
        start = time.perf_counter()
        report = vmm.json("upgrade", vm.api_sock)
        command_ms = (time.perf_counter() - start) * 1000
        vmm("stop", vm.api_sock)
    return {"command": command_ms, "downtime": report["downtime_ms"],
            "sent": report["bytes"] / 1024}


def main() -> None:
    table = Table("vmm upgrade" + ("" if has_kvm() else ", with a guest of threads"),
                  "4 GiB", "256 MiB")
    with Vmm(None if has_kvm() else threads_vmm()) as vmm:
        for backend in ("memfd", "anon"):
            result = medians({size: partial(measure, vmm, backend, size)
                              for size in ("4G", "256M")}, 5)
            for key, unit in (("command", "ms"), ("downtime", "ms"), ("sent", "KiB")):
                table.add(f"{backend}: {key}", unit, result["4G"][key], result["256M"][key])
    table.print()


if __name__ == "__main__":
    main()
