"""Landlock and the porter: a monitor that has been taken over gets only its own VM's files."""

import socket

import pytest

from harness import TIMEOUT_S, build_dir
from harness.api import Api
from harness.devices import blank_disk

pytestmark = pytest.mark.threads


def take_over(vmm, *flags):
    """Returns the VM, and a function that says whether the kernel and the porter allow a thing."""
    orders, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    orders.settimeout(TIMEOUT_S)
    env = dict(vmm.env, LD_PRELOAD=str(build_dir() / "tests/libintruder.so"),
               INTRUDER_FD=str(theirs.fileno()))
    with theirs:
        vm = vmm.run("--builtin", "idle", "--memory", "32M", *flags, env=env,
                     pass_fds=[theirs.fileno()])
    vm.expect("ready")

    def attempt(verb, path):
        orders.send(f"{verb} {path}".encode())
        return orders.recv(2).decode()

    return vm, attempt


def test_a_monitor_has_only_its_own_files(vmm, tmp_path):
    disk, base, other = (blank_disk(tmp_path / name, 1) for name in ("disk", "base", "other"))
    (tmp_path / "disks").mkdir()
    neighbours = blank_disk(tmp_path / "disks/theirs.raw", 1)
    vm, attempt = take_over(vmm, "--disk", disk, "--disk", f"{base},cow",
                            "--disk-dir", tmp_path / "disks")

    assert attempt("write", disk) == attempt("read", base) == "ny"
    assert attempt("create", tmp_path / "disks/new") == "ny"
    for verb, path in (("write", base), ("read", other), ("reopen", other), ("remove", other),
                       ("create", tmp_path / "new"), ("read", neighbours), ("remove", neighbours),
                       ("read", tmp_path / "disks/.."), ("borrow", other)):
        assert attempt(verb, path) == "nn", (verb, path)

    # A command lends what it names, and its connection lends nothing more.
    vm.control("snapshot", tmp_path / "snapshot")
    waiter = vmm.spawn("wait", vm.api_sock)
    vm.stats()
    assert attempt("read", tmp_path / "snapshot") == "ny"
    assert attempt("borrow", other) == attempt("read", other) == "nn" and waiter.running


def test_a_caller_that_only_sends_paths_is_taken_at_the_monitors_word(vmm, tmp_path):
    other = blank_disk(tmp_path / "other", 1)
    vm, attempt = take_over(vmm)
    assert Api(vm.api_sock).put("/snapshot", path=str(tmp_path / "snapshot"))
    vmm("inspect", tmp_path / "snapshot")
    assert attempt("read", other) == "nn"

    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect(str(vm.api_sock))
        caller.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
        assert caller.recv(12) == b"HTTP/1.1 200"
        assert attempt("borrow", other) == "ny"


def test_without_the_sandbox_the_same_intruder_has_everything(vmm, tmp_path):
    assert take_over(vmm, "--no-sandbox")[1]("read", blank_disk(tmp_path / "other", 1)) == "yn"
