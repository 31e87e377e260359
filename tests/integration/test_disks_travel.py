"""Disks in snapshots and migrations. The guest checks that disk and memory are of one instant."""

import os
from pathlib import Path

import pytest

from harness import migrate, wait_until
from harness.api import Api
from harness.disks import busy_disk_guest, carries_on, fresh_image, holds_what_was_flushed, qemu_img
from harness.migration import await_phase, make_key, outcome, start_migration
from harness.proxy import Proxy, Trap

pytestmark = pytest.mark.threads("only")
MIB = 1 << 20


@pytest.fixture
def base(vmm, tmp_path):
    vmm.env["XDG_DATA_HOME"] = str(tmp_path)
    return fresh_image(tmp_path / "base.img", 8)


def made_file(vm):
    path = Path(vm.stats()["devices"][0]["path"])
    wait_until(path.exists)
    return path


@pytest.mark.parametrize("load", ["lazy", "map", "eager"])
def test_a_snapshot_restores_again_and_again_while_the_original_runs(vmm, base, tmp_path, load):
    vm = busy_disk_guest(vmm, base)
    assert vm.json("snapshot", tmp_path / "saved", "--disks")["live"]
    found = vmm.json("inspect", tmp_path / "saved")
    assert found["format_version"] == 2 and found["verified"] and found["devices"][0]["included"]
    clones = [vmm.restore(tmp_path / "saved", "--load", load) for _ in range(2)]
    for each in (vm, *clones):
        carries_on(each)
    files = {made_file(clone) for clone in clones}
    for clone in clones:
        clone.control("stop")
    assert files == set((tmp_path / "vmm/disks").iterdir()) and len(files) == 2
    holds_what_was_flushed(files.pop().read_bytes(), 512)


def test_a_clone_that_ends_at_once_still_leaves_its_disk_whole(vmm, base, tmp_path):
    vm = vmm.run("--builtin", "idle", "--memory", "16M", "--disk", fresh_image(base, 64))
    vm.control("snapshot", tmp_path / "saved", "--disks")
    assert "would replace" in vmm("restore", tmp_path / "saved", "--disk", base, check=False).stderr
    vmm("restore", tmp_path / "saved", "--disk", tmp_path / "new", input="q")
    assert (tmp_path / "new").read_bytes() == base.read_bytes()
    assert (tmp_path / "new").stat().st_blocks * 512 < 49 * MIB


def test_a_cow_disk_always_goes_along_and_stays_temporary(vmm, base, tmp_path):
    busy_disk_guest(vmm, f"{base},cow").control("snapshot", tmp_path / "saved")
    base.unlink()
    carries_on(clone := vmm.restore(tmp_path / "saved"))
    carries_on(migrate(clone)[0])
    assert not os.listdir(tmp_path / "vmm/disks")


def test_a_diff_is_as_small_as_what_has_changed(vmm, base, tmp_path):
    chain = [tmp_path / name for name in "abcd"]
    vm = vmm.run("--memory", "512M", "--builtin", "memory,size=64K,rest=20ms", "--disk",
                 f"{fresh_image(base, 64)},id=busy")
    vm.expect("disk flushed")
    vm.control("snapshot", chain[0], "--disks")
    for before, path in zip(chain, chain[1:]):
        if path == chain[2]:
            vm = vmm.restore(before, "--disk", f"{base},cow")
        carries_on(vm, 32)
        report = vm.json("snapshot", path, "--disks", "--diff", before)
        assert 32 * 4096 <= report["bytes"] < 8 * MIB
        assert path.stat().st_size < report["bytes"] + MIB // 4
        if path == chain[1]:
            vm.control("stop")
    assert vmm.json("inspect", chain[3])["verified"]
    carries_on(vmm.restore(chain[3]), 128)


def test_a_damaged_block_is_never_served(vmm, base, tmp_path):
    vm = busy_disk_guest(vmm, f"{base},cow")
    vm.control("snapshot", saved := tmp_path / "saved")
    with saved.open("r+b") as file:
        file.seek(17 * MIB)
        file.write(b"x" * 4 * MIB)
    assert "a block of a disk fails" in vmm("inspect", saved, check=False).stderr
    clone = vmm.restore(saved)
    clone.expect("error the disk has failed a request")
    clone.expect_stderr("a block of a disk fails its checksum")


