"""Harm at every step of the protocol: never two running copies, and never a wrong page."""

import json
import random
import re
import signal
from dataclasses import dataclass

import pytest

from harness import wait_until
from harness.migration import (await_phase, busy_guest, make_key, outcome, phase_of,
                               start_migration, verify)
from harness.proxy import Proxy, Trap

EARLY = ["HELLO", "WELCOME", "OFFER", "ACCEPT", "PAGES", "STATE", "READY", "COMMIT", "RUNNING",
         "DONE", "BYE"]
STEPS = {"postcopy": EARLY + ["FETCH", "PROGRESS", "WANT"],
         "auto": EARLY + ["MARK", "STALE"],
         "precopy": EARLY + ["MARK"]}
HARMS = ["cut", "cut_one", "stall", "stall_one", "truncate", "garble", "kill_source", "kill_target",
         "cancel"]
# Every mode sends at least so many of these.
REPEATS = {"HELLO": 2, "WELCOME": 2, "PAGES": 8}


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
        return Case(mode, "TLS", harm, int(900 ** rng.random()), seed)
    step = rng.choice(STEPS[mode])
    return Case(mode, step, harm, rng.randrange(REPEATS.get(step, 1)), seed)


def harm_for(case, proxy, source, target):
    rng = random.Random(case.seed)

    def cut_one(frame):
        frame.connection.cut()

    def stall_one(frame):
        frame.connection.stalled = True

    def truncate(frame):
        whole = frame.checked + frame.pages
        frame.sink.sendall(whole[:rng.randrange(1, len(whole))])
        frame.connection.cut()

    def garble(frame):
        data = bytearray(frame.checked)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        frame.checked = bytes(data)
        return True

    def kill(victim):
        victim.kill()
        victim.wait()
        proxy.cut()

    def cancel(_):
        source.vmm("migrate", source.api_sock, "--cancel", check=False)
        return True

    return {"cut": proxy.cut, "cut_one": cut_one, "stall": proxy.stall, "stall_one": stall_one,
            "truncate": truncate, "garble": garble, "cancel": cancel,
            "kill_source": lambda _: kill(source), "kill_target": lambda _: kill(target)}[case.harm]


def state_of(vm):
    """None once it has exited."""
    done = vm.vmm("stats", vm.api_sock, "--json", check=False)
    return None if done.returncode else json.loads(done.stdout)["state"]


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
    assert max(touches(source), default=0) <= min(touches(target), default=1 << 62)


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


def run_case(vmm, case):
    source = busy_guest(vmm, memory="16M", keys=",progress=10ms")
    options = ["--key", make_key(vmm)] if case.step == "TLS" else []
    target = vmm.receive(*options)
    # A damaged length can leave TLS waiting too.
    if case.harm.startswith("stall") or (case.step, case.harm) == ("TLS", "garble"):
        options += ["--link-timeout", "1s"]
    with Proxy(vmm.socket_path(), target.address) as proxy:
        trap = Trap(case.step, harm_for(case, proxy, source, target), case.skip)
        proxy.traps += [trap, Trap("RUNNING", proxy.cut)] if case.step == "WANT" else [trap]
        # Slow enough for faults and progress reports, and for an automatic one to switch.
        bandwidth = {"postcopy": "24M", "auto": "48M", "precopy": "1G"}[case.mode]
        client = start_migration(source, proxy.address, "--mode", case.mode, "--bandwidth",
                                 bandwidth, *options)
        client.wait()
        sprung = trap.sprung.wait(1)
        if sprung and case.harm == "kill_source":
            check_orphan(source, target)
            return sprung

        report = outcome(client)
        committed = not source.running or state_of(source) != "running"
        assert committed or not proxy.seen["COMMIT"]
        if not committed:
            assert report["status"] != "completed" and report["error"]
            check_stayed(source, target)
        elif sprung and case.harm == "kill_target":
            assert source.wait() == (report["status"] != "completed")
            assert report["status"] == "completed" or "guest is lost" in source.stderr
        else:
            assert report["status"] == "completed" and source.wait() == 0
            check_moved(source, target)
        # On a busy host the short timeout can strike first.
        return sprung or "silent" in report.get("error", "")


