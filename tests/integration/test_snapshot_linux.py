"""Linux wakes up from a snapshot with its timers, clocks, entropy and devices in order."""

import contextlib
import operator
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

from harness import ARCH, CHECKOUT, IN_LAB, Process, linux_args, migrate, stock_kernel, wait_until
from harness.aging import stats
from harness.api import Api
from harness.default_guest import default_guest
from harness.linux import CMDLINE
from harness.placement import needs
from harness.snapshots import LOADS, MIB, differing_pages, waiting_faults

SHELL = 'stty -echo; echo ready; while read -r line; do eval "$line"; done'
TROUBLE = "dmesg | grep -E 'lockup|stall|blocked for|I/O error|BUG|Oops|unstable'"
FORKS = "dmesg | grep -c 'crng reseeded due to virtual machine fork'"

# Each loop marks every turn in /turns, and stops at the first failure. Starting a program is slow
# in the lab, so the shell sleeps by itself.
BUSY = """
mkdir /turns; mkfifo /never
for block in /a /b; do head -c 262144 /dev/urandom >$block; done
md5sum /a >/sum
for cpu in 1 2; do
    taskset $cpu sh -c "while :; do read -t 0.1 <>/never; echo >/turns/sleeper$cpu; done" &
done
while [ $block = /a ] && block=/b || block=/a
    dd if=$block of=/dev/vda bs=8k oflag=direct 2>/dev/null && cmp -n 262144 $block /dev/vda
do echo >/turns/disk; done &
"""


def boot(vmm, script, *args, **options):
    vm = vmm.run(*linux_args(f"{script}\n{SHELL}", **options), "--memory", "160M", *args)
    vm.expect("ready\n")
    return vm


def shell(vm, command):
    vm.send(f'echo "[$({command})]"\n')
    return vm.expect(r"^\[([^\0]*?)\]\n")[1]


def new_disk(path):
    path.write_bytes(bytes(MIB))
    return path


def assert_all_loops_turn(vm):
    """Twice, so that one whole turn is new."""
    vm.send("for mark in disk sleeper1 sleeper2 disk sleeper1 sleeper2; do : >/turns/$mark; "
            "until [ -s /turns/$mark ]; do read -t 0.1 <>/never; done; done; echo turned\n")
    vm.expect("turned\n")


@pytest.mark.linux
@pytest.mark.parametrize("moves, generations", [
    (0, 3),
    pytest.param(0, 5, marks=[pytest.mark.slow, pytest.mark.timeout(1800)]),
    pytest.param(10, 5, marks=[pytest.mark.soak, pytest.mark.arm64]),
    pytest.param(0, 100, marks=pytest.mark.soak)])
def test_generations_with_a_busy_disk_and_a_sleeper_on_each_cpu(vmm, tmp_path, moves, generations):
    disk = new_disk(tmp_path / "0.disk")
    vm = boot(vmm, BUSY, "--cpus", 2, "--disk", disk, modules=["virtio_mmio", "virtio_blk"])
    for _ in range(moves):
        assert_all_loops_turn(vm)
        vm, _ = migrate(vm, "--link-timeout", "2m", receive=["--disk", disk])
    for number in range(generations):
        assert_all_loops_turn(vm)
        # Paused, so that the copy of the disk is of the same instant.
        vm.control("pause")
        base = ["--diff", tmp_path / str(number - 1)] if number % 4 else []
        vm.control("snapshot", tmp_path / str(number), *base)
        disk = shutil.copy(disk, tmp_path / f"{number + 1}.disk")
        vm.close()
        vm = vmm.restore(tmp_path / str(number), "--disk", disk, "--load", LOADS[number % 3])
        for suffix in ("", ".disk"):  # older than its chain
            (tmp_path / f"{number - 4}{suffix}").unlink(missing_ok=True)
    assert_all_loops_turn(vm)
    assert shell(vm, f"md5sum -c /sum; {FORKS}; {TROUBLE}") == f"/a: OK\n{generations}"


