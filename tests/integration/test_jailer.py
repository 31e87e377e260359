"""The jailer. It needs root and makes cgroups, so it runs in the lab."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from harness import wait_until
from harness.aging import CGROUPS, cgroup_of
from harness.firecracker import Jail, config, verify

USER = 1234


@pytest.mark.lab
def test_a_daemon_is_confined_as_its_flags_say(vmm, request):
    subprocess.run(["ip", "netns", "add", "jailed"], check=True)
    request.addfinalizer(lambda: subprocess.run(["ip", "netns", "delete", "jailed"], check=True))
    jail = Jail(vmm, "box", USER)
    (outside := vmm.folder / "outside").write_text("mine")
    for name in ("firecracker", "firecracker.pid"):  # left by the jail's last monitor
        (jail.root / name).symlink_to(outside)
    pid = jail.daemonize("--netns", "/run/netns/jailed", "--new-pid-ns", "--cgroup-version", 2,
                         "--parent-cgroup", "fleet/a", "--cgroup", "memory.max=64M",
                         "--resource-limit", "no-file=100", "--resource-limit", "fsize=99000000")
    process = Path(f"/proc/{pid}")
    status, limits = (process / "status").read_text(), (process / "limits").read_text()
    for line in (rf"Uid:(\t{USER}){{4}}", rf"Gid:(\t{USER}){{4}}", r"Groups:\s*", r"CapEff:\t0+",
                 rf"NSpid:\t{pid}\t1", rf"NSsid:\t{pid}\t1"):
        assert re.search(f"^{line}$", status, re.MULTILINE), status
    assert re.search("open files +100 +100", limits) and re.search("file size +99000000", limits)
    assert (process / "ns/net").stat().st_ino == os.stat("/run/netns/jailed").st_ino
    assert cgroup_of(pid) == CGROUPS / "fleet/a/box"
    assert int((cgroup_of(pid) / "memory.max").read_text()) == 64 << 20
    assert os.readlink(process / "fd/1") == "/dev/null" and outside.read_text() == "mine"
    assert "No such file" in jail.refusal("PUT", "/boot-source", {"kernel_image_path": outside})
    assert "Read-only" in jail.refusal("PUT", "/logger", {"log_path": "/usr/lib/log"})

    jail.put("/boot-source", kernel_image_path="/kernel", boot_args="idle")
    jail.start()
    os.kill(pid, 15)
    wait_until(lambda: not jail.path.exists(), what="the monitor to end")


@pytest.mark.lab
def test_a_guest_is_saved_loaded_and_migrated_between_jails(vmm):
    key = vmm.folder / "key"
    vmm("keygen", key)
    first, second, third = (Jail(vmm, name, USER) for name in "abc")
    (first.root / "vm.json").write_text(json.dumps(config("memory,size=1M,wait=1", "/kernel")))
    first.enter("--", "--config-file", "vm.json").expect("ready")
    assert first.put("/snapshot", path="/state", memory_path="/memory")["live"]

    for name in ("state", "memory"):
        os.link(first.root / name, second.root / name)
    for jail in (second, third):
        os.link(key, jail.root / "key")
    os.chown(key, USER, USER)
    source, target = second.enter(), third.enter()
    second.put("/snapshot/load", snapshot_path="/state", mem_file_path="/memory", resume_vm=True)
    address = third.put("/migration/receive", address="tcp:127.0.0.1:0", key_file="/key")["address"]
    report = second.put("/migration", address=address, key_file="/key", mode="postcopy", wait=True)
    assert report["status"] == "completed" and source.wait() == 0
    verify(target)


@pytest.mark.outside
@pytest.mark.parametrize("args, words", [
    (["--id", "../up"], "letters, digits and dashes"),
    (["--uid", "-1"], "whole number"),
    (["--exec-file", "/none"], "not a program"),
    (["--chroot-base-dir", "/none"], "No such file"),
    (["--parent-cgroup", "../x"], "without .."),
    (["--cgroup", "../cpu.max=1"], "such as"),
    (["--cgroup", "cpu.shares=1"], "--cgroup-version 2"),
    (["--resource-limit", "core=1"], "fsize=N or no-file=N"),
    (["--netns", "/dev/null"], "cannot join"),
], ids=lambda value: value[0] if isinstance(value, list) else "")
def test_a_bad_flag_gets_one_line(vmm, args, words):
    jail = Jail(vmm, "box")
    done = subprocess.run([*map(str, jail.command), *args], text=True, capture_output=True)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and words in line
    assert os.listdir(jail.root) == ["kernel"]
