"""Files that are not sound snapshots, and snapshots that cannot be finished."""

import ctypes
import gzip
import os
import random
import resource
import shutil
import signal
import struct
import subprocess
import sys

import pytest

from harness import CHECKOUT, Process, Vmm, wait_until
from harness.aging import stats
from harness.api import connect
from harness.snapshots import (LOADS, MEMORY_OFFSET, MIB, PAGE_BYTES, SnapshotFile, ask,
                               differing_pages, flip_bit, sections, start_workload, stopped_midway,
                               waiting_faults)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    with Vmm() as vmm:
        vm = start_workload(vmm, "size=2M,hot=256K,wait=1", memory="8M")
        vm.control("snapshot", folder / "base")
        ask(vm, "p")
        vm.control("snapshot", folder / "diff", "--diff", folder / "base")
    return folder


@pytest.fixture
def base(originals, tmp_path):
    return shutil.copy(originals / "base", tmp_path / "base")


@pytest.fixture
def diff(originals, base):
    return shutil.copy(originals / "diff", base.with_name("diff"))


def refusal(vmm, *args):
    """The one line with which a command fails, before any guest has run."""
    done = vmm(*args, check=False)
    assert (done.returncode, done.stdout) == (1, ""), done
    assert done.stderr.count("\n") == 1, done
    return done.stderr


def assert_refused(vmm, path, *words):
    for verb in ("inspect", "restore"):
        said = refusal(vmm, verb, path)
        assert all(word in said.replace(str(path.parent), "") for word in words), said


def xxh3(data):
    function = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    function.restype = ctypes.c_uint64
    return struct.pack("<Q", function(bytes(data), ctypes.c_size_t(len(data))))


def encode(parts, newer=""):
    encoded = struct.pack("<8sII", b"VMMSTATE", 1, len(parts))
    for kind, payload in parts:
        section = struct.pack("<4sIII", kind.encode(), 0, 99 if kind == newer else 1,
                              len(payload)) + payload
        encoded += section + xxh3(section)
    return encoded


def reseal(path, version=1, **changed):
    """Replaces sections of the metadata, and makes the checksums right again."""
    file = SnapshotFile(path)
    metadata = encode((file.metadata | changed).items())
    fields = struct.pack("<IIQQ", version, 0, file.metadata_offset, len(metadata)) + xxh3(metadata)
    with path.open("r+b") as raw:
        raw.write(b"VMMSNAP\n" + fields + xxh3(fields))
        raw.seek(file.metadata_offset)
        raw.write(metadata)
        raw.truncate()


def test_a_truncated_snapshot_is_called_so(vmm, base):
    packed = base.with_name("packed")
    packed.write_bytes(gzip.compress(base.read_bytes(), 1)[:-9000])
    assert_refused(vmm, packed, "packed", "truncated")
    for size in (base.stat().st_size - 1, 4 * MIB, MEMORY_OFFSET, 48, 47, 3, 0):
        os.truncate(base, size)
        assert_refused(vmm, base, "base", "truncated")


@pytest.mark.parametrize("contents,words", [
    (b"QEVM\0\0\0\3" + bytes(100), "QEMU"),
    (b"\x28\xb5\x2f\xfd" + bytes(100), "zstd"),
    (b"\xef\xbb\xbfsome text\r\n", ""),
    (gzip.compress(b"x" * MIB), ""),
    (bytes(MIB), ""),
], ids=["qemu", "zstd", "text", "gzip", "zeros"])
def test_a_foreign_file_is_called_so(vmm, tmp_path, contents, words):
    (tmp_path / "file").write_bytes(contents)
    assert_refused(vmm, tmp_path / "file", "not a vmm snapshot", words)


def test_what_is_no_file_is_neither_read_nor_replaced(vmm, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "folder").mkdir()
    vm = start_workload(vmm, "size=1M,wait=1")
    vm.wait_ready()
    for name, words in (("fifo", "not a regular file"), ("folder", "not a regular file"),
                        ("no/such", "No such file")):
        assert_refused(vmm, tmp_path / name, os.path.basename(name), words)
        assert words in refusal(vmm, "snapshot", vm.api_sock, tmp_path / name)
    assert (tmp_path / "fifo").is_fifo()


def test_the_vms_own_disk_is_never_replaced(vmm, tmp_path):
    disk, link = tmp_path / "disk", tmp_path / "link"
    disk.write_bytes(b"data" * 1024)
    link.symlink_to(disk)
    vm = start_workload(vmm, "size=1M,wait=1", "--disk", disk)
    vm.wait_ready()
    for args in ([disk], [link], [tmp_path / "state", "--memory-file", disk]):
        assert "one of the VM's disks" in refusal(vmm, "snapshot", vm.api_sock, *args)
    assert disk.read_bytes() == b"data" * 1024


