"""`vmm run --home`: a VM follows its job, and never runs twice."""

import contextlib
import os
import random
import signal
import threading
import time
from pathlib import Path

import pytest

from harness import wait_until
from harness.aging import ask
from harness.disks import WORKLOAD, carries_on, fresh_image
from harness.migration import verify
from harness.s3 import FAULTS

HOME = "s3://bucket/fleet/vm"
threads_only = pytest.mark.threads("only")


def host(vmm, name, *args, lease="4s", workload=WORKLOAD):
    """Each has an access key of its own, by which the server can cut it off."""
    env = vmm.env | {"AWS_ACCESS_KEY_ID": name, "XDG_CACHE_HOME": str(vmm.folder / name)}
    return vmm.run("--home", HOME, "--lease", lease, "--memory", "16M", "--builtin", workload,
                   *args, env=env, start_new_session=True)


def is_saved(vmm):
    found = vmm("store", "list", "s3://bucket/fleet", "--json", check=False).stdout
    return '"name"' in found and '"saved_unix_ms": 0' not in found


def signal_host(vm, number):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(vm.pid, number)


def test_a_host_can_linger_until_its_scheduler_stops_it(vmm, s3):
    first = host(vmm, "a", "--linger")
    first.expect("^ready")
    first.wait_ready()
    second = host(vmm, "b", "--linger")
    wait_until(lambda: not Path(first.api_sock).exists())
    ask(second, "v")
    second.kill(signal.SIGTERM)
    assert second.wait() == 0
    assert "State:\tZ" not in Path(f"/proc/{first.pid}/status").read_text()
    first.kill(signal.SIGTERM)
    assert first.wait() == 0


@pytest.mark.threads
def test_a_vm_boots_is_handed_over_parks_and_resumes(vmm, s3):
    first = host(vmm, "a")
    first.expect("^ready")
    assert "has a home" in first.control("migrate", "unix:/nowhere", check=False).stderr
    assert "home of a running VM" in vmm("store", "rm", HOME, check=False).stderr
    stranger = vmm.run("--builtin", "idle", "--memory", "16M")
    assert "another VM's home" in stranger.control("park", HOME, check=False).stderr
    pages = ask(first, "c")["pages"]

    second = host(vmm, "b")
    assert first.wait() == 0 and not is_saved(vmm)
    assert ask(second, "c")["pages"] > pages and "ready" not in second.stdout
    pages = ask(second, "c")["pages"]
    second.kill(signal.SIGTERM)
    assert second.wait() == 0

    # It would wait for an hour if the lease had not been given up.
    third = host(vmm, "c", lease="1h")
    assert ask(third, "c")["pages"] > pages and "ready" not in third.stdout
    third.control("park", HOME)
    verify(host(vmm, "d"))


@threads_only
def test_a_dead_host_loses_only_what_came_after_the_last_save(vmm, s3, tmp_path):
    disk = ["--disk", f"{fresh_image(tmp_path / 'disk')},id=busy"]
    first = host(vmm, "a", *disk, "--save-every", "100ms", lease="1s")
    carries_on(first)
    pages, saves = ask(first, "c")["pages"], len(s3.keys("manifests"))
    wait_until(lambda: len(s3.keys("manifests")) > saves + 2)
    signal_host(first, signal.SIGKILL)
    (tmp_path / "disk").unlink()
    second = host(vmm, "b", *disk)
    assert ask(second, "c")["pages"] > pages
    carries_on(second)


@pytest.mark.threads
@pytest.mark.parametrize("mishap", ["partition", "pause"])
def test_a_holder_that_is_cut_off_stands_still_and_then_gives_way(vmm, s3, tmp_path, mishap):
    console = tmp_path / "console"
    first = host(vmm, "a", "--save-every", "100ms", "--console", console, lease="1s",
                 workload=WORKLOAD + ",progress=1ms")
    wait_until(lambda: is_saved(vmm))
    s3.meddle = lambda request: "cut" if request.client == "a" else None
    if mishap == "pause":
        signal_host(first, signal.SIGSTOP)
    second = host(vmm, "b")
    second.expect("progress")
    lines = console.read_text().count("\n")
    signal_host(first, signal.SIGCONT)
    first.expect_stderr("stands still")
    verify(second)
    s3.meddle = lambda _: None
    assert first.wait() == 1 and "another host has taken the VM over" in first.stderr
    assert console.read_text().count("\n") <= lines + 1 and s3.fired["cut"]


@threads_only
def test_a_guest_runs_on_after_an_outage_in_which_no_one_took_it(vmm, s3):
    vm = host(vmm, "a", lease="400ms")
    vm.expect("^ready")
    s3.meddle = lambda _: "500"
    vm.expect_stderr("stands still")
    s3.meddle = lambda _: None
    verify(vm)


@threads_only
def test_a_taker_that_is_out_of_reach_gets_the_vm_from_the_store(vmm, tmp_path):
    flags = ["--home", f"store:{tmp_path}/vm", "--memory", "16M", "--builtin", WORKLOAD]
    first = vmm.run(*flags, "--lease", "3s", prefix=["unshare", "-rn"])
    first.expect("^ready")
    second = vmm.run(*flags, "--advertise", "127.0.0.1")
    assert first.wait() == 0 and "cannot hand the VM over" in first.stderr
    verify(second)


