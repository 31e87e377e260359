"""Stock Debian, migrated again and again while it checksums its memory."""

import contextlib
import os
import re
from pathlib import Path

import pytest

from harness import linux_args, migrate, wait_until
from harness.kernel import check_exits_are_refused, has_exits

pytestmark = [pytest.mark.linux, pytest.mark.arm64]

# Each CPU has a summer and a sleeper. Starting a process is slow in the lab, so few are started.
GUEST = """
    dd if=/dev/urandom of=/tmp/data bs=1M count=4 2>/dev/null
    mkfifo /tmp/never
    for cpu in 0 1; do
        taskset -c $cpu sh -c 'while :; do echo sum $0 $(md5sum </tmp/data); done' $cpu &
        taskset -c $cpu sh -c 'while :; do read -t 1 _ <>/tmp/never; echo tick $0; done' $cpu &
    done
    dmesg -c >/dev/null
    while read -r _; do
        echo "news: $(dmesg -c) :end"
    done
"""
# The emulated clocks stand still whenever the lab's own host is busy, with or without a migration.
CMDLINE = "tsc=nowatchdog"


def yield_cpu(vm):
    """The lab has one CPU, and two busy vCPUs would leave little of it to the test itself."""
    for task in Path(f"/proc/{vm.pid}/task").iterdir():
        with contextlib.suppress(OSError):  # a migration's threads may be ending
            if task.joinpath("comm").read_text().startswith("vmm-vcpu"):
                os.setpriority(os.PRIO_PROCESS, int(task.name), 10)
    return vm


def next_sum(vm):
    """Waits for every summer and sleeper to move on."""
    vm.skip_output()
    start = len(vm.stdout)
    wait_until(lambda: all(word in vm.stdout[start:] or not vm.running
                           for word in ("tick 0", "tick 1", "sum 0", "sum 1")), what="all four")
    return vm.expect(r"sum \d (\w{32}) ")[1]


def check(vm, expected):
    next_sum(vm)
    assert set(re.findall(r"sum \d (\w{32}) ", vm.stdout)) == {expected}
    vm.send("\n")
    news = re.findall(r"^.*\[ *\d+\.\d+\].*", vm.expect(r"(?s)news:(.*):end")[1], re.MULTILINE)
    # An emulator can be slow enough for this one at any time.
    assert not [line for line in news if "hrtimer: interrupt took" not in line]


def chain(vmm, hops):
    """Each hop is a mode and the target's options. Returns the number of faults."""
    vm = vmm.run(*linux_args(GUEST, cmdline=CMDLINE), "--cpus", 2, "--memory", "160M")
    expected, faults = next_sum(vm), 0
    for mode, *receive in hops:
        source = yield_cpu(vm)
        if "exit" in receive and not has_exits(vmm):
            check_exits_are_refused(source)
            receive = []
        vm, report = migrate(source, "--link-timeout", "2m", mode=mode, receive=receive)
        assert set(re.findall(r"sum \d (\w{32}) ", source.stdout)) <= {expected}
        faults += report["faults"]
    check(vm, expected)
    return faults


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("count", [3, pytest.param(10, marks=pytest.mark.slow)])
def test_chained_postcopies(vmm, count):
    assert chain(vmm, [["postcopy"]] * (count - 1) + [["postcopy", "--faults", "exit"]]) > 0


@pytest.mark.soak
def test_many_migrations_of_every_kind(vmm):
    targets = [[], ["--faults", "exit"], ["--memory-backend", "memfd"]]
    modes = ("postcopy", "auto", "precopy")
    assert chain(vmm, [[mode, *target] for mode in modes for target in targets] * 6) > 0
