"""What a service manager and an operator see: endings, signals, logs, and honest messages."""

import contextlib
import datetime
import fcntl
import json
import lzma
import re
import resource
import signal
import socket
import struct
import subprocess
import time
from pathlib import Path

import pytest

from harness import ARCH, TIMEOUT_S, initramfs, migrate, stock_kernel, wait_until
from harness.api import Api, connect
from harness.default_guest import default_guest
from harness.linux import CMDLINE

IDLE = ["--builtin", "idle", "--memory", "32M"]
SHELL = ["exec", "--wait", f"{TIMEOUT_S:g}s", "--", "sh", "-c"]


def idle(vmm, *args, **options):
    vm = vmm.run(*IDLE, *args, **options)
    vm.expect("ready")
    return vm


def waiter_of(vm):
    """`vmm wait --json`, once its request has been taken."""
    vm.stats()
    waiter = vm.vmm.spawn("wait", vm.api_sock, "--json")
    wait_until(lambda: "poll" in Path(f"/proc/{waiter.pid}/wchan").read_text(), what="its request")
    vm.stats()  # connections are taken in order
    return waiter


def ending_for(waiter):
    status, ending = waiter.wait(), json.loads(waiter.stdout)
    assert status == ending["status"]
    return ending["reason"], status


@pytest.mark.threads
@pytest.mark.parametrize("end, reason, status", [
    (lambda vm: vm.control("stop"), "stopped", 0),
    (migrate, "migrated", 0),
    (lambda vm: vm.kill(signal.SIGTERM), "stopped", 143),
    (lambda vm: vm.kill(), "error", 1),
], ids=["stop", "migrate", "sigterm", "sigkill"])
def test_wait_tells_endings_apart(vmm, end, reason, status):
    waiter = waiter_of(vm := idle(vmm))
    end(vm)
    assert ending_for(waiter) == (reason, status)


@pytest.mark.threads("only")
def test_wait_sees_a_power_off_and_waiters_that_left_make_room(vmm):
    vm = vmm.run("--builtin", "hello", "--paused")
    vm.wait_ready()
    for _ in range(40):
        with connect(vm.api_sock) as client:
            client.sendall(b"GET /vm/wait HTTP/1.0\r\n\r\n")
    wait_until(lambda: len(list(Path(f"/proc/{vm.pid}/task").iterdir())) < 10, what="their end")
    waiter = waiter_of(vm)
    vm.control("resume")
    assert ending_for(waiter) == ("poweroff", 0)
    assert vmm("wait", "nobody", check=False).returncode == 125


@pytest.mark.linux
@pytest.mark.arm64
@pytest.mark.slow("arm64")
def test_a_panic_without_a_driver_is_a_failure_even_after_a_migration(vmm):
    vm = vmm.run("--kernel", stock_kernel().uncompressed, "--append", f'{CMDLINE} job="a -- b"',
                 "--rng", "--initrd", initramfs("""
        echo "job=$job; $(date +%s)"; read word; echo c >/proc/sysrq-trigger"""))
    assert abs(int(vm.expect(r"job=a -- b; (\d+)\r?\n")[1]) + 0.5 - time.time()) < 2
    vm, _ = migrate(vm)
    waiter = waiter_of(vm)
    vm.send("\n")
    assert ending_for(waiter) == ("panic", 1)
    assert vm.wait() == 1 and "Kernel panic" in vm.stdout
    assert vm.stderr.endswith("vmm: the guest's kernel has panicked; its console says why\n")


@pytest.mark.linux
@pytest.mark.x86
@pytest.mark.slow("lab")
def test_the_default_guest_reports_a_panic_after_which_it_would_hang(vmm):
    vmm.env["VMM_GUEST_DIR"] = str(default_guest())
    done = vmm("run", "--cmdline", f"{CMDLINE} panic=0", "--", "sh", "-c",
               "echo c >/proc/sysrq-trigger", check=False)
    assert done.returncode == 125 and "has panicked" in done.stderr


@pytest.mark.linux
@pytest.mark.slow
@pytest.mark.arm64
@pytest.mark.parametrize("option", ["", "reboot=warm"])
def test_a_reboot_is_no_panic(vmm, option):
    vm = vmm.run("--kernel", stock_kernel().uncompressed, "--initrd", initramfs("reboot -f"),
                 "--append", f"{CMDLINE} {option}", "--verbose")
    assert vm.wait() == 0 and vm.stderr.endswith("ended: reboot, status 0\n")


