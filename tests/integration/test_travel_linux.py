"""Linux through forks, rollbacks and migrations with its disk."""

import itertools
import os
import random
import re

import pytest

from harness import TIMEOUT_S, linux_args
from harness.api import Api
from harness.default_guest import default_guest
from harness.devices import taps
from harness.disks import children, qemu_img
from harness.migration import outcome, start_migration
from harness.proxy import Proxy, Trap
from lab.debian import run

# Each line of input is a command. A row is acknowledged once its transaction is on the disk.
DATABASE = """
    mkdir /data; mount -t ext4 /dev/vda /data; stty -echo; echo ready
    sqlite3 -batch /data/db
"""


def ask(vm, sql):
    vm.send(f"{sql}\nselect 'end';\n")
    return vm.expect(r"(?s)(.*?)^end\n")[1]


@pytest.mark.linux
@pytest.mark.x86
@pytest.mark.timeout(3000)
@pytest.mark.parametrize("steps", [3, pytest.param(100, marks=pytest.mark.soak)])
def test_a_database_loses_no_commit(vmm, tmp_path, steps):
    def commit(vm, owner):
        """Returns with a long transaction under way, once a short one is acknowledged."""
        rows.append(f"{owner}-{len(rows)}")
        ask(vm, f"insert into log values ('{rows[-1]}');")
        vm.send("update bulk set data = randomblob(3000);\n")

    def check(vm, expected):
        ask(vm, ".shell sync; echo 3 >/proc/sys/vm/drop_caches\n.open /data/db")
        assert ask(vm, "pragma integrity_check; select * from log;").split() == ["ok", *expected]

    run("mke2fs", "-q", "-t", "ext4", tmp_path / "raw", "24M")
    qemu_img("convert", "-c", "-O", "qcow2", tmp_path / "raw", tmp_path / "base")
    folder = ["--disk-dir", tmp_path]
    vm = vmm.run(*linux_args(DATABASE, modules=["virtio_mmio", "virtio_blk"], programs=["sqlite3"]),
                 "--memory", "96M", "--disk", f"{tmp_path}/base,format=qcow2,cow", *folder)
    vm.expect("ready\n")
    vm.send("create table log (row); create table bulk as "
            "select randomblob(3000) as data from generate_series(1, 200);\n")
    rows, chance = [], random.Random(steps)
    for step in itertools.islice(itertools.cycle(["fork", "rollback", "migrate"]), steps):
        commit(vm, "all")
        before = list(rows)
        if step == "fork":
            [child] = children(vm, 1, *folder)
            commit(vm, "parent")
            assert Api(vm.api_sock).get("/job/wait")["status"] == "completed"
            check(vm, rows)
            vm.control("stop")
            vm = child
        elif step == "rollback":
            ask(vm, "")
            vm.control("checkpoint")
            commit(vm, "undone")
            vm.control("rollback")
        else:
            target = vmm.receive(*folder)
            with Proxy(vmm.socket_path(), target.address) as proxy:
                proxy.traps = [Trap("PAGES", proxy.cut, chance.randrange(10, 45))]
                report = outcome(start_migration(vm, proxy.address, "--mode", "postcopy"))
            assert report["status"] == "completed" and report["reconnects"] == 1, report
            vm = target
        check(vm, rows := before)


@pytest.mark.lab
@pytest.mark.x86
def test_each_child_is_itself_before_a_command_runs(vmm):
    def identity(name):
        return vmm("exec", name, "--wait", f"{TIMEOUT_S:g}s", "--", "sh", "-c", "hostname; cat "
                   "/etc/machine-id /sys/class/net/eth0/address; "
                   "head -c 9 /dev/urandom | base64").stdout.split()

    vmm.env["VMM_GUEST_DIR"] = str(default_guest())
    with taps(1) as [tap]:
        vmm.spawn("run", "--name", "a", "--memory", "128M", "--net", f"tap={tap}")
        vmm("exec", "a", "--wait", f"{TIMEOUT_S:g}s", "--", "sh", "-c", "echo 1 >/etc/machine-id")
        for child in vmm.json("fork", "a", "--name", "b", "--count", 2)["children"]:
            vmm.end_later(os.pidfd_open(child["pid"]))
        found = [identity(name) for name in ("a", "b-1", "b-2")]
    assert [len(set(values)) for values in zip(*found)] == [3] * 4, found
    name, machine, mac, _ = found[2]
    assert name == "b-2" and re.fullmatch("[0-9a-f]{32}", machine)
    assert mac == vmm.json("stats", name)["devices"][0]["mac"]
    vmm("exec", name, "--", "touch", "/before")
    vmm("checkpoint", name)
    vmm("exec", name, "--", "mv", "/before", "/after")
    vmm("rollback", name)
    vmm("exec", name, "--", "test", "-e", "/before", "-a", "!", "-e", "/after")


@pytest.mark.linux
@pytest.mark.x86
@pytest.mark.slow("lab")
def test_a_cow_layer_outlasts_a_reboot(vmm, tmp_path):
    (tmp_path / "base").write_bytes(b"old\n".ljust(4096, b"\0"))
    vm = vmm.run(*linux_args("head -n 1 /dev/vda; echo new >/dev/vda; sync; reboot -f",
                             modules=["virtio_mmio", "virtio_blk"]),
                 "--memory", "96M", "--disk", f"{tmp_path}/base,cow", "--on-reboot", "restart")
    vm.expect("old\n")
    vm.expect("new\n")
