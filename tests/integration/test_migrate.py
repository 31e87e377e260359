"""Migrations of the bare-metal guest: modes, transports, refusals and strangers."""

import contextlib
import os
import pty
import random
import re
import socket
import stat
import statistics
import struct
import threading
from pathlib import Path

import pytest

from harness import CHECKOUT, IN_LAB, migrate, wait_until
from harness.aging import RAM_MIB
from harness.migration import await_phase, busy_guest, make_key, outcome, start_migration, verify
from harness.proxy import Proxy, Trap, encode, xxh3

MIB = 1 << 20
LOOPBACK = "tcp:127.0.0.1:0"


def one_line(done):
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1, done.stderr
    return done.stderr


def connect(address):
    if address.startswith("unix:"):
        stream = socket.socket(socket.AF_UNIX)
        stream.connect(address.removeprefix("unix:"))
        return stream
    return socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))


@pytest.mark.slow
def test_a_large_guest_survives_ten_chained_postcopies(vmm):
    vm, faults = busy_guest(vmm, "--cpus", 2, memory="64M" if IN_LAB else "1G"), 0
    for _ in range(10):
        vm, report = migrate(vm)
        faults += report["faults"]
        assert 0 < report["downtime_ms"] < report["total_ms"] and report["reconnects"] == 0
    verify(vm)
    assert faults > 0 and vm.stats()["absent_bytes"] == 0


@pytest.mark.arm64
@pytest.mark.parametrize("transport", [
    "unix", *(pytest.param(name, marks=pytest.mark.slow("arm64")) for name in ("tcp", "tls"))])
def test_every_mode_over_every_transport(vmm, transport):
    options = {"unix": [], "tcp": ["--insecure"], "tls": ["--key", make_key(vmm)]}[transport]
    vm = busy_guest(vmm, "--cpus", 2, memory="17M", keys=",size=2M,hot=128K,rest=1ms")
    for mode in ("postcopy", "precopy", "auto"):
        vm, report = migrate(vm, *options, mode=mode, receive=options,
                             address=LOOPBACK if options else "")
        assert (report["rounds"] == 0) == (mode == "postcopy")
        assert mode != "precopy" or report["faults"] == 0
        verify(vm)


def test_ipv6_host_names_and_paths_with_spaces(vmm):
    vm = busy_guest(vmm, memory="16M")
    addresses = ["tcp:localhost:0", f"unix:{vmm.folder}/a b:c.sock"]
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        addresses.append("tcp:[::1]:0")
    for address in addresses:
        vm, _ = migrate(vm, "--insecure", receive=["--insecure"], address=address)
    verify(vm)


@pytest.mark.parametrize("mode", ["postcopy", "auto"])
@pytest.mark.threads
def test_between_backings_and_fault_modes(vmm, mode):
    vm = busy_guest(vmm, "--cpus", 3, memory="16M")
    for receive in (["--memory-backend", "memfd"], ["--faults", "exit"], ["--faults", "single"],
                    ["--memory-backend", "memfd", "--faults", "exit"], []):
        vm, report = migrate(vm, "--bandwidth", "96M", mode=mode, receive=receive)
        assert mode == "auto" or report["faults"] > 0
    verify(vm)


def test_more_vcpus_than_demand_connections(vmm):
    source, target = busy_guest(vmm, "--cpus", 66, keys=",size=4224K,wait=1"), vmm.receive()
    start_migration(source, target.address, "--mode", "postcopy", "--bandwidth", "4K")
    await_phase(target, "postcopy")
    verify(target)
    assert target.stats()["faults"] >= 66


def test_untouched_memory_is_neither_sent_nor_made_resident(vmm):
    vm = busy_guest(vmm, memory="5G", keys=",base=4G,size=8M")
    for mode in ("postcopy", "precopy"):
        vm, report = migrate(vm, mode=mode)
        assert report["done_bytes"] == report["total_bytes"] == 5 << 30
        assert vm.stats()["resident_bytes"] <= 16 * MIB
        assert mode == "precopy" or report["bytes"] < 20 * MIB
    verify(vm)


def test_a_paused_guest_arrives_paused_and_its_address_is_free_again(vmm):
    vm, address = busy_guest(vmm, memory="16M"), f"unix:{vmm.socket_path()}"
    vm.control("pause")
    for mode in ("postcopy", "precopy", "auto"):
        vm, _ = migrate(vm, mode=mode, address=address)
        assert vm.stats()["state"] == "paused"
    vm.control("resume")
    verify(vm)


