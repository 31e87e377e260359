"""Harm at every step of the protocol: never two running copies, and never a wrong page."""

import os
import random
import re
import signal
from dataclasses import dataclass
from http.client import HTTPException

import pytest

from harness import IN_LAB, TIMEOUT_S, wait_until
from harness.aging import ask
from harness.api import Api
from harness.migration import (await_phase, busy_guest, make_key, outcome, phase_of,
                               start_migration, verify)
from harness.proxy import Proxy, Trap

pytestmark = pytest.mark.threads

EARLY = ["HELLO", "WELCOME", "OFFER", "ACCEPT", "PAGES", "STATE", "READY", "COMMIT", "RUNNING",
         "DONE", "BYE"]
IN_POSTCOPY = ["FETCH", "PROGRESS", "WANT"]
STEPS = {"postcopy": EARLY + IN_POSTCOPY,
         "auto": EARLY + IN_POSTCOPY + ["MARK", "STALE"],
         "precopy": EARLY + ["MARK"]}
HARMS = ["cut", "cut_one", "stall", "stall_one", "truncate", "garble", "kill_source", "kill_target",
         "cancel"]
# Every mode sends at least so many of these.
REPEATS = {"HELLO": 2, "WELCOME": 2, "PAGES": 8, "TLS": 128}
# A limit makes frames short, and a fault fetch only its own page.
BANDWIDTH = {"postcopy": "24M", "auto": "48M", "precopy": "1G"}
SHORT_TIMEOUT = "3s"
# The lab has one slow CPU, which the guest must not keep to itself.
PROGRESS, REST = ("200ms", "20ms") if IN_LAB else ("10ms", "100us")


@dataclass
class Case:
    mode: str
    step: str
    harm: str
    skip: int = 0
    seed: int = 0

    def __str__(self):
        return f"{self.mode}-{self.step}+{self.skip}-{self.harm}-{self.seed}"


def seeded_case(seed):
    rng = random.Random(seed)
    mode, harm = rng.choice(list(STEPS)), rng.choice(HARMS)
    if rng.random() < 0.2:
        return Case(mode, "TLS", harm, int(REPEATS["TLS"] ** rng.random()), seed)
    step = rng.choice(STEPS[mode])
    return Case(mode, step, harm, rng.randrange(REPEATS.get(step, 1)), seed)


class Blow:
    """The harm of a case, with a method for each kind."""

    def __init__(self, case, proxy, source, target):
        self.case, self.proxy, self.source, self.target = case, proxy, source, target
        self.rng = random.Random(case.seed)
        self.after_commit = self.cancellation = None

    def __call__(self, frame):
        self.after_commit = bool(self.proxy.seen["COMMIT"])
        return getattr(self, self.case.harm)(frame)

    def cut(self, _):
        self.proxy.cut()

    def cut_one(self, frame):
        frame.connection.cut()

    def stall(self, _):
        self.proxy.stall()

    def stall_one(self, frame):
        frame.connection.stalled = True

    def truncate(self, frame):
        whole = frame.checked + frame.pages
        frame.sink.sendall(whole[:self.rng.randrange(1, len(whole))])
        frame.connection.cut()

    def garble(self, frame):
        data = bytearray(frame.checked)
        # TLS 1.3 ignores the version in a record's header.
        places = [0, *range(3, len(data))] if frame.name == "TLS" else range(len(data))
        data[self.rng.choice(places)] ^= 1 << self.rng.randrange(8)
        frame.checked = bytes(data)
        return True

    def kill(self, victim):
        victim.kill()
        victim.wait()
        self.proxy.cut()

    def kill_source(self, _):
        self.kill(self.source)

    def kill_target(self, _):
        self.kill(self.target)

    def cancel(self, _):
        self.cancellation = self.source.control("migrate", "--cancel", check=False)
        return True


def small_guest(vmm, *args, keys=""):
    """It never touches every other page, so a postcopy needs each frame of the push to arrive."""
    return busy_guest(vmm, *args, memory="16M", keys=f",size=2M,hot=1M,rest={REST}{keys}")


def state_of(vm):
    """None once it has exited."""
    try:
        return Api(vm.api_sock).get("/stats")["state"]
    except (OSError, HTTPException):
        return None


def touches(vm):
    return [int(pages) for pages in re.findall(r"^progress pages=(\d+) ", vm.stdout, re.MULTILINE)]


def check_stayed(source, target):
    verify(source)
    wait_until(lambda: not target.running or state_of(target) == "incoming")
    assert target.stdout == ""
    assert target.running or target.wait() != 0


def check_moved(source, target):
    verify(target)
    source.wait()
    assert max(touches(source)) <= min(wait_until(lambda: touches(target)))


def check_orphan(source, target):
    """The source is dead. The target has all of the guest, or says that it has not."""
    def settled():
        if not target.running:
            return "exited"
        if state_of(target) == "paused":
            return "paused"
        return (phase := phase_of(target)) in ("listening", "done") and phase

    state = wait_until(settled)
    if state == "exited":
        assert target.wait() == 1
        assert re.search("guest is lost|before the commit point", target.stderr)
    elif state == "listening":
        assert target.stdout == ""
    else:
        if state == "paused":
            target.expect_stderr("vmm resume")
            assert target.stdout == ""
            target.control("resume")
        check_moved(source, target)
    assert "bad gpa" not in target.stdout