@pytest.mark.linux
@pytest.mark.soak
def test_a_hundred_live_snapshots_freeze_no_io_and_no_sleeper(vmm, tmp_path):
    vm = boot(vmm, BUSY, "--cpus", 2, "--disk", new_disk(tmp_path / "disk"),
              modules=["virtio_mmio", "virtio_blk"])
    for number in range(100):
        base = ["--diff", tmp_path / str(number - 1)] if number else []
        assert vm.json("snapshot", tmp_path / str(number), *base)["live"]
        assert_all_loops_turn(vm)
    assert shell(vm, TROUBLE) == ""


@contextlib.contextmanager
def later(seconds):
    """Time passes at once, as far as a snapshot can tell."""
    assert IN_LAB
    time.clock_settime(time.CLOCK_REALTIME, time.time() + seconds)
    try:
        yield
    finally:
        time.clock_settime(time.CLOCK_REALTIME, time.time() - seconds)


@pytest.mark.lab
@pytest.mark.arm64
@pytest.mark.slow("arm64")
@pytest.mark.timeout(1800)
def test_clocks_are_right_a_minute_and_a_month_later(vmm, tmp_path):
    def clocks(vm):
        before = time.time()
        date, uptime, _ = map(float, shell(vm, "date +%s; cat /proc/uptime").split())
        return before - date, time.time() - date, uptime

    choice = "/sys/devices/system/clocksource/clocksource0/current_clocksource"
    vm = boot(vmm, "", "--cpus", 2, cmdline="tsc=reliable")
    for source in ("kvm-clock", "tsc") if ARCH == "amd64" else ("arch_sys_counter",):
        wait_until(lambda: shell(vm, f"echo {source} >{choice}; cat {choice}") == source)
        least_lag, most_lag, uptime = clocks(vm)
        vm.control("snapshot", tmp_path / "snap")
        for absence, load in ((60, "lazy"), (30 * 86400, "map")):
            with later(absence), vmm.restore(tmp_path / "snap", "--load", load) as clone:
                shell(clone, "taskset 1 usleep 100000; taskset 2 usleep 100000")
                least, most, now = clocks(clone)
                assert least < most_lag + 2 and most > least_lag - 2, (source, absence)
                assert now >= uptime
                assert shell(clone, f"cat {choice}; {TROUBLE}") == source, absence


@pytest.fixture
def taps():
    names = ["snap0", "snap1", "snap2"]
    subprocess.run(["modprobe", "tun"], check=False)
    subprocess.run(["ip", "-batch", "-"], check=True, text=True, input="".join(
        f"tuntap add {name} mode tap\naddress add 10.77.{n}.1/24 dev {name}\nlink set {name} up\n"
        for n, name in enumerate(names)))
    yield names
    for name in names:
        subprocess.run(["ip", "link", "delete", name], check=True)