def test_memory_can_be_kept_apart_from_the_disks(vmm, base, tmp_path):
    files = [tmp_path / "saved", "--memory-file", tmp_path / "memory"]
    busy_disk_guest(vmm, base).control("snapshot", *files, "--disks", "--pause")
    assert vmm.json("inspect", *files)["verified"]
    carries_on(vmm.restore(*files))


@pytest.mark.parametrize("mode", ["auto", "postcopy", "precopy"])
def test_a_busy_disk_moves_and_moves_on(vmm, base, mode):
    key = ["--key", make_key(vmm)]
    first, report = migrate(busy_disk_guest(vmm, base), "--disks", *key, mode=mode, receive=key)
    assert 5 * MIB < report["disk_bytes"] < report["bytes"]
    carries_on(first)
    file = made_file(first)
    carries_on(second := migrate(first, "--disks", mode=mode)[0])
    assert list(file.parent.iterdir()) == [made_file(second)] and base.exists()


@pytest.mark.parametrize("layer", ["cow", "overlay={}/top"])
def test_holes_and_a_base_that_the_target_has_are_not_sent(vmm, base, tmp_path, layer):
    copy = fresh_image(tmp_path / "copy", 64)
    with copy.open("r+b") as file:
        file.seek(40 * MIB)
        file.write(b"x" * MIB)
    source = busy_disk_guest(vmm, f"{fresh_image(base, 64)},cow")
    source.control("pause")
    writes = source.stats()["devices"][0]["written_bytes"] // 4096
    target, report = migrate(source, receive=["--disk", f"{copy},{layer.format(tmp_path)}"])
    assert MIB // 2 < report["disk_bytes"] <= MIB + writes * (64 << 10)
    target.control("resume")
    carries_on(target, 2048)
    target.control("stop")
    if layer != "cow":
        qemu_img("check", tmp_path / "top")


def test_blocks_are_fetched_on_demand_through_broken_links(vmm, base):
    source, target = busy_disk_guest(vmm, base), vmm.receive()
    with Proxy(vmm.socket_path(), target.address) as proxy:
        proxy.traps = [Trap("FETCH", proxy.cut, skip) for skip in (20, 60, 100)]
        client = start_migration(source, proxy.address, "--disks", "--mode", "postcopy",
                                 "--bandwidth", "4M")
        carries_on(target, 128)
        report = outcome(client)
    assert all(trap.sprung.is_set() for trap in proxy.traps)
    # A cut that falls while the source still dials is part of the same reconnect.
    assert report["status"] == "completed" and 1 <= report["reconnects"] <= 3
    carries_on(target, 2048)


def test_a_guest_that_powers_off_in_a_postcopy_keeps_its_disk(vmm, base, tmp_path):
    source, target = busy_disk_guest(vmm, base), vmm.receive("--disk", tmp_path / "new")
    client = start_migration(source, target.address, "--disks", "--mode", "postcopy",
                             "--bandwidth", "4M")
    writes = int(target.expect(r"disk flushed=(\d+)\n")[1])
    target.send("q")
    target.expect("done")
    assert not (tmp_path / "new").exists()
    assert target.wait() == 0 and outcome(client)["status"] == "completed"
    holds_what_was_flushed((tmp_path / "new").read_bytes(), writes)


def test_a_cancelled_one_leaves_no_file_and_one_owner(vmm, base, tmp_path):
    source, target = busy_disk_guest(vmm, base), vmm.receive()
    client = start_migration(source, target.address, "--disks", "--bandwidth", "1M")
    await_phase(source, "precopy")
    assert "cannot change during" in Api(source.api_sock).refusal(
        "PATCH", "/drives/busy", {"drive_id": "busy", "path_on_host": base})
    source.control("migrate", "--cancel")
    assert outcome(client)["status"] == "cancelled" and target.wait() == 1
    assert not os.listdir(tmp_path / "vmm/disks")
    carries_on(source)


@pytest.mark.parametrize("backend", ["anon", "memfd"])
def test_an_upgrade_keeps_a_cow_layer(vmm, base, backend):
    vm = busy_disk_guest(vmm, f"{base},cow", "--memory-backend", backend)
    vmm.end_later(os.pidfd_open(vm.json("upgrade")["pid"]))
    carries_on(vm)
