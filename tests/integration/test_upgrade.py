"""`vmm upgrade`, and the names that follow VMs."""

import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from harness import TIMEOUT_S, Vmm, migrate, wait_until
from harness.aging import MIB, ask, host_setting, run_workload, settle, stats
from harness.api import Api
from harness.default_guest import default_guest
from harness.devices import GUEST_IP, HOST_IP, taps
from harness.linux import CMDLINE
from harness.migration import await_phase, busy_guest, outcome, verify
from harness.placement import needs
from harness.released import released_vmm

IDLE = ["--builtin", "idle", "--memory", "32M"]
BUSY = ["--builtin", "memory,pattern=random", "--memory", "32M"]


@pytest.fixture
def upgrade(vmm):
    """The successors hold their first monitor's pipes, so they end before it is closed."""
    def run(vm, *args, **options):
        report = vmm.json("upgrade", vm, *args, **options)
        handle = os.pidfd_open(report["pid"])
        successors.callback(os.close, handle)
        successors.callback(kill, handle)
        assert report["status"] == "completed"
        return report

    def kill(handle):
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(handle, signal.SIGKILL)

    with contextlib.ExitStack() as successors:
        yield run


def named(vmm, name, *args, **options):
    vm = vmm.spawn("run", "--name", name, *args, **options)
    vm.expect("^ready")
    return vm


def listing(vmm):
    return {vm["name"]: vm["pid"] for vm in vmm.json("list")["vms"]}


@pytest.mark.threads
@pytest.mark.parametrize("backend", ["anon", "memfd"])
def test_a_vm_keeps_its_name_flags_and_streams(vmm, upgrade, backend):
    vm = named(vmm, "my box", *BUSY, "--memory-backend", backend, "--log-format=json")
    for _ in range(3):
        report = upgrade("my box")
        assert (report["bytes"] < MIB) == (backend == "memfd")
        assert listing(vmm) == {"my box": report["pid"]}
        assert vmm.json("stats", "my box")["backend"] == backend
        verify(vm)
    assert vm.popen.wait(TIMEOUT_S) == 0
    assert Path(f"/proc/{report['pid']}/comm").read_text() == f"{vmm.path.name}\n"
    vmm("stop", "my box")
    vm.wait()
    lines = [json.loads(line) for line in vm.stderr.splitlines()]
    assert {line["name"] for line in lines} == {"my box"}
    assert sorted(line["message"] for line in lines if "ended" in line["message"]) == [
        *3 * ["ended: migrated, status 0"], "ended: stopped, status 0"]
    assert not list(vmm.folder.glob("vmm/*"))


@needs(released_vmm)
def test_the_release_is_upgraded_by_copying(vmm, upgrade, tmp_path):
    (tmp_path / "a disk").write_bytes(bytes(MIB))
    with Vmm(released_vmm()) as release:
        release.env = vmm.env
        vm = named(release, "box", *BUSY, "--memory-backend", "memfd", "--disk", "a disk",
                   "--vsock", "vsock", cwd=tmp_path)
        report = upgrade("box")
        assert report["bytes"] > 16 * MIB and vm.popen.wait(TIMEOUT_S) == 0
        verify(vm)
        assert upgrade("box")["bytes"] < MIB
        assert [device["path"] for device in vmm.json("stats", "box")["devices"]] == [
            "a disk", "vsock"]
        assert (tmp_path / "vsock").is_socket()
        vmm("stop", "box")


@pytest.mark.threads("only")
def test_a_paused_vm_keeps_its_socket_and_the_disk_that_it_has_now(vmm, upgrade, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).write_bytes(bytes(MIB))
    vm = busy_guest(vmm, "--disk", tmp_path / "first")
    vm.control("pause")
    Api(vm.api_sock).patch("/drives/disk0", drive_id="disk0", path_on_host=str(tmp_path / "second"))
    pid = upgrade(vm.api_sock, "--mode", "postcopy")["pid"]
    now = vmm.json("stats", vm.api_sock)
    assert (now["pid"], now["state"], now["name"]) == (pid, "paused", f"vm-{vm.pid}")
    assert now["devices"][0]["path"] == str(tmp_path / "second")
    vmm("resume", vm.api_sock)
    verify(vm)


@pytest.mark.threads("only")
def test_ages_and_cold_pages_are_kept(vmm, upgrade, tmp_path):
    vm = run_workload(vmm, "--aging", "100ms", "--reclaim-after", "1h", "--cold-store", tmp_path,
                      size=24, hot=1, keys=",rest=5ms")
    settle(vm, "working_set_bytes", 0.5 * MIB, 1.5 * MIB)
    vm.control("reclaim", "22M")  # of which the zeros in the guest's own huge page are dropped
    pid = upgrade(vm.api_sock)["pid"]
    assert stats(vm)["evicted_bytes"] > 19 * MIB > 3 * stats(vm)["resident_bytes"]
    assert any(str(tmp_path) in os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir())
    ask(vm, "v")


@pytest.mark.threads("only")
@pytest.mark.parametrize("backend", ["anon", "memfd"])
def test_a_failure_leaves_the_vm_as_it_was(vmm, upgrade, tmp_path, backend):
    def refusal():
        done = vmm("upgrade", "box", check=False)
        assert done.returncode == 1 and done.stderr.count("\n") == 1
        wait_until(lambda: os.listdir(vmm.folder / "vmm") == ["box.sock"], what="its exit")
        assert listing(vmm) == {"box": vm.pid}
        verify(vm)
        return done.stderr

    (disk := tmp_path / "disk").write_bytes(bytes(MIB))
    vm = named(vmm, "box", *BUSY, "--memory-backend", backend, "--disk", disk)
    disk.rename(tmp_path / "away")
    assert str(disk) in refusal()
    (tmp_path / "away").rename(disk)

    target = vmm.receive("--disk", disk)
    client = vmm.spawn("migrate", "box", target.address, "--bandwidth", "4K", "--json")
    await_phase(target, "precopy")
    assert "in progress" in refusal()
    vmm("migrate", "box", "--cancel")
    assert outcome(client)["status"] == "cancelled"
    upgrade("box")
    verify(vm)


