"""The manual's unit file, under Debian's systemd as the first process of a namespace."""

import json
import subprocess
from pathlib import Path

import pytest

from harness import CHECKOUT, TIMEOUT_S, Process, wait_until
from harness.aging import CGROUPS
from harness.default_guest import default_guest
from harness.linux import CMDLINE

START = """
    mount -t tmpfs tmpfs /run/systemd
    mount -t tmpfs tmpfs /usr/local/bin
    ln -s "$1" /usr/local/bin/vmm
    umount /sys/fs/cgroup
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    exec env -i container=lab SYSTEMD_UNIT_PATH="$2" SYSTEMD_GENERATOR_PATH= /lib/systemd/systemd
"""


@pytest.mark.lab
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_systemd_starts_upgrades_restarts_and_stops_a_vm(vmm, tmp_path):
    def inside(*command, check=True):
        done = subprocess.run(["nsenter", "--all", "--target", init, "env",
                               "VMM_RUNTIME_DIR=/run/vmm", "PATH=/usr/local/bin:/usr/bin",
                               *command],
                              text=True, capture_output=True, timeout=TIMEOUT_S)
        assert not (check and done.returncode), (done, log.exists() and log.read_text())
        return done.stdout.strip()

    def unit(key):
        return inside("systemctl", "show", "vmm@box", "--value", "--property", key, check=False)

    def shell(script, **options):
        return inside("vmm", "exec", "box", "--wait", f"{TIMEOUT_S:g}s", "--", "sh", "-c", script,
                      **options)

    disk, log, units = tmp_path / "disk", tmp_path / "log", tmp_path / "units"
    subprocess.run(["/sbin/mke2fs", "-q", "-t", "ext4", disk, "8M"], check=True)
    (units / "vmm@.service.d").mkdir(parents=True)
    (units / "vmm@.service").write_text((CHECKOUT / "docs/vmm@.service").read_text())
    (units / "vmm@.service.d/test.conf").write_text(
        f"[Service]\nEnvironmentFile=\nEnvironmentFile={tmp_path}/%i.env\n"
        f"StandardOutput=append:{log}\n")
    for name in ("default", "sysinit", "basic"):
        (units / f"{name}.target").write_text("[Unit]\nDefaultDependencies=no\n")
    (tmp_path / "box.env").write_text(f"VMM_GUEST_DIR={default_guest()}\n"
                                      f"VMM_FLAGS=--disk {disk} --append \"{CMDLINE}\"\n")
    for folder in (Path("/run/systemd"), CGROUPS / "systemd"):
        folder.mkdir(exist_ok=True)
    vmm.adopt(system := Process([
        "sh", "-c", f'echo $$ >{CGROUPS}/systemd/cgroup.procs && exec "$@"', "sh",
        "unshare", "--pid", "--mount", "--cgroup", "--net", "--mount-proc", "--kill-child",
        "sh", "-ec", START, "sh", vmm, units]))
    init = wait_until(Path(f"/proc/{system.pid}/task/{system.pid}/children").read_text).strip()
    wait_until(lambda: not system.running or unit("ActiveState") == "inactive", what="systemd")

    inside("systemctl", "start", "vmm@box")
    first = json.loads(inside("vmm", "stats", "box", "--json"))
    assert (first["state"], str(first["pid"])) == ("running", unit("MainPID"))
    shell("touch /tmp/mark")

    inside("systemctl", "reload", "vmm@box")
    shell("test -e /tmp/mark")
    second = json.loads(inside("vmm", "stats", "box", "--json"))["pid"]
    assert first["pid"] != second and unit("MainPID") == str(second)
    assert (unit("ActiveState"), unit("NRestarts")) == ("active", "0")

    shell("echo c >/proc/sysrq-trigger", check=False)
    wait_until(lambda: unit("NRestarts") == "1", what="the restart")
    shell("mount /dev/vda /mnt && echo last words >/mnt/file")
    inside("systemctl", "stop", "vmm@box")
    assert unit("Result") == "success"
    assert subprocess.run(["/sbin/debugfs", "-R", "cat file", disk],
                          capture_output=True).stdout == b"last words\n"
    assert [line.partition("ended: ")[2] for line in log.read_text().splitlines()
            if "ended: " in line][:2] == ["migrated, status 0", "panic, status 1"]
