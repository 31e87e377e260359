"""Snapshots in stores: parking, restoring, sharing, collecting, and a store that misbehaves."""

import io
import os
import random
import re
import signal
import tarfile
import threading
from pathlib import Path

import pytest

from harness import CHECKOUT, TIMEOUT_S, Vmm, build_dir, migrate, wait_until
from harness.aging import ask, run_workload
from harness.disks import WORKLOAD, busy_disk_guest, carries_on, fresh_image
from harness.migration import make_key, verify
from harness.network import private_network
from harness.placement import needs
from harness.s3 import FAULTS
from harness.servers import conda_programs, rclone, start_s3
from harness.snapshots import X86_LAB
from harness.vm import threads_vmm
from runner.build import TSAN_DIR, build_for_labs, build_tsan

MIB = 1 << 20
BUCKET = "s3://bucket/a fleet&co"
threads_only = pytest.mark.threads("only")


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    if request.param == "folder":
        return f"store:{tmp_path}/new store"
    request.getfixturevalue("s3")
    return BUCKET


def still_guest(vmm, *args, size=8, keys=""):
    return run_workload(vmm, *args, size=size, hot=1, keys=",wait=1" + keys)


def names(vmm, store, *flags):
    return [each["name"] for each in vmm.json("store", "list", store, *flags)["snapshots"]]


def failure(vmm, *args, **options):
    done = vmm(*args, check=False, **options)
    assert done.returncode == 1 and done.stderr.count("\n") == 1, done
    return done.stderr


def helper_of(process):
    def find():
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        return [int(pid) for pid in children
                if Path(f"/proc/{pid}/comm").read_text() == "vmm-store\n"]

    return wait_until(find)[0]


def gate(s3, matches):
    """Holds requests up. Returns events for the first one's coming, and for letting them all go."""
    reached, opened = threading.Event(), threading.Event()

    def meddle(request):
        if matches(request):
            reached.set()
            opened.wait(TIMEOUT_S)

    s3.meddle = meddle
    return reached, opened


@pytest.mark.threads
@pytest.mark.arm64
@pytest.mark.slow("arm64")
def test_a_parked_guest_wakes_and_parking_again_sends_only_what_changed(vmm, tmp_path):
    place = f"store:{tmp_path}/é <vm>"
    vm = still_guest(vmm, size=16)
    waiter = vmm.spawn("wait", vm.api_sock)
    first = vm.json("park", place)
    assert first["status"] == "completed" and 16 * MIB < first["bytes"] < 17 * MIB
    assert (vm.wait(), waiter.wait(), waiter.stdout) == (0, 0, "parked\n")

    vm = vmm.restore(place)
    ask(vm, "p")
    assert MIB / 2 < vm.json("park", place)["bytes"] < MIB * 3 / 4
    assert vmm.json("store", "gc", f"store:{tmp_path}")["objects"] > 0
    for load in ("lazy", "eager"):
        verify(vmm.restore(place, "--load", load))
    assert names(vmm, f"store:{tmp_path}") == ["é <vm>"]


@threads_only
@pytest.mark.parametrize("layer", ["", ",cow"])
def test_memory_and_a_busy_disk_are_of_one_instant(vmm, store, tmp_path, layer):
    vm = busy_disk_guest(vmm, f"{fresh_image(tmp_path / 'disk', 8)}{layer}")
    assert vm.json("snapshot", f"{store}/live", "--disks")["live"]
    carries_on(vm)
    vm.control("stop")
    for _ in range(2):
        carries_on(vm := vmm.restore(f"{store}/live", "--no-prefetch"), 64)
        vm.control("park", f"{store}/live")
        vmm("store", "gc", store)
    assert not list(vmm.folder.glob("data/vmm/disks/*"))
    carries_on(migrate(vmm.restore(f"{store}/live"), "--disks")[0])
    vmm("store", "verify", store)