@pytest.mark.lab
@pytest.mark.slow
@needs(default_guest)
def test_diffs_with_every_device_busy_and_clones_with_devices_of_their_own(vmm, tmp_path, taps):
    def run(vm, script):
        return vm.control("exec", "--wait", "4m", "--", "sh", "-c", script).stdout

    def operations(vm):
        return [device["operations"] for device in stats(vm)["devices"]]

    def devices(n):
        return ["--disk", new_disk(tmp_path / f"disk{n}"), "--net", f"tap={taps[n]}",
                "--vsock", vmm.folder / f"vsock{n}"]

    chain = [tmp_path / name for name in "abcd"]
    vm = vmm.run("--kernel", stock_kernel().uncompressed, "--initrd", default_guest() / "initrd",
                 "--cmdline", CMDLINE, "--memory", "160M", "--rng", "--balloon", *devices(0))
    run(vm, "ifconfig eth0 10.77.0.2 netmask 255.255.255.0")
    loads = [vmm.spawn("exec", vm.api_sock, "--", "sh", "-c", f"echo up; {script}", **options)
             for script, options in (
                 ("ping -q -i 0.02 -s 1400 10.77.0.1", {}),
                 ("while dd if=/dev/hwrng of=/noise bs=4k count=1 && dd if=/dev/vda of=/copy "
                  "iflag=direct bs=64k && dd if=/noise of=/dev/vda conv=fsync; do :; done", {}),
                 ("while read -r line; do echo $line >/line; usleep 9000; done", {}))]
    for load in loads:
        load.expect("up\n")
    loads[-1].send("a line that comes by vsock\n" * 2000)
    vm.control("snapshot", chain[0])
    for base, diff in zip(chain, chain[1:]):
        before = operations(vm)
        Api(vm.api_sock).patch("/balloon", amount_mib=2 * chain.index(diff))
        run(vm, "head -c 8000000 /dev/zero >/freed; rm /freed")
        wait_until(lambda: all(map(operator.gt, operations(vm), before)), what="every device")
        if diff == chain[-1]:
            vm.control("pause")
        vm.control("snapshot", diff, "--diff", base)
    vm.control("snapshot", tmp_path / "full")
    assert all(load.running for load in loads)
    vm.close()
    # The clones go on pinging this address. Answers would queue for the dead tap, fill the one
    # socket that the host's kernel has for ICMP, and so cost the clones' own pings their answers.
    subprocess.run(["ip", "address", "flush", "dev", taps[0]], check=True)
    assert differing_pages(tmp_path / "full", chain) == []

    assert [device["id"] for device in vmm.json("inspect", chain[2])["devices"]] == [
        "disk0", "net0", "vsock", "rng", "balloon"]
    assert "give --disk or --same-paths" in vmm("restore", chain[2], check=False).stderr
    for n, clone in [(n, vmm.restore(chain[2], *devices(n))) for n in (1, 2)]:
        run(clone, f"ip address add 10.77.{n}.2/24 dev eth0 && ping -c 1 -w 60 10.77.{n}.1 && "
                   f"echo clone {n} | dd of=/dev/vda bs=64k seek=1 conv=fsync && "
                   "head -c 999 /dev/hwrng >/dev/null")
        assert re.findall(rb"clone \d", (tmp_path / f"disk{n}").read_bytes()) == [b"clone %d" % n]
        assert (vmm.folder / f"vsock{n}").is_socket()


@pytest.mark.linux
def test_clones_draw_different_random_bytes(vmm, tmp_path):
    draw = "head -c 16 /dev/urandom | md5sum"
    with boot(vmm, "") as vm:
        shell(vm, f"head -c 1 /dev/random | wc -c; {draw}")
        vm.control("snapshot", tmp_path / "snap")
        assert shell(vm, FORKS) == "0"
    drawn = set()
    for load in LOADS:
        with vmm.restore(tmp_path / "snap", "--load", load) as clone:
            drawn.add(shell(clone, draw))
            wait_until(lambda: shell(clone, FORKS) == "1")
    assert len(drawn) == len(LOADS)


@pytest.mark.lab
@pytest.mark.x86
@pytest.mark.slow("lab")
def test_tasks_that_sleep_on_slow_faults_wake_after_a_restore(vmm, tmp_path):
    """With one vCPU, several faults can wait at once only if the guest has put tasks to sleep."""
    state, memory, socket = tmp_path / "state", tmp_path / "memory", vmm.socket_path()
    with boot(vmm, """
            for n in 1 2 3 4; do
                awk 'BEGIN { s = "x"; for (i = 0; i < 22; i++) s = s s
                             system("kill -STOP $PPID"); exit index(s, "y") }' &
            done
            until [ $(cat /proc/[0-9]*/stat | grep -c 'awk) T') = 4 ]; do usleep 99000; done
            """) as vm:
        vm.control("snapshot", state, "--memory-file", memory)
    handler = Process([sys.executable, "-I", CHECKOUT / "tests/harness/page_handler.py", socket,
                       memory, 16])
    vmm.adopt(handler)
    handler.expect("listening")
    vm = vmm.restore(state, "--uffd-socket", socket)
    shell(vm, "pidof awk")
    vm.send("kill -CONT $(pidof awk)\n")

    def stall():
        handler.kill(signal.SIGCONT)
        time.sleep(0.001)
        handler.kill(signal.SIGSTOP)
        time.sleep(0.05)
        return waiting_faults(handler.pid) >= 3

    try:
        wait_until(stall, what="faults of several tasks")
        vm.control("pause")
    finally:
        handler.kill(signal.SIGCONT)
    vm.control("snapshot", tmp_path / "snap")
    vm.close()
    clone = vmm.restore(tmp_path / "snap")
    clone.send("wait; echo all woke\n")
    clone.expect("all woke")