@threads_only
def test_only_an_idle_vm_is_parked(vmm, s3):
    vm = host(vmm, "a", "--park-after", "1s", workload="memory,size=4M")
    vm.expect("^ready")
    time.sleep(2.5)
    assert not s3.keys("packs")
    ask(vm, "h")
    assert vm.wait() == 0
    verify(host(vmm, "b"))


@threads_only
def test_a_store_that_ignores_conditions_is_refused(vmm, s3):
    s3.honours_conditions = False
    vm = host(vmm, "a")
    assert vm.wait() == 1 and "ignores If-None-Match" in vm.stderr and not vm.stdout


class Ordeal:
    """Hosts that come and go over a store that fails. Something befalls one at a chosen request."""

    def __init__(self, vmm, s3, seed):
        self.vmm, self.s3, self.chance = vmm, s3, random.Random(seed)
        self.hosts, self.cut_off, self.lock = {}, set(), threading.Lock()
        self.countdown = None
        self.disk = fresh_image(vmm.folder / "disk", 1)
        s3.skew_s = self.chance.uniform(-1e6, 1e6)

    def console(self, name):
        path = self.vmm.folder / f"{name}.console"
        return path.read_text() if path.exists() else ""

    def start(self, name):
        self.hosts[name] = host(
            self.vmm, name, "--disk", f"{self.disk},id=busy,cow", "--save-every", "100ms",
            "--console", self.vmm.folder / f"{name}.console", lease="400ms",
            workload="memory,size=2M,pattern=random,rest=2ms,progress=2ms")

    def befall(self, name, mishap):
        vm = self.hosts[name]
        if mishap == "partition":
            self.cut_off.add(name)
        elif mishap in ("host dies", "host pauses"):
            signal_host(vm, signal.SIGKILL if mishap == "host dies" else signal.SIGSTOP)
        elif mishap == "helper dies" and vm.running:
            for pid in Path(f"/proc/{vm.pid}/task/{vm.pid}/children").read_text().split():
                if Path(f"/proc/{pid}/comm").read_text() == "vmm-store\n":
                    os.kill(int(pid), signal.SIGKILL)
        else:
            vm.kill(signal.SIGTERM if mishap == "drain" else signal.SIGKILL)

    def meddle(self, request):
        with self.lock:
            if self.countdown and (count := self.countdown[0]) is not None:
                self.countdown[0] = count - 1 if count else None
                if not count:
                    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                        self.befall(*self.countdown[1:])
            if request.client in self.cut_off:
                return "cut"
            return self.chance.choice(FAULTS) if self.chance.random() < 0.05 else None

    def await_runner(self, name):
        """One that gives up is started again, as by a scheduler. Returns the one that runs."""
        while True:
            wait_until(lambda: "progress" in self.console(name) or not self.hosts[name].running)
            if "progress" in self.console(name):
                return name
            self.start(name := name + "+")


def endure(vmm, s3, seed):
    ordeal = Ordeal(vmm, s3, seed)
    chance = ordeal.chance
    ordeal.start("a")
    wait_until(lambda: is_saved(vmm))
    mishaps = ["partition", "host dies", "host pauses", "helper dies", "monitor dies", "drain"]
    ordeal.start("b")
    ordeal.countdown = [chance.randrange(60), chance.choice("aab"), chance.choice(mishaps)]
    s3.meddle = ordeal.meddle
    collection = vmm.spawn("store", "gc", "s3://bucket/fleet")
    wait_until(lambda: ordeal.countdown[0] is None)

    ordeal.start("c")
    last = ordeal.await_runner("c")
    # A host that comes back before it has had the VM would be right to take it.
    if "progress" not in ordeal.console("b"):
        signal_host(ordeal.hosts["b"], signal.SIGKILL)
    lines = {name: ordeal.console(name).count("\n") for name in ordeal.hosts if name != last}
    for vm in ordeal.hosts.values():
        signal_host(vm, signal.SIGCONT)
    time.sleep(0.1)
    ordeal.cut_off.clear()
    wait_until(lambda: not any(ordeal.hosts[name].running for name in lines))
    for name, count in lines.items():
        assert ordeal.console(name).count("\n") <= count + 2, f"{name} ran beside {last}"

    signal_host(ordeal.hosts[last], signal.SIGKILL)
    assert collection.wait() == 0, collection.stderr
    s3.meddle = lambda _: None
    assert not [name for name in ordeal.hosts if "bad " in ordeal.console(name).replace("bad=0 ",
                                                                                        "")]
    assert not [name for name in ordeal.hosts if name != "a" and "ready" in ordeal.console(name)]
    vmm("store", "verify", "s3://bucket/fleet")
    carries_on(vmm.restore(HOME), 64)


@threads_only
@pytest.mark.parametrize("seed", range(2))
def test_never_two_copies_nor_a_wrong_page_nor_a_lost_save(vmm, s3, seed):
    endure(vmm, s3, seed)


@threads_only
@pytest.mark.soak
@pytest.mark.parametrize("seed", range(500))
def test_the_same_500_times(vmm, s3, seed):
    endure(vmm, s3, seed)
