"""Guests that reboot, and guests that halt for good."""

import pytest

from harness import initramfs, migrate, stock_kernel, wait_until
from harness.aging import MIB, stats
from harness.linux import CMDLINE, tiny_kernel

# x86. Prints how often this memory has been booted, and then obeys one byte of input:
#   inc byte [0x800000]; mov al, [0x800000]; add al, '0'; mov dx, 0x3f8; out dx, al
#   1: mov dl, 0xfd; in al, dx; test al, 1; jz 1b; mov dl, 0xf8; in al, dx
#   cmp al, 'r'; jne 2f; mov al, 0xfe; out 0x64, al
#   2: cmp al, 's'; jne 3f; sti
#   3: hlt; jmp 3b
OBEDIENT = bytes.fromhex("fe0500008000 a000008000 0430 66baf803 ee b2fd ec a801 74f9 b2f8 ec"
                         "3c72 7504 b0fe e664 3c73 7501 fb f4 ebfd")


@pytest.fixture
def obedient(tmp_path):
    (tmp_path / "kernel").write_bytes(tiny_kernel(OBEDIENT))
    return ["--kernel", tmp_path / "kernel"]


@pytest.mark.x86
@pytest.mark.parametrize("way", ["run", "aged", "receive", "lazy", "map"])
def test_a_guest_reboots_in_place_with_fresh_memory(vmm, obedient, tmp_path, way):
    (disk := tmp_path / "disk").write_bytes(bytes(MIB))
    flags = [*obedient, "--on-reboot", "restart", "--disk", disk]
    vm = vmm.run(*flags, "--memory", "32M", "--cpus", 2, "--balloon",
                 *["--reclaim-after", "200ms"] * (way == "aged"))
    vm.expect("1")
    if way == "receive":
        vm, _ = migrate(vm, receive=flags)
    elif way in ("lazy", "map"):
        vm.control("snapshot", tmp_path / "snapshot")
        vm.close()
        vm = vmm.restore(tmp_path / "snapshot", "--load", way, *flags)
    before = vm.stats()
    waiter = vmm.spawn("wait", vm.api_sock)
    for _ in range(2):
        disk.write_bytes(bytes(disk.stat().st_size + MIB))
        vm.send("r")
        assert vm.expect(r"\d")[0] == "1"
        if way == "aged":
            wait_until(lambda: stats(vm)["evicted_bytes"], what="eviction")
    after = vm.stats()
    assert all(before[key] == after[key] for key in ("pid", "state", "memory_bytes"))
    assert len(after["vcpus"]) == 2
    assert [device["id"] for device in after["devices"]] == ["disk0", "balloon"]
    assert after["devices"][0]["capacity_bytes"] == 3 * MIB
    vm, _ = migrate(vm, receive=["--disk", disk])
    assert (waiter.wait(), waiter.stdout) == (0, "migrated\n")
    vm.send("r")
    assert vm.wait() == 0


@pytest.mark.x86
@pytest.mark.lab
def test_a_reboot_needs_no_privileges(vmm, obedient, tmp_path):
    for folder in (tmp_path, *tmp_path.parents[:2]):
        folder.chmod(0o755)
    vm = vmm.run(*obedient, "--on-reboot", "restart", "--user", "nobody", "--memory", "32M",
                 "--memory-limit", "64M", "--reclaim-after", "1s")
    vm.expect("1")
    vm.send("r")
    assert vm.expect(r"\d")[0] == "1" and vm.stats()["state"] == "running"


@pytest.mark.x86
def test_a_reboot_that_cannot_be_done_is_a_failure(vmm, obedient):
    vm = vmm.run(*obedient, "--on-reboot", "restart")
    vm.expect("1")
    obedient[1].unlink()
    vm.send("r")
    assert vm.wait() == 1 and str(obedient[1]) in vm.stderr


@pytest.mark.no_kvm
@pytest.mark.parametrize("words", ["restore x --on-reboot restart", "receive unix:x --kernel k",
                                   "run --on-reboot restart -- true"])
def test_a_restart_that_could_not_work_is_refused_at_once(vmm, words):
    done = vmm(*words.split(), check=False)
    assert done.returncode == 2 and "--on-reboot" in done.stderr


@pytest.mark.x86
def test_a_halt_is_an_ending_only_if_nothing_can_wake_the_guest(vmm, obedient):
    asleep, paused, halted = (vmm.run(*obedient, "--cpus", 2) for _ in range(3))
    for vm, order in ((asleep, "s"), (paused, "h"), (halted, "h")):
        vm.expect("1")
        vm.send(order)
    paused.control("pause")
    assert halted.wait() == 1 and "can never run again" in halted.stderr
    wait_until(lambda: asleep.stats()["vcpus"][0]["signal_exits"], what="the question")
    paused.control("resume")
    assert paused.wait() == 1 and asleep.stats()["state"] == "running"


@pytest.mark.linux
@pytest.mark.slow
@pytest.mark.x86
def test_linux_that_halts_does_not_show_as_running(vmm):
    vm = vmm.run("--kernel", stock_kernel().uncompressed, "--initrd", initramfs("halt -f"),
                 "--append", CMDLINE, "--cpus", 2)
    assert vm.wait() == 1 and "System halted" in vm.stdout and "never run again" in vm.stderr
