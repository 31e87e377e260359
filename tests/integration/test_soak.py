"""Eviction, the balloon, disk I/O, snapshots and migration, all at once."""

import contextlib
import os
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path
from threading import Event

import pytest

from harness import linux_args, migrate, wait_until
from harness.aging import MIB, ask, run_workload, stats
from harness.api import Api
from harness.linux_load import guest_program

pytestmark = pytest.mark.soak

CYCLES = int(os.environ.get("VMM_SOAK_CYCLES", 6))
MODES = ("postcopy", "auto", "precopy")


class Pressure:
    """Evicts whatever it can, hot or not, and moves the balloon, for as long as it is entered."""

    def __init__(self, vm, balloon):
        self.api, self.balloon, self.done = Api(vm.api_sock), balloon, Event()
        self.pool = ThreadPoolExecutor(1)
        self.job_edges = 0  # odd during a job
        self.leaving = False
        self.reclaimed_bytes = 0
        vm.wait_ready()

    def __enter__(self):
        self.work = self.pool.submit(self.press)
        return self

    def __exit__(self, *_):
        self.done.set()
        self.work.result()
        self.pool.shutdown()

    @contextlib.contextmanager
    def job(self, leaving=False):
        """A snapshot or a migration, the only excuse for a refusal. It begins amid eviction."""
        before = self.reclaimed_bytes
        wait_until(lambda: self.work.done() or self.reclaimed_bytes > before, what="eviction")
        assert not self.work.done(), self.work.result()
        self.leaving = leaving
        self.job_edges += 1
        yield
        self.job_edges += not leaving

    def ask(self, method, route, **body):
        edges = self.job_edges
        status, answer = self.api.request(method, route, body)
        if status < 300:
            return answer
        excuses = "in progress|being saved" + ("|handed over|has exited" if self.leaving else "")
        assert edges % 2 or edges != self.job_edges, f"{route} with no job running: {answer}"
        assert re.search(excuses, answer["fault_message"]), f"{route}: {answer}"
        return None

    def press(self):
        chance = random.Random(1)
        while not self.done.wait(0.2):
            try:
                if answer := self.ask("PUT", "/reclaim", bytes=chance.randrange(1, 16) * MIB):
                    self.reclaimed_bytes += answer["reclaimed_bytes"]
                if self.balloon:
                    self.ask("PATCH", "/balloon", amount_mib=chance.randrange(4, 32))
            except (OSError, HTTPException):
                if not self.leaving:
                    raise
                return


def go_round(vmm, vm, folder, check, host_options, balloon=False):
    """`host_options(name)` are those of the VM itself, or of its "copy" from a snapshot."""
    for cycle in range(CYCLES):
        base, diff = folder / f"base{cycle}", folder / f"diff{cycle}"
        with Pressure(vm, balloon) as pressure:
            wait_until(lambda: stats(vm)["evicted_bytes"] and stats(vm)["refaults"])
            if balloon:
                wait_until(lambda: Api(vm.api_sock).get("/balloon/statistics")["actual_mib"])
            with pressure.job():
                vm.control("snapshot", base)
            check(vm)
            with pressure.job():
                vm.control("snapshot", diff, "--diff", base)
            refaults = stats(vm)["refaults"]
            with pressure.job(leaving=True):
                vm, _ = migrate(vm, mode=MODES[cycle % len(MODES)], receive=host_options("vm"))
        print(f"cycle {cycle}: took {pressure.reclaimed_bytes // MIB} MiB; {refaults} refaults")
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
