"""Stock Debian, migrated again and again while it checksums its memory."""

import pytest

from harness import linux_args, migrate

pytestmark = [pytest.mark.linux, pytest.mark.arm64]

# One summer and one sleeper on each CPU. Asked for a report, it waits for all four to move on.
GUEST = """
    dd if=/dev/urandom of=/tmp/data bs=1M count=4 2>/dev/null
    for cpu in 0 1; do
        taskset -c $cpu sh -c 'while :; do md5sum </tmp/data; done' >>/tmp/sums$cpu &
        taskset -c $cpu sh -c 'while sleep 0.2; do echo; done' >>/tmp/ticks$cpu &
    done
    sleep 1
    dmesg >/tmp/before
    echo "ready cpus=$(nproc)"
    while read -r _; do
        for file in /tmp/sums0 /tmp/sums1 /tmp/ticks0 /tmp/ticks1; do
            size=$(stat -c %s $file)
            while [ "$(stat -c %s $file)" = "$size" ]; do sleep 0.1; done
        done
        dmesg | diff /tmp/before -
        echo "report sums=$(sort -u /tmp/sums0 /tmp/sums1 | wc -l)"
    done
"""
# The emulated clocks stand still whenever the lab's own host is busy, with or without a migration.
CMDLINE = "tsc=nowatchdog"


def boot(vmm):
    vm = vmm.run(*linux_args(GUEST, cmdline=CMDLINE), "--cpus", 2, "--memory", "160M")
    vm.expect("ready cpus=2")
    return vm


def check(vm):
    vm.send("\n")
    assert vm.expect(r"report sums=(\d+)\n")[1] == "1"
    # An emulator can be slow enough for this one at any time.
    news = [line for line in vm.stdout.splitlines()
            if line.startswith("+[") and "hrtimer: interrupt took" not in line]
    assert not news


@pytest.mark.timeout(1800)
def test_ten_chained_postcopies_and_the_other_modes(vmm):
    vm, faults = boot(vmm), 0
    for _ in range(10):
        vm, report = migrate(vm, "--link-timeout", "2m")
        faults += report["faults"]
    assert faults > 0
    check(vm)
    vm, _ = migrate(vm, "--link-timeout", "2m", mode="auto")
    vm, _ = migrate(vm, "--link-timeout", "2m", receive=["--faults", "exit"])
    check(vm)


@pytest.mark.soak
def test_a_hundred_migrations_of_every_kind(vmm):
    vm = boot(vmm)
    for number in range(100):
        receive = [[], ["--faults", "exit"], ["--memory-backend", "memfd"]][number % 3]
        vm, _ = migrate(vm, mode=["postcopy", "auto"][number % 2], receive=receive)
        if number % 10 == 9:
            check(vm)
