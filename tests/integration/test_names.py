"""Host and user names are looked up by the host's modules, which the sandbox must survive.

Everything runs in a mount and network namespace whose only names are those of its own files.
"""

import os
import socket
from pathlib import Path

import pytest

from harness import Process, build_dir, wait_until
from harness.api import Api
from harness.migration import await_phase, outcome, start_migration, verify

MODULES = build_dir() / "tests"


class Namespace:
    def __init__(self, vmm):
        (vmm.folder / "hosts").write_text("127.0.0.1 target.test other.test\n")
        # myhostname takes part where it is installed, as in the root of test_distributions.py.
        (vmm.folder / "nsswitch.conf").write_text("hosts: probe myhostname files\n"
                                                  "passwd: probe files\n")
        as_root = ["--map-root-user"] if os.geteuid() else []
        holder = Process(["unshare", *as_root, "--mount", "--net", "sh", "-ec", """
            mount --bind hosts /etc/hosts
            mount --bind nsswitch.conf /etc/nsswitch.conf
            [ ! -d /run/nscd ] || mount -t tmpfs none /run/nscd
            ip link set lo up
            echo ready
            exec cat"""], cwd=vmm.folder)
        vmm.adopt(holder)
        holder.expect("ready")
        self.vmm = vmm
        self.enter = ["nsenter", f"--target={holder.pid}", "--mount", "--net", "--root",
                      *(["--user", "--preserve-credentials"] if as_root else []),
                      "env", f"LD_LIBRARY_PATH={MODULES}"]

    def source(self, *args):
        vm = self.vmm.run("--memory", "8M", "--builtin", "memory,size=4M,wait=1", *args,
                          prefix=self.enter)
        vm.expect("^ready ")
        return vm

    def target(self):
        vm = self.vmm.receive("--insecure", address="tcp:127.0.0.1:0", prefix=self.enter)
        return vm, vm.address.rpartition(":")[2]


def accepts(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


@pytest.fixture
def inside(vmm):
    return Namespace(vmm)


def test_a_postcopy_connects_and_reconnects_by_name(inside):
    source, (target, port) = inside.source(), inside.target()
    client = start_migration(source, f"tcp:target.test:{port}", "--insecure", "--mode", "postcopy",
                             "--bandwidth", "2M")
    source.expect_stderr("asked for target.test")
    await_phase(source, "postcopy")
    for status in Path(f"/proc/{source.pid}/task").glob("*/status"):
        assert "\nSeccomp:\t2\n" in status.read_text()
    Api(source.api_sock).patch("/migration", address=f"tcp:other.test:{port}")
    source.expect_stderr("asked for other.test")
    assert outcome(client)["reconnects"] == 1
    assert source.wait() == 0
    verify(target)


def test_a_confined_monitor_listens_at_a_name(inside, vmm):
    path = vmm.socket_path()
    monitor = vmm.spawn("--api-sock", path, prefix=inside.enter)
    wait_until(lambda: accepts(path), what="the control socket")
    source = inside.source()
    address = Api(path).put("/migration/receive", address="tcp:target.test:0",
                            insecure=True)["address"]
    monitor.expect_stderr("asked for target.test")
    assert source.json("migrate", address, "--insecure")["status"] == "completed"
    verify(monitor)


def test_an_unknown_or_unanswered_name_costs_only_the_migration(inside):
    source, (target, port) = inside.source(), inside.target()
    done = source.control("migrate", "tcp:unknown.test:1", "--insecure", check=False)
    assert done.returncode == 1 and "cannot look up the host unknown.test" in done.stderr

    client = start_migration(source, "tcp:silent.test:1", "--insecure")
    source.expect_stderr("asked for silent.test")
    source.control("migrate", "--cancel")
    assert outcome(client)["status"] == "cancelled"

    # That lookup is still waiting, and holds up neither another nor the monitor's exit.
    source.control("migrate", f"tcp:target.test:{port}", "--insecure")
    assert source.wait() == 0
    verify(target)


@pytest.mark.parametrize("caller, hosts", [("free", ["target.test"]), ("confined", ["target.test"]),
                                           ("free", ["127.0.0.1", "target.test"])],
                         ids=["free", "confined", "recovering"])
def test_an_embedder_migrates_by_name(inside, vmm, caller, hosts):
    target, port = inside.target()
    embedder = Process([*inside.enter, MODULES / "names-embedder", caller,
                        *(f"tcp:{host}:{port}" for host in hosts)])
    vmm.adopt(embedder)
    embedder.expect("^ready ")
    embedder.send("\n")
    assert embedder.wait() == 0
    assert "asked for target.test" in embedder.stderr
    verify(target)


def test_a_user_is_looked_up_before_the_sandbox_is_on(inside, vmm):
    done = vmm("run", "--builtin", "hello", "--user", "root", prefix=inside.enter)
    assert "asked for root" in done.stderr and "hello" in done.stdout