def outrun_every_round(proxy, source, trap):
    """The guest rewrites its hot set in each round, so an automatic migration must switch."""
    ends = []

    def watch(frame):
        if frame.name == "MARK" and not proxy.seen["STALE"] and trap.met <= trap.skip:
            ends.append(frame.sink)
            if frame.sink is ends[0]:
                for _ in range(2):  # the first pass began earlier
                    ask(source, "p")

    proxy.watch = watch


def set_trap(case, proxy, harm):
    """Arranges that the migration comes to the step, however the host schedules it."""
    trap = Trap(case.step, harm, case.skip)
    proxy.traps.append(trap)
    if case.step == "WANT":
        proxy.traps.append(Trap("RUNNING", proxy.cut))
    if case.step in IN_POSTCOPY:
        proxy.hold_postcopy_for(trap)
    return trap


def check_noticed(case, report, committed, cancel):
    """The harm had the effect that it must have."""
    if case.harm == "cancel":
        assert (report["status"] == "cancelled") == (cancel.returncode == 0) == (not committed)
        assert not committed or "commit point" in cancel.stderr
    elif not committed:
        assert report["status"] == "failed"
    elif case.harm != "kill_target":
        assert report["reconnects"] or case.step == "BYE"


def run_case(vmm, case):
    source = small_guest(vmm, keys=f",progress={PROGRESS}")
    options = ["--key", make_key(vmm)] if case.step == "TLS" else []
    target = vmm.receive(*options)
    source.expect(r"^progress .*\n")
    # A damaged length can leave TLS waiting too.
    if case.harm.startswith("stall") or (case.step, case.harm) == ("TLS", "garble"):
        options += ["--link-timeout", SHORT_TIMEOUT]
    with Proxy(vmm.socket_path(), target.address) as proxy:
        blow = Blow(case, proxy, source, target)
        trap = set_trap(case, proxy, blow)
        if case.mode == "auto":
            outrun_every_round(proxy, source, trap)
        client = start_migration(source, proxy.address, "--mode", case.mode, "--bandwidth",
                                 BANDWIDTH[case.mode], *options)
        client.wait()
        assert trap.sprung.wait(TIMEOUT_S / 10), f"no harm was done, in {dict(proxy.seen)}"
        if case.harm.startswith("kill"):
            assert (source if case.harm == "kill_source" else target).wait() == -signal.SIGKILL
        if case.mode == "auto" and proxy.seen["STATE"]:
            assert proxy.seen["STALE"], "it did not switch to postcopy"
        if case.harm == "kill_source":
            check_orphan(source, target)
            return

        report = outcome(client)
        committed = not source.running or state_of(source) != "running"
        assert case.step == "TLS" or committed == blow.after_commit == bool(proxy.seen["COMMIT"])
        check_noticed(case, report, committed, blow.cancellation)
        if not committed:
            assert report["error"]
            check_stayed(source, target)
        elif case.harm == "kill_target":
            assert source.wait() == (report["status"] != "completed")
            assert report["status"] == "completed" or "guest is lost" in source.stderr
        else:
            assert report["status"] == "completed" and source.wait() == 0
            check_moved(source, target)


def cases(mode, **steps):
    return [Case(mode, step, harm, 3 if step == "PAGES" else 0) for harm, step in steps.items()]


# Each harm in each mode, and each step at least once.
MAIN_CASES = [
    *cases("postcopy", cut="WANT", cut_one="PROGRESS", stall="READY", stall_one="PAGES",
           truncate="PAGES", garble="STATE", kill_source="FETCH", kill_target="FETCH",
           cancel="READY"),
    *cases("auto", cut="STALE", cut_one="FETCH", stall="RUNNING", stall_one="COMMIT",
           truncate="ACCEPT", garble="STALE", kill_source="STATE", kill_target="STALE",
           cancel="FETCH"),
    *cases("precopy", cut="COMMIT", cut_one="BYE", stall="WELCOME", stall_one="DONE",
           truncate="OFFER", garble="HELLO", kill_source="COMMIT", kill_target="MARK",
           cancel="PAGES"),
    Case("postcopy", "TLS", "garble", 100),
]
FURTHER_CASES = [
    *(Case(mode, step, "cut") for mode, steps in STEPS.items() for step in steps),
    *cases("postcopy", stall_one="COMMIT", garble="PAGES", kill_target="READY",
           kill_source="STATE"),
]


@pytest.mark.parametrize("case", [
    *MAIN_CASES,
    *(pytest.param(case, marks=pytest.mark.slow) for case in FURTHER_CASES
      if case not in MAIN_CASES)], ids=str)
def test_harm_at_one_step(vmm, case):
    run_case(vmm, case)


@pytest.mark.soak
@pytest.mark.parametrize("case", map(seeded_case, range(1000)), ids=str)
def test_seeded_harm(vmm, case):
    run_case(vmm, case)