@pytest.mark.parametrize("case", [
    *(Case("postcopy", step, "cut") for step in STEPS["postcopy"]),
    *(Case("precopy", step, "cut") for step in ("PAGES", "MARK", "COMMIT")),
    Case("postcopy", "READY", "stall"), Case("postcopy", "COMMIT", "stall_one"),
    Case("postcopy", "PAGES", "stall_one", 3), Case("postcopy", "PAGES", "truncate", 3),
    Case("postcopy", "PAGES", "garble", 3), Case("postcopy", "STATE", "garble"),
    Case("postcopy", "TLS", "garble", 400), Case("postcopy", "READY", "cancel"),
    Case("postcopy", "READY", "kill_target"), Case("postcopy", "FETCH", "kill_target"),
    Case("postcopy", "STATE", "kill_source"), Case("postcopy", "FETCH", "kill_source"),
    Case("precopy", "COMMIT", "kill_source"),
], ids=str)
def test_harm_at_one_step(vmm, case):
    assert run_case(vmm, case)


@pytest.mark.soak
@pytest.mark.parametrize("case", map(seeded_case, range(1000)), ids=str)
def test_seeded_harm(vmm, case):
    # Whether an automatic migration gets to STALE depends on the host's speed.
    assert run_case(vmm, case) or case.step == "STALE"


@pytest.mark.parametrize("encrypted", [False, True])
def test_a_link_that_keeps_breaking_in_postcopy_is_mended_each_time(vmm, encrypted):
    source = busy_guest(vmm, "--cpus", 2)
    options = ["--key", make_key(vmm)] if encrypted else []
    target = vmm.receive(*options)
    with Proxy(vmm.socket_path(), target.address) as proxy:
        name, gap = ("TLS", 300) if encrypted else ("PAGES", 8)
        proxy.traps += [Trap(name, proxy.cut, gap * number) for number in range(1, 6)]
        report = outcome(start_migration(source, proxy.address, "--mode", "postcopy",
                                         "--bandwidth", "32M", *options))
    assert report["status"] == "completed" and report["reconnects"] >= 3
    assert report["bytes"] < 2 * 32 * 2**20, "it started again from the beginning"
    verify(target)


def stranded(vmm, step):
    """A postcopy whose link has gone down for good at this message."""
    source, target = busy_guest(vmm), vmm.receive()
    proxy = Proxy(vmm.socket_path(), target.address)
    proxy.traps.append(Trap(step, proxy.go_down))
    client = start_migration(source, proxy.address, "--mode", "postcopy", "--bandwidth", "64M")
    await_phase(source, "reconnecting")
    return source, target, client, proxy


@pytest.mark.parametrize("step, phase, state", [("COMMIT", "in_doubt", "incoming"),
                                                ("FETCH", "reconnecting", "running")])
def test_both_sides_wait_and_say_so_until_recover_names_a_new_address(vmm, step, phase, state):
    source, target, client, proxy = stranded(vmm, step)
    with proxy:
        await_phase(target, phase)
        source.expect_stderr("will not run here again")
        target.expect_stderr("link .*broke")
        assert (source.stats()["state"], target.stats()["state"]) == ("handed_over", state)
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
        assert bystander.stats()["state"] == "incoming"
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
    source, target = busy_guest(vmm), vmm.receive("--link-timeout", "2s")
    client = start_migration(source, target.address, "--mode", "postcopy", "--bandwidth", "32M")
    await_phase(source, "postcopy")
    source.kill(signal.SIGSTOP)
    target.expect_stderr("silent for 2000 ms")
    source.kill(signal.SIGCONT)
    assert outcome(client)["reconnects"] >= 1
    verify(target)


@pytest.mark.parametrize("harm", ["cut", "go_down"])
def test_the_source_gets_its_disk_back_from_a_target_in_doubt(vmm, harm):
    disk = vmm.folder / "disk"
    disk.write_bytes(bytes(1 << 20))
    source, target = busy_guest(vmm, "--disk", disk), vmm.receive("--disk", disk)
    with Proxy(vmm.socket_path(), target.address) as proxy:
        proxy.traps.append(Trap("READY", getattr(proxy, harm)))
        client = start_migration(source, proxy.address, "--mode", "postcopy")
        if harm == "go_down":
            await_phase(target, "in_doubt")
            verify(source)
            proxy.down = False
        assert "guest stays here" in outcome(client)["error"]
        assert target.wait() == 1
    verify(source)
    assert vmm("run", "--builtin", "hello", "--disk", disk, check=False).returncode == 1
