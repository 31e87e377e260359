"""The default guest: vmm-make-guest, `vmm run -- COMMAND` and `vmm exec`."""

import os
import random
import subprocess
import time

import pytest

from harness import TIMEOUT_S, build_dir, migrate, stock_kernel, wait_until
from harness.default_guest import default_guest, make_guest
from harness.linux import CMDLINE


@pytest.fixture
def guest(vmm):
    vmm.env["VMM_GUEST_DIR"] = str(default_guest())


def shell(vm, script, **options):
    return vm.control("exec", "--wait", f"{TIMEOUT_S:g}s", "--", "sh", "-c", script, **options)


def start(vm, script):
    return vm.vmm.spawn("exec", vm.api_sock, "--", "sh", "-c", script)


def clock_lead_s(vm):
    """The least and the most by which the guest's clock can be ahead of the host's."""
    client = start(vm, "echo up; read go; adjtimex")
    client.expect("up\n")
    before = time.time()
    client.send("\n")
    seconds, micros = client.expect(r"tv_sec: +(\d+)\n.*tv_usec: +(\d+)\n").groups()
    guest_time = int(seconds) + int(micros) / 1e6
    return guest_time - time.time(), guest_time - before


@pytest.mark.no_kvm
def test_the_script_makes_a_guest_with_additions(tmp_path):
    extra, folder = tmp_path / "my files", tmp_path / "new folder/guest"
    (extra / "etc").mkdir(parents=True)
    (extra / "etc/rc").write_text("echo hello\n")
    make_guest(folder, "--add", extra, "--module", "loop")

    assert sorted(os.listdir(folder)) == ["initrd", "kernel"]
    assert (folder / "kernel").read_bytes() == stock_kernel().uncompressed.read_bytes()
    names = subprocess.check_output(["cpio", "-t", "--quiet", "-F", folder / "initrd"], text=True)
    assert {"init", "bin/busybox", "etc/rc", "lib/modules/loop.ko",
            "lib/modules/vsock.ko"} <= set(names.split())


@pytest.mark.no_kvm
@pytest.mark.parametrize("flags, cause", [
    ("--arch sparc", "amd64 or arm64"),
    ("--init /etc/passwd", "--init"),
    ("--busybox /bin/sh", "not static"),
    ("--from /proc", "no readable kernel"),
    ("--module no_such_driver", "no_such_driver"),
    ("--add /no/such/folder", "/no/such/folder"),
])
def test_a_failing_script_leaves_the_old_guest(tmp_path, flags, cause):
    (tmp_path / "kernel").write_text("old")
    done = subprocess.run([build_dir() / "guest/vmm-make-guest", "--from", stock_kernel().root,
                           "--busybox", "/bin/busybox", *flags.split(), tmp_path],
                          capture_output=True, text=True)
    assert done.returncode and cause in done.stderr
    assert os.listdir(tmp_path) == ["kernel"] and (tmp_path / "kernel").read_text() == "old"


@pytest.mark.no_kvm
def test_a_missing_guest_names_the_script(vmm, tmp_path):
    vmm.env["VMM_GUEST_DIR"] = str(tmp_path)
    done = vmm("run", "--", "true", check=False)
    assert done.returncode == 125 and "vmm-make-guest" in done.stderr


def test_exec_without_an_agent_or_a_vm_is_125(vmm):
    vm = vmm.run("--builtin", "idle", "--memory", "32M")
    done = shell(vm, "true", check=False)
    assert done.returncode == 125 and "vsock" in done.stderr
    assert vmm("exec", "nobody", "--", "true", check=False).returncode == 125
    assert vmm("exec", vm.api_sock, check=False).returncode == 2


@pytest.mark.linux
@pytest.mark.arm64
@pytest.mark.slow("arm64")
def test_run_passes_on_streams_and_status_and_unmounts(vmm, guest, tmp_path):
    disk = tmp_path / "disk"
    subprocess.run(["/sbin/mke2fs", "-q", "-t", "ext4", disk, "8M"], check=True)
    data = random.Random(1).randbytes(300_000)
    script = "mount /dev/vda /mnt && tee /mnt/copy; uname -s >&2; exit 7"
    done = vmm("run", "--append", CMDLINE, "--disk", disk, "--", "sh", "-c", script,
               input=data, text=False, check=False)
    assert (done.returncode, done.stderr) == (7, b"Linux\n")
    assert done.stdout == data

    assert subprocess.run(["/sbin/debugfs", "-R", "cat copy", disk],
                          capture_output=True).stdout == data
    assert b"needs_recovery" not in subprocess.check_output(["/sbin/dumpe2fs", "-h", disk])


@pytest.mark.linux
@pytest.mark.slow("lab")
def test_exec_in_a_guest_that_runs_moves_and_is_restored(vmm, guest, tmp_path):
    vm = vmm.run("--append", CMDLINE)
    assert shell(vm, "hostname").stdout == "vmm\n"
    missing = vm.control("exec", "--", "no-such-program", check=False)
    assert missing.returncode == 127 and "no-such-program" in missing.stderr

    clients = [start(vm, f"echo up; read word; echo $word; exit {n}") for n in range(4)]
    for client in clients:
        client.expect("up\n")
    for n, client in reversed(list(enumerate(clients))):
        client.send(f"word{n}\n")
        assert (client.wait(), client.stdout) == (n, f"up\nword{n}\n")

    interrupted = start(vm, "trap 'touch /hung-up; exit' HUP; echo up; sleep 999 & wait")
    interrupted.expect("up\n")
    interrupted.kill()
    wait_until(lambda: shell(vm, "test -e /hung-up", check=False).returncode == 0)

    least, most = clock_lead_s(vm)
    survivor = start(vm, "mkfifo /gate; echo up; cat /gate; echo unheard; touch /finished")
    survivor.expect("up\n")
    vm, _ = migrate(vm)
    assert survivor.wait() == 125 and "did not finish here" in survivor.stderr
    # Longer than the agent takes to decide that a client has gone for good.
    shell(vm, "sleep 2; echo open >/gate; until test -e /finished; do sleep 0.1; done")

    vm.control("snapshot", tmp_path / "snapshot")
    vm.control("stop")
    vm.wait()
    time.sleep(3)
    vm = vmm.restore(tmp_path / "snapshot")
    least_now, most_now = clock_lead_s(vm)
    assert least_now - 1 <= most and least <= most_now + 1

    vm.send("echo $((6 * 7)); exit\n")
    vm.expect("^42\n")
    assert vm.wait() == 0