@threads_only
def test_equal_pages_are_stored_once_and_go_with_their_last_snapshot(vmm, s3):
    def stored():
        return sum(len(s3.objects[key][0]) for key in s3.keys("packs")) // MIB

    for number in range(5):
        still_guest(vmm).control("park", f"{BUCKET}/twin{number}")
    still_guest(vmm, keys=",seed=1").control("park", f"{BUCKET}/other")
    assert stored() == 16 and len(names(vmm, BUCKET)) == 6

    reader = vmm.restore(f"{BUCKET}/other", "--no-prefetch")
    reader.stats()
    for name in ("twin0", "twin1", "twin2", "twin3", "other"):
        vmm("store", "rm", f"{BUCKET}/{name}")
    vmm("store", "gc", BUCKET)
    assert stored() == 16 and names(vmm, BUCKET) == ["twin4"]
    verify(reader)
    reader.control("stop")
    wait_until(lambda: not s3.keys("pins"))
    vmm("store", "gc", BUCKET)
    assert stored() == 8
    verify(vmm.restore(f"{BUCKET}/twin4"))
    assert "no snapshot 'other'" in failure(vmm, "restore", f"{BUCKET}/other")


@threads_only
def test_a_collection_waits_for_a_writer_that_counts_on_garbage(vmm, s3):
    still_guest(vmm).control("park", f"{BUCKET}/old")
    vmm("store", "rm", f"{BUCKET}/old")
    reached, opened = gate(s3,
                           lambda request: request.method == "PUT" and "manifests/" in request.key)
    writer = vmm.spawn("park", still_guest(vmm).api_sock, f"{BUCKET}/new")
    assert reached.wait(TIMEOUT_S)
    collection = vmm.spawn("store", "gc", BUCKET)
    start = len(s3.log)
    wait_until(lambda: sum(each.key.endswith("pins/") for each in s3.log[start:]) > 6)
    assert collection.running
    opened.set()
    assert writer.wait() == collection.wait() == 0
    verify(vmm.restore(f"{BUCKET}/new"))


@threads_only
def test_a_writer_that_was_taken_for_dead_cannot_commit(vmm, s3):
    vm = still_guest(vmm)
    reached, opened = gate(s3, lambda request: request.method == "PUT" and "heads/" in request.key
                           and request.client == "late")
    writer = vmm.spawn("park", vm.api_sock, f"{BUCKET}/vm",
                       env=vmm.env | {"AWS_ACCESS_KEY_ID": "late"})
    assert reached.wait(TIMEOUT_S)
    os.kill(helper := helper_of(writer), signal.SIGSTOP)
    s3.skew_s = 3600
    vmm("store", "gc", BUCKET)
    assert not s3.keys("packs")
    opened.set()
    os.kill(helper, signal.SIGCONT)
    assert writer.wait() == 1 and "taken it for dead" in writer.stderr
    assert names(vmm, BUCKET) == []
    verify(vm)


@threads_only
def test_an_outage_makes_the_guest_wait_and_says_so(vmm, s3):
    still_guest(vmm).control("park", f"{BUCKET}/vm")
    vm = vmm.restore(f"{BUCKET}/vm", "--no-prefetch")
    vm.stats()
    s3.meddle = lambda _: "503"
    vm.send("v")
    vm.expect_stderr("the guest is waiting for the store: .* 503")
    assert "verify" not in vm.stdout
    s3.meddle = lambda _: None
    vm.expect("verify .* bad=0 ")

    # Nor does it keep a VM from being stopped.
    vm = vmm.restore(f"{BUCKET}/vm", "--no-prefetch", env=vmm.env | {"VMM_STORE_CACHE_SIZE": "0M"})
    vm.stats()
    s3.meddle = lambda _: "cut"
    vm.send("v")
    vm.expect_stderr("waiting for the store")
    vm.control("stop")
    assert vm.wait() == 0


@threads_only
def test_the_working_set_comes_first_and_the_cache_is_shared_and_bounded(vmm, s3):
    def fetches(*flags):
        start = len(s3.log)
        ask(vm := vmm.restore(f"{BUCKET}/vm", *flags), "p")
        count = sum("packs/" in each.key for each in s3.log[start:])
        wait_until(lambda: s3.keys("records"))
        vm.control("stop")
        return count

    def cached():
        return sum(path.stat().st_blocks * 512 for path in vmm.folder.glob("cache/vmm/store/*"))

    still_guest(vmm, size=64).control("park", f"{BUCKET}/vm")
    assert fetches() > 0
    vmm.restore(f"{BUCKET}/vm", "--load", "eager").stats()
    assert fetches("--no-prefetch") == 0 and cached() > 64 * MIB

    # Saved again, what it has used lies together.
    ask(vm := vmm.restore(f"{BUCKET}/vm"), "p")
    vm.control("park", "s3://bucket/elsewhere/vm")
    vmm.env.update(XDG_CACHE_HOME=str(vmm.folder / "cold"))
    start = len(s3.log)
    vm = vmm.restore("s3://bucket/elsewhere/vm", "--paused", "--aging", "1h")
    wait_until(lambda: vm.stats()["resident_bytes"] >= MIB)
    assert sum("packs/" in each.key for each in s3.log[start:]) <= 4

    vmm.env.update(XDG_CACHE_HOME=str(vmm.folder / "cache"), VMM_STORE_CACHE_SIZE="8M")
    verify(vmm.restore("s3://bucket/elsewhere/vm", "--no-prefetch"))
    assert 0 < cached() <= 8 * MIB