def test_a_newer_snapshot_asks_for_a_newer_vmm(vmm, base):
    state = list(sections(SnapshotFile(base).metadata["STAT"]))
    reseal(base)
    vmm("inspect", base)
    reseal(base, version=3)
    assert_refused(vmm, base, "version is 3", "newer vmm")
    reseal(base, STAT=encode(state, newer="GNID"))
    assert "GNID/0 has version 99" in refusal(vmm, "restore", base)
    reseal(base, STAT=encode([*state, ("NEWS", b"")]))
    assert "NEWS/0 is unknown; use a newer vmm" in refusal(vmm, "restore", base)


def test_another_architecture_is_described_but_refused_by_name(vmm, base):
    shape = dict(sections(SnapshotFile(base).metadata["SHAP"]))
    arch = vmm.json("inspect", base)["arch"]
    other = "sparc64"[:len(arch)]
    shape["MACH"] = shape["MACH"].replace(arch.encode(), other.encode())
    reseal(base, SHAP=encode(shape.items()))
    assert vmm.json("inspect", base)["arch"] == other
    assert f"architecture is {other}, and this host's is {arch}" in refusal(vmm, "restore", base)


def test_inspect_finds_a_flipped_bit_anywhere(vmm, base, diff):
    choose = random.Random(1)
    for path in (base, diff):
        file = SnapshotFile(path)
        edges = [0, 8, 16, 48, MEMORY_OFFSET, (MEMORY_OFFSET + file.table_offset) // 2,
                 file.table_offset, file.metadata_offset, path.stat().st_size]
        for start, end in zip(edges, edges[1:]):
            for offset in (start, choose.randrange(start, end), end - 1):
                flip_bit(path, offset)
                said = refusal(vmm, "inspect", diff)
                assert "damaged" in said and str(path) in said, (offset, said)
                flip_bit(path, offset)
    vmm("inspect", diff)