def test_a_lazily_restored_guest_moves_with_the_pages_it_never_loaded(vmm):
    original = busy_guest(vmm, keys=",wait=1")
    original.control("snapshot", vmm.folder / "saved")
    for mode in ("postcopy", "precopy"):
        vm = vmm.restore(vmm.folder / "saved", "--no-prefetch")
        wait_until(lambda: vm.stats()["state"] == "running")
        assert vm.stats()["absent_bytes"] > 16 * MIB
        verify(migrate(vm, mode=mode)[0])


def test_auto_ends_by_postcopy_when_the_guest_outruns_the_link(vmm):
    vm, report = migrate(busy_guest(vmm, memory="16M"), "--bandwidth", "16M", mode="auto")
    assert report["rounds"] >= 1 and report["faults"] > 0 and report["bytes"] < 3 * 16 * MIB
    verify(vm)


@pytest.mark.soak
def test_a_precopy_that_gains_no_ground_ends_all_the_same(vmm):
    source = busy_guest(vmm, memory="16M", keys=",size=256K")
    target, report = migrate(source, "--bandwidth", "640K", mode="precopy")
    assert report["rounds"] == 30 and "--mode auto" in source.stderr
    verify(target)


@pytest.mark.parametrize("mode", ["postcopy", "auto"])
def test_hot_pages_go_first_in_a_postcopy_and_last_otherwise(vmm, mode):
    def note(frame):
        first = struct.unpack_from("<Q", frame.body)[0]
        if frame.pages and first >= 32 * MIB // frame.connection.page_bytes:
            sizes.append(len(frame.pages))
        return True

    source = busy_guest(vmm, "--aging", "300ms", memory="48M",
                        keys=f",base={RAM_MIB + 32}M,hot=1M")
    wait_until(lambda: MIB / 2 < (source.stats()["working_set_bytes"] or 0) < 2 * MIB)
    target, sizes = vmm.receive(), []
    traps = [Trap("PAGES", note, skip) for skip in range(200)]
    # By then aging is suspended, so the heat stays; and a paused guest takes no faults.
    traps.append(Trap("OFFER", lambda _: bool(source.control("pause"))))
    with Proxy(vmm.socket_path(), target.address, *traps) as proxy:
        source.control("migrate", proxy.address, "--mode", mode, "--bandwidth", "128M")
    hot_first = sizes if mode == "postcopy" else sizes[::-1]
    assert statistics.median(hot_first[:7]) < MIB / 2 < statistics.median(hot_first[-7:])
    target.control("resume")
    verify(target)


def test_the_bandwidth_is_kept_and_killing_the_client_does_no_harm(vmm):
    source, target = busy_guest(vmm, memory="16M", keys=",wait=1"), vmm.receive()
    client = start_migration(source, target.address, "--mode", "postcopy", "--bandwidth", "14M")
    await_phase(source, "postcopy")
    client.kill()
    assert source.wait() == 0
    assert target.json("stats")["state"] == "running"
    _, report = migrate(target, "--bandwidth", "28M")
    assert report["total_ms"] > 400


def test_a_terminal_shows_a_progress_bar(vmm):
    source, target = busy_guest(vmm, memory="16M"), vmm.receive()
    ours, theirs = pty.openpty()
    done = source.control("migrate", target.address, "--bandwidth", "32M", stderr=theirs)
    os.close(theirs)
    assert re.search(rb"copy +\[#* *\] +\d+% of 16", os.read(ours, 4096))
    os.close(ours)
    assert "of downtime" in done.stdout


def test_cancelling_under_heavy_dirtying_leaves_the_source_its_guest_and_its_disk(vmm):
    disk = vmm.folder / "disk"
    disk.write_bytes(bytes(MIB))
    source, target = busy_guest(vmm, "--disk", disk), vmm.receive("--disk", disk)
    client = start_migration(source, target.address, "--mode", "precopy", "--bandwidth", "8M")
    await_phase(source, "precopy")
    assert "in progress" in one_line(source.control("migrate", target.address, check=False))
    source.control("migrate", "--cancel")
    assert outcome(client)["status"] == "cancelled"
    assert target.wait() == 1 and "cancelled" in target.stderr
    assert "use" in one_line(vmm("run", "--builtin", "hello", "--disk", disk, check=False))
    verify(migrate(source, receive=["--disk", disk])[0])


def test_a_guest_that_powers_off_in_postcopy_ends_both_sides_cleanly(vmm):
    source, target = busy_guest(vmm, keys=",wait=1"), vmm.receive()
    client = start_migration(source, target.address, "--mode", "postcopy", "--bandwidth", "64K")
    await_phase(target, "postcopy")
    target.send("q")
    assert target.wait() == 0 and outcome(client)["status"] == "completed" and source.wait() == 0


