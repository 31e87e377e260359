"""Eviction, the balloon, disk I/O, snapshots and migration, all at once."""

import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest

from harness import linux_args, migrate, wait_until
from harness.aging import MIB, ask, run_workload, stats
from harness.api import Api
from harness.linux_load import guest_program

pytestmark = pytest.mark.soak

CYCLES = int(os.environ.get("VMM_SOAK_CYCLES", 3))
MODES = ("postcopy", "auto", "precopy")


class Pressure:
    """Evicts whatever it can, hot or not, and moves the balloon, for as long as it is entered."""

    def __init__(self, vm, balloon):
        self.api, self.balloon, self.done = Api(vm.api_sock), balloon, Event()
        self.pool = ThreadPoolExecutor(1)
        vm.wait_ready()

    def __enter__(self):
        self.work = self.pool.submit(self.press)

    def __exit__(self, *_):
        self.done.set()
        self.work.result()
        self.pool.shutdown()

    def press(self):
        chance, start = random.Random(1), time.monotonic()
        # The guest needs longer to get its pages back than it took to evict them.
        while not self.done.wait(0.2 + 8 * (time.monotonic() - start)):
            start = time.monotonic()
            try:
                self.api.request("PUT", "/reclaim", {"bytes": chance.randrange(1, 16) * MIB})
                if self.balloon:
                    self.api.request("PATCH", "/balloon", {"amount_mib": chance.randrange(4, 32)})
            except OSError:
                return  # it has migrated; if it has died instead, the test sees that


def go_round(vmm, vm, folder, check, host_options, balloon=False):
    """`host_options(name)` are those of the VM itself, or of its "copy" from a snapshot."""
    for cycle in range(CYCLES):
        base, diff = folder / f"base{cycle}", folder / f"diff{cycle}"
        with Pressure(vm, balloon):
            wait_until(lambda: stats(vm)["evicted_bytes"] and stats(vm)["refaults"])
            if balloon:
                wait_until(lambda: Api(vm.api_sock).get("/balloon/statistics")["actual_mib"])
            vm.control("snapshot", base)
            check(vm)
            vm.control("snapshot", diff, "--diff", base)
            vm, _ = migrate(vm, mode=MODES[cycle % len(MODES)], receive=host_options("vm"))
        with vmm.restore(diff, *host_options("copy")) as copy:
            check(copy)
        base.unlink()
        diff.unlink()
    check(vm)


def test_the_bare_metal_guest_loses_nothing(vmm, tmp_path):
    aging = ["--reclaim-after", "100ms", "--cold-store", tmp_path]
    vm = run_workload(vmm, "--cpus", 2, *aging, keys=",rest=5ms")
    go_round(vmm, vm, tmp_path, lambda vm: ask(vm, "v"), lambda _: aging)


@pytest.mark.lab
@pytest.mark.lab_latest
def test_linux_with_a_disk_and_a_balloon_loses_nothing(vmm, tmp_path):
    def host_options(name):
        if name == "copy":
            shutil.copy(tmp_path / "vm", tmp_path / name)
        return ["--reclaim-after", "1s", "--cold-store", tmp_path, "--disk", tmp_path / name]

    def check(vm):
        vm.skip_output()
        for _ in range(2):  # the first check may have begun earlier
            assert vm.expect("^(round|bad)")[1] == "round", vm.report()

    (tmp_path / "vm").write_bytes(bytes(MIB))
    program = guest_program(Path(__file__).with_name("soak_guest.c"))
    vm = vmm.run(*linux_args("chmod +x /soak; /soak 16 /dev/vda", files={"soak": program},
                             modules=["virtio_mmio", "virtio_blk", "virtio_balloon"]),
                 "--memory", "160M", "--cpus", 2, "--balloon", *host_options("vm"))
    check(vm)
    go_round(vmm, vm, tmp_path, check, host_options, balloon=True)