@pytest.mark.parametrize("part", ["page", "table", "state"])
@pytest.mark.parametrize("load", ["lazy", "eager"])
def test_damage_never_reaches_the_guest(vmm, base, diff, load, part):
    file, changed = SnapshotFile(base), SnapshotFile(diff).table
    page = next(page for page in range(3 * MIB // PAGE_BYTES, file.pages) if not changed[page])
    flip_bit(base, {"page": MEMORY_OFFSET + page * PAGE_BYTES,
                    "table": file.table_offset + page * 8,
                    "state": base.stat().st_size - 500}[part])
    done = vmm("restore", diff, "--load", load, input="vq", check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"{base}: damaged" in done.stderr


@pytest.mark.parametrize("load", ["lazy", "map"])
def test_a_file_that_is_cut_short_while_in_use_ends_the_guest(vmm, base, load):
    clone = vmm.restore(base, "--load", load)
    ask(clone, "c")
    os.truncate(base, MEMORY_OFFSET + 3 * MIB)
    clone.send("v")
    assert clone.wait() == 1
    assert "truncated" in clone.stderr and "bad gpa" not in clone.stdout


@pytest.mark.arm64
def test_an_outside_handler_that_dies_ends_the_guest(vmm, tmp_path):
    state, memory, socket = tmp_path / "state", tmp_path / "memory", vmm.socket_path()
    with start_workload(vmm, "size=2M,wait=1", memory="8M") as vm:
        vm.control("snapshot", state, "--memory-file", memory)
    handler = Process([sys.executable, "-I", CHECKOUT / "tests/harness/page_handler.py", socket,
                       memory])
    vmm.adopt(handler)
    handler.expect("listening")
    clone = vmm.restore(state, "--uffd-socket", socket)
    ask(clone, "c")
    handler.kill(signal.SIGSTOP)
    os.waitid(os.P_PID, handler.pid, os.WSTOPPED)
    clone.send("v")
    wait_until(lambda: waiting_faults(handler.pid), what="the guest to wait for a page")
    handler.kill()
    assert clone.wait() == 1
    assert "handler has exited" in clone.stderr and "bad gpa" not in clone.stdout


@pytest.mark.soak
def test_the_longest_chain_restores_and_cannot_grow(vmm, base):
    vm, latest = vmm.restore(base), base
    for number in range(255):
        ask(vm, "p")
        vm.control("snapshot", base.with_name(str(number)), "--diff", latest)
        latest = base.with_name(str(number))
    assert "at most 256" in refusal(vmm, "snapshot", vm.api_sock, base.with_name("more"),
                                    "--diff", latest)
    for load in LOADS:
        ask(vmm.restore(latest, "--load", load), "v")


def test_a_wrong_or_missing_base_is_refused(vmm, base, diff):
    vm = vmm.restore(diff)
    ask(vm, "c")
    vm.wait_ready()
    for path in (base, diff):
        assert "as a base" in refusal(vmm, "snapshot", vm.api_sock, path, "--diff", diff)
    larger = start_workload(vmm, "size=1M,wait=1")
    larger.wait_ready()
    assert "wrong base" in refusal(vmm, "snapshot", larger.api_sock, base.with_name("new"),
                                   "--diff", base)
    vm.control("snapshot", base)
    assert_refused(vmm, diff, "wrong base")
    base.unlink()
    assert_refused(vmm, diff, "needs its base", "No such file")


def test_a_failed_write_loses_no_change_and_no_snapshot(vmm, tmp_path):
    """The limits stop it at once, and at the very end of its pages."""
    chain = [tmp_path / name for name in ("base", "one", "two")]
    vm = start_workload(vmm, "size=4M,hot=1M,wait=1", memory="8M")
    vm.control("snapshot", chain[0])
    vm.control("snapshot", chain[1], "--diff", chain[0])
    shutil.copy(chain[1], chain[2])
    before = chain[2].read_bytes()
    ask(vm, "p")
    unlimited = resource.prlimit(vm.pid, resource.RLIMIT_FSIZE)
    for args, stored in (([], 8 * MIB), (["--diff", chain[1]], MIB),
                         (["--diff", chain[1], "--pause"], MIB)):
        for limit in (MIB // 4, MEMORY_OFFSET + stored + 100):
            resource.prlimit(vm.pid, resource.RLIMIT_FSIZE, (limit, unlimited[1]))
            assert "too large" in refusal(vmm, "snapshot", vm.api_sock, chain[2], *args)
            assert stats(vm)["state"] == "running"
    resource.prlimit(vm.pid, resource.RLIMIT_FSIZE, unlimited)
    assert sorted(tmp_path.iterdir()) == chain and chain[2].read_bytes() == before

    vm.control("pause")
    vm.control("snapshot", chain[2], "--diff", chain[1])
    vm.control("snapshot", tmp_path / "full")
    assert differing_pages(tmp_path / "full", chain) == []


@pytest.mark.lab
def test_a_disk_that_fills_up_midway_and_one_that_is_read_only(vmm, tmp_path):
    def remount(options):
        subprocess.run(["mount", "-o", f"remount,{options}", tmp_path], check=True)

    chain = [tmp_path / name for name in ("base", "one", "two")]
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=7M", "small", tmp_path], check=True)
    try:
        with start_workload(vmm, "size=4M,wait=1", memory="8M") as vm:
            vm.control("snapshot", chain[0])
            vm.control("snapshot", chain[1], "--diff", chain[0])
            ask(vm, "p")
            for args in ([chain[0]], [chain[2], "--diff", chain[1]]):
                assert "No space left" in refusal(vmm, "snapshot", vm.api_sock, *args)
            assert sorted(tmp_path.iterdir()) == chain[:2]
            remount("size=16M")
            vm.control("snapshot", chain[2], "--diff", chain[1])
        remount("ro")
        with vmm.restore(chain[2]) as clone:
            ask(clone, "v")
            assert clone.stderr == ""
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_a_monitor_that_ends_midway_leaves_a_whole_snapshot(vmm, base, ending):
    vm = start_workload(vmm, "size=12M,touch=line,rest=10ms", memory="16M")
    vm.wait_ready()
    old = vmm.json("inspect", base)
    with connect(vm.api_sock) as control:
        with stopped_midway(vm, base.parent, MIB) as advance:
            client = vmm.spawn("snapshot", vm.api_sock, base)
            assert advance() < 12 * MIB
            if ending == "kill":
                vm.kill()
            else:
                control.sendall(b"PUT /vm/stop HTTP/1.0\r\nContent-Length: 2\r\n\r\n{}")
        assert vm.wait() == (-signal.SIGKILL if ending == "kill" else 0)
    succeeded = client.wait() == 0
    now = vmm.json("inspect", base)
    assert now["verified"] and not (succeeded and now == old)
    assert ending == "stop" or (now == old and not succeeded)
    for load in LOADS:
        with vmm.restore(base, "--load", load) as clone:
            ask(clone, "v")


def test_options_that_cannot_work_are_refused(vmm, base):
    assert "memfd memory cannot be a mapped snapshot" in refusal(vmm, "restore", base, "--load",
                                                                 "map", "--memory-backend", "memfd")
    assert "cannot use exit mode" in refusal(vmm, "restore", base, "--load", "map",
                                             "--faults", "exit")
    assert "not the memory of" in refusal(vmm, "restore", base, "--memory-file", base)