def test_split_huge_pages_are_mended(vmm):
    def huge_bytes(vm):
        rollup = Path(f"/proc/{vm.pid}/smaps_rollup").read_text()
        return int(re.search(r"AnonHugePages: +(\d+)", rollup)[1]) << 10

    source = busy_guest(vmm)
    if huge_bytes(source) < 30 * MIB:
        pytest.skip("this host has no transparent huge pages to spare")
    target, report = migrate(source, "--bandwidth", "64M")
    assert report["faults"] > 0
    wait_until(lambda: huge_bytes(target) >= 28 * MIB)


# ---- Keys and strangers ----

@pytest.mark.no_kvm
def test_keygen_makes_private_keys_and_overwrites_nothing(vmm):
    key = make_key(vmm)
    text = key.read_text()
    assert re.fullmatch(r"[0-9a-f]{64}\n", text) and stat.S_IMODE(key.stat().st_mode) == 0o600
    assert make_key(vmm, "other").read_text() != text
    assert "exists" in one_line(vmm("keygen", key, check=False)) and key.read_text() == text


def test_a_key_with_a_byte_order_mark_and_crlf_is_the_same_key(vmm):
    (vmm.folder / "plain").write_text(bytes(range(32)).hex())
    vm, _ = migrate(busy_guest(vmm, memory="16M"), "--key", vmm.folder / "plain",
                    receive=["--key", CHECKOUT / "tests/fixtures/bom-crlf.key"])
    verify(vm)


@pytest.mark.parametrize("text", ["", "ab" * 31, "ab" * 33, "ab" * 32 + " x", "zz" * 32, None])
def test_a_bad_key_file_is_named(vmm, text):
    path = vmm.folder / "key"
    if text is not None:
        path.write_text(text)
    assert str(path) in one_line(vmm("receive", LOOPBACK, "--key", path, check=False))


def test_with_a_key_nothing_crosses_in_the_clear(vmm):
    options = ["--key", make_key(vmm)]
    source, target = busy_guest(vmm, memory="16M"), vmm.receive(*options)
    with Proxy(vmm.socket_path(), target.address) as proxy:
        source.control("migrate", proxy.address, *options)
    assert set(proxy.seen) == {"TLS"}


def test_strangers_get_nothing_and_neither_end_nor_stall_the_listener(vmm):
    key = make_key(vmm)
    source, target = busy_guest(vmm, memory="16M"), vmm.receive("--key", key, address=LOOPBACK)
    for options in (["--insecure"], ["--key", make_key(vmm, "other")]):
        assert "key" in one_line(source.control("migrate", target.address, *options, check=False))
    with contextlib.ExitStack() as stack:
        for data in (b"GET / HTTP/1.1\r\n\r\n", random.Random(1).randbytes(40000)):
            with connect(target.address) as stranger, contextlib.suppress(ConnectionError):
                stranger.sendall(data)
                assert stranger.recv(100) == b""
        for number in range(100):
            stack.enter_context(connect(target.address)).sendall(b"\x16\x03\x01"[:number % 4])
        source.control("migrate", target.address, "--key", key)
    verify(target)


def test_another_migration_cannot_join(vmm):
    source, other, target = busy_guest(vmm), busy_guest(vmm, memory="16M"), vmm.receive()
    client = start_migration(source, target.address, "--mode", "postcopy", "--bandwidth", "4K")
    await_phase(target, "postcopy")
    assert "another migration" in one_line(other.control("migrate", target.address, check=False))
    for role in (1, 2):
        with connect(target.address) as joiner:
            joiner.sendall(encode("HELLO", struct.pack(
                "<IQI16s5I2Q", 1, 0, os.sysconf("SC_PAGESIZE"), bytes(16), 0, role, *[0] * 5), 0))
            assert b"another migration" in joiner.recv(1000)
    verify(other)
    assert client.running


@pytest.mark.parametrize("greeting, words", [(b"SSH-2.0-x\r\n", "does not speak vmm"),
                                             (b"", "silent for 200 ms"), (None, "closed")])
def test_a_peer_that_is_not_vmm(vmm, greeting, words):
    def serve():
        with server.accept()[0] as stream:
            stream.recv(1000)
            if greeting is not None:
                stream.sendall(greeting)
                with contextlib.suppress(ConnectionError):
                    stream.recv(1000)

    source, path = busy_guest(vmm, memory="16M"), vmm.socket_path()
    timeout = "200ms" if greeting == b"" else "1m"
    with socket.create_server(str(path), family=socket.AF_UNIX) as server:
        threading.Thread(target=serve, daemon=True).start()
        assert words in one_line(source.control("migrate", f"unix:{path}", "--link-timeout",
                                                timeout, check=False))
    assert "cannot connect" in one_line(source.control("migrate", f"unix:{path}", check=False))
    verify(migrate(source, address=f"unix:{path}")[0])