@pytest.mark.linux
@pytest.mark.slow
@pytest.mark.x86
def test_in_firecrackers_form_a_panic_is_only_a_message(vmm, tmp_path):
    (tmp_path / "config").write_text(json.dumps({"boot-source": {
        "kernel_image_path": str(stock_kernel().uncompressed),
        "boot_args": f"{CMDLINE} reboot=panic_warm"}}))
    assert "has panicked" in vmm("--no-api", "--config-file", tmp_path / "config").stderr


@pytest.mark.linux
@pytest.mark.arm64
@pytest.mark.slow("arm64")
def test_sigterm_lets_a_guest_flush_though_it_is_paused_and_has_firecrackers_options(vmm, tmp_path):
    vmm.env["VMM_GUEST_DIR"] = str(default_guest())
    disk = tmp_path / "disk"
    subprocess.run(["/sbin/mke2fs", "-q", "-t", "ext4", disk, "8M"], check=True)
    vm = vmm.run("--append", f"{CMDLINE} noapic i8042.nopnp", "--disk", disk, "--on-term",
                 "shutdown", "--verbose")
    vm.control(*SHELL, "mount /dev/vda /mnt && echo last words >/mnt/file")
    vm.control("pause")
    vm.kill(signal.SIGTERM)
    # The keyboard reboots, and the agent powers off.
    ending = "reboot" if ARCH == "amd64" else "poweroff"
    assert vm.wait() == 0 and vm.stderr.endswith(f"ended: {ending}, status 0\n")
    assert subprocess.run(["/sbin/debugfs", "-R", "cat file", disk],
                          capture_output=True).stdout == b"last words\n"


def test_a_guest_that_does_not_shut_down_is_ended_at_the_deadline(vmm):
    vm = idle(vmm, "--agent", "--on-term", "shutdown", "--term-timeout", "300ms")
    vm.kill(signal.SIGTERM)
    assert vm.wait() == -signal.SIGTERM and "not shut down in time" in vm.stderr
    vm = idle(vmm, "--on-term", "shutdown")
    vm.kill(signal.SIGTERM)
    assert vm.wait() == -signal.SIGTERM and "cannot ask the guest to shut down" in vm.stderr


@pytest.mark.threads("only")
@pytest.mark.parametrize("abstract", [False, True])
def test_a_service_manager_is_told(vmm, abstract):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        path = str(vmm.socket_path())
        manager.bind("\0" * abstract + path)
        manager.settimeout(TIMEOUT_S)
        vm = vmm.run(*IDLE, env=vmm.env | {"NOTIFY_SOCKET": "@" * abstract + path})
        assert manager.recv(100).decode() == f"READY=1\nMAINPID={vm.pid}"
        assert vmm.json("stats", vm.api_sock)["state"] == "running"
        vm.control("pause")
        while (message := manager.recv(100)) == b"STATUS=running":
            pass
        assert message == b"STATUS=paused"
        vm.control("stop")
        assert set(iter(lambda: manager.recv(100), b"STOPPING=1")) <= {b"STATUS=paused"}


@pytest.mark.threads
@pytest.mark.parametrize("flags", [["--verbose"], ["--log-format", "json"]], ids=["text", "json"])
def test_each_event_is_a_line_with_the_time_and_the_name(vmm, tmp_path, flags):
    name, snapshot = 'a "box" é', tmp_path / 'my "snap"'
    with vmm.run("--builtin", "memory,size=8M,hot=1M", "--memory", "32M") as origin:
        origin.expect("^ready ")
        origin.control("snapshot", snapshot)
    vm = vmm.spawn("restore", snapshot, "--load", "eager", "--name", name, "--reclaim-after",
                   "200ms", *flags)
    vm.expect_stderr("evicted")
    for verb, *rest in (["pause"], ["snapshot", tmp_path / "next"], ["resume"], ["stop"]):
        vmm(verb, name, *rest)
    assert vm.wait() == 0

    pattern = r"(?P<time>\S+) \[(?P<name>.*)\] vmm: (?P<message>.*)"
    lines = [json.loads(line) if "json" in flags else re.fullmatch(pattern, line)
             for line in vm.stderr.splitlines()]
    for line in lines:
        assert line["name"] == name
        assert abs(datetime.datetime.fromisoformat(line["time"]).timestamp() - time.time()) < 600
    assert re.search(f"restoring {snapshot}.*running.*evicted.*paused.*snapshot: started.*"
                     "snapshot: completed.*running.*ended: stopped, status 0$",
                     "|".join(line["message"] for line in lines))


