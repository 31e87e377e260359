"""Memory-fault exits outside `vmm stress`: each vCPU of a moved guest serves its own faults."""

import hashlib
import random
import signal
import time

import pytest

from harness import build_dir, linux_args, migrate
from harness.host import boots_linux
from harness.kernel import check_exits_are_refused, has_exits
from harness.process import wait_until

EXITS = ("--faults", "exit")

# Each round forks, sleeps on both vCPUs, and reads memory and, bypassing the cache, the disk.
ROUNDS = """
    dd if=/dev/urandom of=/data bs=64k count=16 2>/dev/null
    while echo "memory $(md5sum </data)"; read -r line; do
        taskset 1 sleep 0.01 && taskset 2 sleep 0.01
        echo "disk $(dd if=/dev/vda bs=64k iflag=direct 2>/dev/null | md5sum)"
        echo "trouble $(dmesg | grep -cE 'BUG|Oops|segfault|Call [Tt]race|detected stall')"
    done
"""

# Reads the host's time from /dev/ptp0 for each line of input. KVM writes it to the driver's memory.
READ_PTP = r"""
    open(my $ptp, "<", "/dev/ptp0") or die "ptp0: $!";
    $| = 1;
    do {
        my $time = "\0" x 16;
        my $failed = syscall(228, unpack("l", pack("L", ~fileno($ptp) << 3 | 3)), $time);
        print "ptp ", $failed ? "failed" : unpack("q", $time), "\n";
    } while (<STDIN>);
"""


def fault_exits(vm):
    return sum(vcpu["memory_fault_exits"] for vcpu in vm.stats()["vcpus"])


@pytest.mark.linux
@pytest.mark.slow("lab")
def test_linux_moves_and_is_restored_with_exits(vmm, tmp_path):
    disk = tmp_path / "disk"
    disk.write_bytes(random.Random(1).randbytes(1 << 20))
    vm = vmm.run(*linux_args(ROUNDS, modules=["virtio_mmio", "virtio_blk"]), "--cpus", 2,
                 "--memory", "192M", "--disk", disk)
    memory = vm.expect(r"^memory (\w+) ")[1]

    def check(vm):
        vm.send("\n")
        assert vm.expect(r"^disk (\w+) ")[1] == hashlib.md5(disk.read_bytes()).hexdigest()
        assert vm.expect(r"^trouble (\d+)\n")[1] == "0"
        assert vm.expect(r"^memory (\w+) ")[1] == memory
        assert fault_exits(vm) > 0

    # The limit leaves the guest's pages for it to ask for.
    target = vmm.receive(*EXITS, "--disk", disk)
    mover = vmm.spawn("migrate", vm.api_sock, target.address, "--mode", "postcopy",
                      "--bandwidth", "20M")
    check(target)
    assert mover.wait() == 0 and vm.wait() == 0
    check(target)

    target.control("snapshot", tmp_path / "snapshot")
    target.control("stop")
    target.wait()
    check(vmm.restore(tmp_path / "snapshot", *EXITS, "--disk", disk))


@pytest.mark.linux
@pytest.mark.x86
@pytest.mark.slow
def test_ptp_kvm_tells_the_time_after_a_restore(vmm, tmp_path):
    """KVM cannot write to a poisoned page, so this depends on the guest touching it first."""
    def read_clock(vm):
        before = int(time.time())
        vm.send("\n")
        answer = vm.expect(r"^ptp (\w+)\n")[1]
        assert answer == "failed" or before <= int(answer) <= time.time()
        return answer != "failed"

    vm = vmm.run(*linux_args("perl /read", modules=["ptp_kvm"], programs=["perl"],
                             files={"read": READ_PTP}), "--memory", "128M")
    vm.expect(r"^ptp \d+\n")
    vm.control("snapshot", tmp_path / "snapshot")
    vm.control("stop")
    for args in ((), (*EXITS, "--load", "eager"), EXITS):
        with vmm.restore(tmp_path / "snapshot", "--no-prefetch", *args) as vm:
            assert read_clock(vm), args


@pytest.mark.arm64
@pytest.mark.slow("arm64")
def test_the_builtin_guest_moves_with_exits_on_any_host(vmm):
    vm = vmm.run("--cpus", 2, "--memory", "32M", "--builtin", "memory,pattern=random")
    vm.expect("^ready ")
    if not has_exits(vmm):
        return check_exits_are_refused(vm)
    for _ in range(2):
        vm, _ = migrate(vm, "--bandwidth", "64M", receive=EXITS)
        vm.send("v")
        assert vm.expect(r"^verify pages=\d+ bad=(\d+) ")[1] == "0"
        assert fault_exits(vm) > 0


@pytest.mark.parametrize("faults", ["per-vcpu", "exit"])
def test_sigterm_ends_a_vm_whose_faults_are_blocked(vmm, faults):
    source = vmm.run("--cpus", 2, "--memory", "64M", "--builtin", "memory,pattern=random")
    source.expect("^ready ")
    target = vmm.receive("--faults", faults)
    vmm.spawn("migrate", source.api_sock, target.address, "--mode", "postcopy", "--bandwidth", "2M")
    wait_until(lambda: target.stats().get("faults", 0) > 2)
    source.kill(signal.SIGSTOP)
    target.send("v")
    wait_until(lambda: target.stats()["faults"] == target.stats()["faults"])
    target.kill(signal.SIGTERM)
    assert target.wait() == -signal.SIGTERM
    assert "bad gpa" not in target.stdout
    source.kill()


def test_another_guest_is_refused_under_shadow_paging(vmm):
    if boots_linux():
        pytest.skip("needs a KVM without two-dimensional paging")
    vm = vmm.run("--kernel", build_dir() / "guest/workload.elf", "--cmdline", "memory",
                 "--memory", "32M")
    vm.expect("^ready ")
    done = vm.control("migrate", vmm.receive(*EXITS).address, "--mode", "postcopy", check=False)
    assert done.returncode == 1
    assert "shadow paging" in done.stderr and "per-vcpu" in done.stderr
    vm.send("v")
    assert vm.expect(r"^verify pages=\d+ bad=(\d+) ")[1] == "0"