@pytest.mark.parametrize("address", ["tcp:127.0.0.1", "tcp:127.0.0.1:65536", "tcp:::1:5", "unix:",
                                     "tcp::5", "tcp:127.0.0.1:-1", "unix:" + "x" * 300])
def test_a_bad_address_is_refused(vmm, address):
    done = vmm("receive", address, "--insecure", check=False)
    assert done.returncode in (1, 2) and re.search("address|ADDRESS", done.stderr)


def test_an_address_in_use_is_refused(vmm):
    for address in ("", LOOPBACK):
        target = vmm.receive("--insecure", address=address)
        assert "in use" in one_line(vmm("receive", target.address, "--insecure", check=False))
        assert target.running


# ---- Checks before the commit point ----

def edit_section(kind, edit):
    """A harm that changes one section of the shape in an OFFER, as another host's would differ."""
    def harm(frame):
        body = bytearray(frame.body)
        start = body.index(kind)
        end = start + 16 + struct.unpack_from("<I", body, start + 12)[0]
        section = edit(bytes(body[start:end]))
        body[start:end + 8] = section + struct.pack("<Q", xxh3(section))
        return frame.rewrite(bytes(body))
    return harm


def all_features(section):
    entries = [list(entry) for entry in struct.iter_unpack("<7I", section[24:])]
    for entry in entries:
        entry[4] |= 0xffffffff if entry[:2] == [7, 0] else 0
    return section[:24] + b"".join(struct.pack("<7I", *entry) for entry in entries)


def assert_refused(source, target, address, words):
    assert re.search(words, one_line(source.control("migrate", address, check=False)))
    target.expect_stderr(words)
    verify(source)


@pytest.mark.parametrize("step, harm, words", [
    ("HELLO", lambda frame: frame.rewrite(b"\x09" + frame.body[1:]), "version 9 .* version 1"),
    ("HELLO", lambda frame: frame.rewrite(frame.body[:12] + struct.pack("<I", 65536)
                                          + frame.body[16:]), "page size is 64 KiB"),
    ("OFFER", lambda frame: frame.rewrite(frame.body.replace(b"VMMSTATE\1", b"VMMSTATE\7")),
     "format version 7"),
    ("OFFER", edit_section(b"MACH", lambda data: data[:20] + b"zz" + data[22:]),
     "architecture is zz"),
    pytest.param("OFFER", edit_section(b"CPUM", all_features), "CPU feature",
                 marks=pytest.mark.x86),
    pytest.param("OFFER", edit_section(b"CPUM", lambda data: data[:16] + b"\xff" * 4 + data[20:]),
                 "TSC frequency", marks=pytest.mark.x86),
], ids=["protocol", "page_size", "state_version", "architecture", "cpu", "tsc"])
def test_a_difference_between_the_hosts_is_named_on_both_sides(vmm, step, harm, words):
    source, target = busy_guest(vmm, memory="16M"), vmm.receive()
    with Proxy(vmm.socket_path(), target.address, Trap(step, harm)) as proxy:
        assert_refused(source, target, proxy.address, words)


def test_a_missing_disk_is_named_on_both_sides(vmm):
    (vmm.folder / "disk").write_bytes(bytes(MIB))
    source = busy_guest(vmm, "--disk", f"{vmm.folder}/disk,id=scratch", memory="16M")
    target = vmm.receive()
    assert_refused(source, target, target.address, "scratch")
    assert target.wait() == 1


@pytest.mark.lab
def test_a_memory_limit_is_held_against_what_the_guest_uses(vmm):
    source = busy_guest(vmm, memory="256M", keys=",size=24M,wait=1")
    target = vmm.receive("--memory-limit", "32M")
    assert_refused(source, target, target.address, "memory limit is 32 MiB")
    verify(migrate(source, receive=["--memory-limit", "96M"])[0])


@pytest.mark.lab
def test_to_and_from_hugetlb(vmm):
    pool = Path("/proc/sys/vm/nr_hugepages")
    before = pool.read_text()
    pool.write_text("24")
    try:
        vm = busy_guest(vmm, memory="16M", keys=",hot=2M")
        for mode in ("postcopy", "auto"):
            vm, _ = migrate(vm, "--bandwidth", "16M", mode=mode,
                            receive=["--memory-backend", "hugetlb"])
        verify(migrate(vm)[0])
    finally:
        pool.write_text(before)