@threads_only
@pytest.mark.parametrize("folder", ["packs", "manifests", "heads"])
@pytest.mark.parametrize("encrypted", [False, True])
def test_damage_is_named_and_never_reaches_the_guest(vmm, tmp_path, folder, encrypted):
    store, key = f"store:{tmp_path}", ["--key", make_key(vmm)] if encrypted else []
    still_guest(vmm).control("park", f"{store}/vm", *key)
    path = max((tmp_path / folder).iterdir(), key=os.path.getsize)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)

    done = vmm("restore", f"{store}/vm", *key, input="v", check=False)
    assert done.returncode == 1 and f"{path.name} is damaged" in done.stderr
    assert "bad gpa" not in done.stdout
    report = vmm("store", "verify", store, *key, check=False)
    assert report.returncode == 1 and f"{path.name} is damaged" in report.stdout
    if folder != "packs":
        assert "nothing is collected" in failure(vmm, "store", "gc", store, *key)
    vmm("store", "rm", f"{store}/vm", *key)
    still_guest(vmm).control("park", f"{store}/vm", *key)
    vmm("store", "verify", store, *key)


@threads_only
def test_a_key_hides_the_contents_and_binds_the_names(vmm, tmp_path):
    store, key = f"store:{tmp_path}/store", make_key(vmm)
    secret = os.urandom(4096)
    (tmp_path / "disk").write_bytes(secret)
    vm = still_guest(vmm, "--disk", tmp_path / "disk")
    for name in "ab":
        vm.control("snapshot", f"{store}/{name}", "--disks", "--key", key)
    vm.control("snapshot", f"store:{tmp_path}/plain/a", "--disks")
    assert [path.parts[-3] for path in tmp_path.glob("*/*/*")
            if secret[:32] in path.read_bytes()] == ["plain"]

    assert "give its --key" in failure(vmm, "restore", f"{store}/a")
    assert "give its --key" in failure(vmm, "park", vm.api_sock, f"{store}/c")
    assert "not the store's" in failure(vmm, "store", "gc", store, "--key", make_key(vmm, "other"))
    assert "not encrypted" in failure(vmm, "restore", f"store:{tmp_path}/plain/a", "--key", key)
    verify(vmm.restore(f"{store}/a", "--key", key))
    (tmp_path / "store/heads/61").replace(tmp_path / "store/heads/62")
    assert "damaged" in failure(vmm, "restore", f"{store}/b", "--key", key)
    verify(vm)


@threads_only
def test_mistakes_are_named_and_cost_the_guest_nothing(vmm, s3, tmp_path):
    vm = still_guest(vmm)
    for place, cause in (("s3://none/vm", "no bucket none"), ("s3://bucket", "must end in /NAME"),
                         ("store:/dev/null/x/vm", "Not a directory"), ("s3://a?b/vm",
                                                                       "s3://BUCKET")):
        assert cause in failure(vmm, "park", vm.api_sock, place)
    assert vmm("park", vm.api_sock, tmp_path / "file", check=False).returncode == 2
    assert "no store there" in failure(vmm, "store", "list", f"store:{tmp_path}")
    assert "https://" in failure(vmm, "store", "list", BUCKET,
                                 env=vmm.env | {"AWS_ENDPOINT_URL": "x"})

    reached, _ = gate(s3, lambda request: "packs/" in request.key)
    parker = vmm.spawn("park", vm.api_sock, f"{BUCKET}/vm")
    assert reached.wait(TIMEOUT_S)
    verify(vm)
    os.kill(helper_of(parker), signal.SIGKILL)
    assert parker.wait() == 1 and names(vmm, BUCKET) == []
    verify(vm)