@pytest.mark.threads("only")
def test_a_failure_is_json_too_and_a_warning_shows_once(vmm):
    done = vmm("restore", "/no/such", "--log-format", "json", check=False)
    last = json.loads(done.stderr.splitlines()[-1])
    assert done.returncode == 1 and last["level"] == "error" and "/no/such" in last["message"]

    target = vmm.receive()
    for _ in range(6):
        with connect(target.address.removeprefix("unix:")) as stranger:
            stranger.sendall(b"x" * 24)
            assert not stranger.recv(1)
    target.control("stop")
    target.wait()
    assert target.stderr.count("turned a connection away") in (1, 2)  # a minute may have begun


def test_exec_waits_for_a_vm_to_appear_and_knows_a_paused_one(vmm):
    early = vmm.spawn("exec", "late", "--wait", f"{TIMEOUT_S:g}s", "--", "true")
    wait_until(lambda: "poll" in Path(f"/proc/{early.pid}/wchan").read_text(), what="its wait")
    vmm.spawn("run", "--name", "late", *IDLE)
    assert early.wait() == 125 and "vsock" in early.stderr

    vm = vmm.run(*IDLE, "--agent", "--paused")
    assert vm.control("exec", "--wait", "200ms", "--", "true", check=False).stderr == (
        "vmm: the VM is paused; use 'vmm resume'\n")


@pytest.mark.threads("only")
def test_a_stopped_monitor_is_named_and_gets_no_request(vmm):
    vm = idle(vmm)
    vm.kill(signal.SIGSTOP)
    wait_until(lambda: ") T" in Path(f"/proc/{vm.pid}/stat").read_text())
    for verb in ("stats", "stop", "pause"):
        assert f"kill -CONT {vm.pid}" in vm.control(verb, check=False).stderr
    vm.kill(signal.SIGCONT)
    assert vm.stats()["state"] == "running"


@pytest.mark.threads("only")
def test_idle_clients_do_not_use_up_few_descriptors(vmm):
    vm = idle(vmm, prefix=["prlimit", "--nofile=128"])
    with contextlib.ExitStack() as clients:
        for _ in range(70):
            clients.enter_context(connect(vm.api_sock))
        assert wait_until(lambda: not vm.control("stats", check=False).returncode)
        assert Api(vm.api_sock).get("/stats")["state"] == "running"
        migrate(vm)


@pytest.mark.threads("only")
def test_a_target_without_descriptors_says_so_and_no_key_is_blamed(vmm):
    target = vmm.receive()
    resource.prlimit(target.pid, resource.RLIMIT_NOFILE, (8, 8))
    done = idle(vmm).control("migrate", target.address, "--link-timeout", "300ms", check=False)
    assert "cannot take connections" in done.stderr and "key" not in done.stderr
    target.expect_stderr("Too many open files")


@pytest.mark.parametrize("packed, program", [(lzma.compress(bytes(9000)), "xz"),
                                             (b"\x28\xb5\x2f\xfd" + bytes(9000), "zstd")],
                         ids=["xz", "zstd"])
def test_a_packed_kernel_is_named_as_such(vmm, tmp_path, packed, program):
    (tmp_path / "kernel").write_bytes(packed)
    assert f"'{program} -d'" in vmm("run", "--kernel", tmp_path / "kernel", check=False).stderr


@pytest.mark.x86
@pytest.mark.outside
@pytest.mark.threads("only")
def test_qemu_and_vmm_share_an_image_only_as_readers(vmm, tmp_path):
    def qemu(read_only):
        process = stack.enter_context(subprocess.Popen(
            ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-S", "-qmp", "stdio",
             "-drive",
             f"file={image},format=raw,if=virtio,readonly={'on' if read_only else 'off'}"],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True))
        stack.callback(process.kill)
        print('{"execute": "qmp_capabilities"}', file=process.stdin, flush=True)
        return any('"return"' in line for line in process.stdout)

    def ours(read_only):
        vm = stack.enter_context(vmm.run(*IDLE, "--disk", f"{image}{',ro' * read_only}"))
        wait_until(lambda: "ready" in vm.stdout or "is locked" in vm.stderr)
        return "ready" in vm.stdout

    def released(read_only):
        kind = fcntl.F_RDLCK if read_only else fcntl.F_WRLCK
        with contextlib.suppress(BlockingIOError):
            return bool(fcntl.fcntl(stack.enter_context(image.open("r+")), fcntl.F_OFD_SETLK,
                                    struct.pack("hhqqi4x", kind, 0, 0, 0, 0)))
        return False

    (image := tmp_path / "image").write_bytes(bytes(1 << 20))
    for first, second in [(ours, qemu), (qemu, ours), (ours, released), (released, ours)]:
        for modes in [(True, True), (True, False), (False, True)]:
            with contextlib.ExitStack() as stack:
                assert first(modes[0])
                assert second(modes[1]) == all(modes), (first, second, modes)