@pytest.mark.threads("only")
def test_what_cannot_be_upgraded_says_why(vmm, tmp_path):
    def refusal(vm):
        done = vmm("upgrade", vm, check=False)
        assert done.returncode == 1
        return done.stderr

    assert "no VM named" in refusal("nobody")
    vmm.spawn("--api-sock", path := vmm.socket_path())
    wait_until(lambda: not vmm("stats", path, check=False).returncode or path.is_socket())
    assert "Firecracker's form" in refusal(path)
    named(vmm, "served", *IDLE, env=vmm.env | {"NOTIFY_SOCKET": "@nobody"})
    assert "systemctl reload" in refusal("served")
    (logs := tmp_path / "logs").mkdir()
    vmm.run(*IDLE, "--console", logs / "console").wait_ready()
    wait_until(lambda: (logs / "console").exists())
    logs.rename(tmp_path / "gone")
    assert re.search("did not start.*console", refusal(vmm.processes[-1].api_sock))


@pytest.mark.lab
def test_a_monitor_that_dropped_root_passes_huge_pages_on(vmm, upgrade):
    with host_setting("/proc/sys/vm/nr_hugepages", "16", afterwards="0"):
        vm = named(vmm, "box", *BUSY, "--user", "nobody", "--memory-backend", "hugetlb")
        for _ in range(2):
            report = upgrade("box")
            assert report["bytes"] < MIB and listing(vmm) == {"box": report["pid"]}
            assert "Uid:\t65534\t65534" in Path(f"/proc/{report['pid']}/status").read_text()
            verify(vm)
        vmm("stop", "box")
        vm.wait()
        assert not list(vmm.folder.glob("vmm/*"))


@pytest.mark.lab
@pytest.mark.arm64
@pytest.mark.slow("lab")
def test_linux_is_upgraded_and_then_reboots_with_its_devices(vmm, upgrade, tmp_path):
    def shell(script, **options):
        return vmm("exec", "box", "--wait", f"{TIMEOUT_S:g}s", "--", "sh", "-c", script,
                   **options).stdout

    vmm.env["VMM_GUEST_DIR"] = str(default_guest())
    disk = tmp_path / "disk"
    subprocess.run(["/sbin/mke2fs", "-q", "-t", "ext4", disk, "8M"], check=True)
    set_up = f"mount /dev/vda /mnt && ip link set eth0 up && ip address add {GUEST_IP}/24 dev eth0"
    probe = f"ping -c 1 -W 200 {HOST_IP} >/dev/null && cat /sys/class/net/eth0/address /mnt/file"
    with taps(1) as [tap]:
        vm = vmm.spawn("run", "--name", "box", "--append", CMDLINE, "--disk", disk, "--net",
                       f"tap={tap}", "--memory-backend", "memfd", "--on-reboot", "restart")
        seen = shell(f"{set_up} && echo kept >/mnt/file && touch /tmp/first && {probe}")
        assert upgrade("box")["bytes"] < MIB
        assert shell(f"test -e /tmp/first && {probe}") == seen
        shell("reboot", check=False)
        vm.expect("Restarting system")
        assert shell(f"test ! -e /tmp/first && {set_up} && {probe}") == seen
        vmm("stop", "box")


@pytest.mark.threads("only")
@pytest.mark.parametrize("mode", ["precopy", "postcopy"])
@pytest.mark.parametrize("flags", [[], ["--name", "box"]], ids=["unnamed", "named"])
def test_a_name_follows_its_vm(vmm, mode, flags):
    vm = named(vmm, "box", *BUSY)
    for _ in range(2):
        target = vmm.spawn("receive", f"unix:{vmm.socket_path()}", *flags)
        address = target.expect_stderr("listening on (.*)\n")[1]
        assert listing(vmm) == {"box": vm.pid, f"vm-{target.pid}": target.pid}
        vmm("migrate", "box", address, "--mode", mode)
        assert listing(vmm) == {"box": target.pid}
        assert vmm.json("stats", f"vm-{target.pid}")["name"] == "box"
        assert vm.wait() == 0
        verify(vm := target)
    vmm("stop", "box")
    assert vm.wait() == 0 and not list(vmm.folder.glob("vmm/*"))


@pytest.mark.threads("only")
def test_a_name_follows_to_another_host_unless_it_is_taken_or_another_is_given(vmm):
    def move(*flags):
        target = other.spawn("receive", f"unix:{other.socket_path()}", *flags)
        source = named(vmm, "box", *IDLE)
        vmm("migrate", "box", target.expect_stderr("listening on (.*)\n")[1])
        assert source.wait() == 0
        return target

    with Vmm(vmm.path) as other:
        first, second, third = move(), move(), move("--name", "mine")
        assert listing(other) == {"box": first.pid, f"vm-{second.pid}": second.pid,
                                  "mine": third.pid}
        second.expect_stderr("cannot keep its name.*another VM has it")


@pytest.mark.threads("only")
def test_an_ordinary_migration_never_shares_memory(vmm):
    memfd = ["--memory-backend", "memfd"]
    assert migrate(busy_guest(vmm, *memfd), receive=memfd)[1]["bytes"] > 16 * MIB