@threads_only
@needs(build_tsan)
def test_every_fault_is_ridden_out_under_thread_sanitizer(vmm, s3, tmp_path):
    (tmp_path / "vmm-store").write_text(
        f'#!/bin/sh\nexec setarch -R "{TSAN_DIR}/vmm/store/vmm-store" "$@"')
    (tmp_path / "vmm-store").chmod(0o755)
    vmm.env.update(PATH=f"{tmp_path}:{vmm.env['PATH']}", TSAN_OPTIONS=f"log_path={tmp_path}/race")
    chance = random.Random(1)
    s3.meddle = lambda _: chance.choice(FAULTS) if chance.random() < 0.15 else None
    vm = still_guest(vmm, size=40)
    while len(s3.fired) < len(FAULTS) or len(s3.keys("manifests")) < 2:
        vm.control("park", f"{BUCKET}/vm")
        ask(vm := vmm.restore(f"{BUCKET}/vm"), "p")
        verify(vm)
    vmm("store", "gc", BUCKET)
    vmm("store", "verify", BUCKET)
    assert not [path.read_text() for path in tmp_path.glob("race.*")]


@pytest.fixture
def version_1(tmp_path):
    with tarfile.open(CHECKOUT / "tests/fixtures/stores/1.tar.gz") as fixture:
        fixture.extractall(tmp_path)
    return {"plain": [], "encrypted": ["--key", CHECKOUT / "tests/fixtures/bom-crlf.key"]}


@pytest.mark.outside
def test_a_store_of_version_1_is_sound(vmm, tmp_path, version_1):
    for name, key in version_1.items():
        assert vmm.json("store", "gc", f"store:{tmp_path}/{name}", *key)["objects"] == 1
        [found] = vmm.json("store", "verify", f"store:{tmp_path}/{name}", *key)["snapshots"]
        assert (found["name"], found["memory_bytes"]) == ("vm", 4 * MIB)


@pytest.mark.outside
@pytest.mark.slow
@needs(build_for_labs)
def test_it_is_restored_in_the_lab_that_made_it(tmp_path, version_1):
    script = ('for name in plain encrypted; do key=; [ $name = plain ] || key="--key=$2"; '
              'printf vq | "$0" restore "store:$1/$name/vm" $key --disk "$1/$name.img" && '
              'head -n 1 "$1/$name.img"; done')
    output = io.BytesIO()
    assert not X86_LAB.run(["sh", "-c", script, build_dir("amd64") / "vmm/vmm", tmp_path,
                            version_1["encrypted"][1]], stdout=output, stderr=output)
    assert re.fullmatch(rb"(verify .* bad=0 .*\ndone .* passes=1 .*\nthe first block\n){2}",
                        output.getvalue()), output.getvalue()


@pytest.mark.slow
@pytest.mark.outside
@needs(conda_programs)
@pytest.mark.parametrize("server", ["minio", "seaweedfs"])
def test_with_a_real_server(tmp_path, server):
    with private_network(), Vmm(threads_vmm()) as vmm:
        start_s3(vmm, server)
        key = ["--key", make_key(vmm)]
        home = ["--home", f"{BUCKET}/vm", "--lease", "3s", "--memory", "64M", "--builtin", WORKLOAD,
                "--disk", f"{fresh_image(tmp_path / 'disk', 40)},id=busy", *key]
        carries_on(first := vmm.run(*home))
        carries_on(second := vmm.run(*home))
        second.kill(signal.SIGTERM)
        assert first.wait() == second.wait() == 0
        carries_on(third := vmm.run(*home))
        third.control("park", f"{BUCKET}/vm", *key)
        assert vmm.json("store", "gc", BUCKET, *key)["objects"]
        vmm("store", "verify", BUCKET, *key)

        # More than one page of a listing.
        (tmp_path / "junk").mkdir()
        for number in range(1100):
            (tmp_path / f"junk/{number:032x}").write_text("x")
        rclone(vmm, "copy", tmp_path / "junk", f"s3:{BUCKET.removeprefix('s3://')}/packs")
        assert vmm.json("store", "gc", BUCKET, *key)["objects"] == 1100
        carries_on(vmm.restore(f"{BUCKET}/vm", *key))
        assert "check AWS_ACCESS_KEY_ID" in failure(
            vmm, "store", "list", BUCKET, env=vmm.env | {"AWS_SECRET_ACCESS_KEY": "wrong"})