@pytest.mark.parametrize("encrypted", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_link_that_keeps_breaking_in_postcopy_is_mended_each_time(vmm, encrypted):
    source = busy_guest(vmm, "--cpus", 2, keys=",hot=1M,rest=1ms")
    options = ["--key", make_key(vmm)] if encrypted else []
    target = vmm.receive(*options)
    with Proxy(vmm.socket_path(), target.address) as proxy:
        name, gap = ("TLS", 300) if encrypted else ("PAGES", 8)
        # Only the push has such long frames, and it begins when the link is whole again.
        proxy.traps += [Trap(name, proxy.cut, gap * number, 16000) for number in range(1, 6)]
        report = outcome(start_migration(source, proxy.address, "--mode", "postcopy",
                                         "--bandwidth", "32M", *options))
    assert all(trap.sprung.is_set() for trap in proxy.traps)
    assert report["status"] == "completed" and report["reconnects"] >= len(proxy.traps)
    assert report["bytes"] < 2 * 32 * 2**20, "it started again from the beginning"
    verify(target)


def interrupted(vmm, step, harm, *options):
    """A postcopy that has met `harm(source, proxy)` at this message, with memory still to send."""
    source, target = small_guest(vmm), vmm.receive(*options)
    proxy = Proxy(vmm.socket_path(), target.address)
    trap = set_trap(Case("postcopy", step, ""), proxy, lambda _: harm(source, proxy))
    client = start_migration(source, proxy.address, "--mode", "postcopy", "--bandwidth", "64M")
    assert trap.sprung.wait(TIMEOUT_S), client.report()
    return source, target, client, proxy


def stranded(vmm, step):
    """A postcopy whose link has gone down for good at this message."""
    source, *others = interrupted(vmm, step, lambda _, proxy: proxy.go_down())
    await_phase(source, "reconnecting")
    return source, *others


@pytest.mark.parametrize("step, phase, state", [("COMMIT", "in_doubt", "incoming"),
                                                ("FETCH", "reconnecting", "running")])
def test_both_sides_wait_and_say_so_until_recover_names_a_new_address(vmm, step, phase, state):
    source, target, client, proxy = stranded(vmm, step)
    with proxy:
        await_phase(target, phase)
        source.expect_stderr("will not run here again")
        target.expect_stderr("link .*broke")
        assert (state_of(source), state_of(target)) == ("handed_over", state)
        assert "handed over" in source.control("resume", check=False).stderr
        assert "commit point" in source.control("migrate", "--cancel", check=False).stderr
        assert "TCP" in source.control("migrate", "--recover", "tcp:127.0.0.1:1",
                                       check=False).stderr

        client.kill()
        report = source.json("migrate", "--recover", target.address)
    assert report["status"] == "completed" and report["reconnects"] == 1
    assert source.wait() == 0
    verify(target)


def test_recovering_at_another_target_harms_neither(vmm):
    source, target, client, proxy = stranded(vmm, "FETCH")
    with proxy:
        bystander = vmm.receive()
        vmm.spawn("migrate", source.api_sock, "--recover", bystander.address)
        source.expect_stderr("knows nothing of this migration")
        assert state_of(bystander) == "incoming"
        source.control("migrate", "--recover", target.address)
    assert outcome(client)["status"] == "completed"
    verify(target)


def test_a_target_whose_guest_waits_for_a_page_still_ends_on_sigterm(vmm):
    source, target, client, proxy = stranded(vmm, "FETCH")
    with proxy:
        target.kill(signal.SIGTERM)
        target.wait(10)
        assert "guest is lost" in outcome(client)["error"]
    assert source.wait() == 1 and "bad gpa" not in target.stdout


def test_a_source_that_was_suspended_for_longer_than_the_timeout_carries_on(vmm):
    def suspend(source, _):
        source.kill(signal.SIGSTOP)
        os.waitid(os.P_PID, source.pid, os.WSTOPPED)
        return True

    source, target, client, proxy = interrupted(vmm, "RUNNING", suspend, "--link-timeout",
                                                SHORT_TIMEOUT)
    with proxy:
        target.expect_stderr("silent for 3000 ms")
        source.kill(signal.SIGCONT)
        assert outcome(client)["reconnects"] >= 1
    verify(target)


@pytest.mark.parametrize("harm", [pytest.param("cut", marks=pytest.mark.slow), "go_down"])
def test_the_source_gets_its_disk_back_from_a_target_in_doubt(vmm, harm):
    disk = vmm.folder / "disk"
    disk.write_bytes(bytes(1 << 20))
    source, target = small_guest(vmm, "--disk", disk), vmm.receive("--disk", disk)
    with Proxy(vmm.socket_path(), target.address) as proxy:
        proxy.traps.append(Trap("READY", getattr(proxy, harm)))
        client = start_migration(source, proxy.address, "--mode", "postcopy")
        if harm == "go_down":
            await_phase(target, "in_doubt")
            verify(source)
            proxy.down = False
        assert "guest stays here" in outcome(client)["error"]
        assert proxy.traps[0].sprung.is_set()
        assert target.wait() == 1
    verify(source)
    assert vmm("run", "--builtin", "hello", "--disk", disk, check=False).returncode == 1
