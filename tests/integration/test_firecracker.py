"""Firecracker's command line, config file and routes, used the way its clients use them."""

import gzip
import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import initramfs, stock_kernel, wait_until
from harness.api import Api, Monitor, connect
from harness.firecracker import config, image, verify, workload
from harness.linux import CMDLINE
from harness.snapshots import flip_bit, page_handler
from lab.paths import ARCH

MIB = 1 << 20


def write_config(folder, content):
    path = folder / "my vm.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def boot(vmm, boot_args, *args):
    monitor = Monitor(vmm, "--config-file", write_config(vmm.folder, config(boot_args)), *args)
    monitor.expect(r"ready .*\n")
    return monitor


@pytest.mark.arm64
def test_a_boot_through_the_api(vmm):
    monitor = Monitor(vmm, "--id", "first")
    assert monitor.get("/") | {"vmm_version": ""} == {
        "id": "first", "state": "Not started", "app_name": "vmm", "vmm_version": ""}
    assert monitor.get("/version")["vmm_version"] in vmm("--version").stdout
    assert monitor.get("/machine-config")["mem_size_mib"] == 128

    monitor.put("/boot-source", kernel_image_path=workload(), boot_args="idle cpus=2")
    monitor.put("/machine-config", vcpu_count=2, mem_size_mib=64)
    monitor.patch("/machine-config", mem_size_mib=32)
    monitor.start()
    monitor.expect("ready cpus=2")
    assert monitor.get("/stats")["memory_bytes"] == 32 * MIB
    assert "after starting" in monitor.refusal("PUT", "/actions", {"action_type": "InstanceStart"})
    for wish, state in (("Paused", "Paused"), ("Paused", "Paused"), ("Resumed", "Running")):
        monitor.patch("/vm", state=wish)
        assert monitor.get("/")["state"] == state
    monitor.send("q")
    assert monitor.wait() == 0
    assert not monitor.path.exists()


def test_a_failed_start_can_be_mended(vmm, tmp_path):
    monitor = Monitor(vmm)
    start = ("PUT", "/actions", {"action_type": "InstanceStart"})
    assert "/boot-source" in monitor.refusal(*start)
    assert "No such file" in monitor.refusal("PUT", "/boot-source",
                                             {"kernel_image_path": tmp_path / "none"})
    monitor.put("/boot-source", kernel_image_path=image(tmp_path / "zeros"))
    assert "not a kernel" in monitor.refusal(*start)
    monitor.put("/boot-source", kernel_image_path=workload(), boot_args="hello", initrd_path="")
    monitor.start()  # the answer must outrun a guest that ends at once
    assert monitor.wait() == 0 and "hello" in monitor.stdout


def test_of_racing_starts_one_wins(vmm):
    monitor = Monitor(vmm)
    monitor.put("/boot-source", kernel_image_path=workload(), boot_args="idle")

    def client(number):
        monitor.request("PATCH", "/machine-config", {"mem_size_mib": 16 + number})
        monitor.get("/vm/config")
        return monitor.request("PUT", "/actions", {"action_type": "InstanceStart"})[0]

    with ThreadPoolExecutor(16) as pool:
        assert sorted(pool.map(client, range(16))) == [204] + [400] * 15
    monitor.expect("ready")


@pytest.mark.no_kvm
def test_settings_are_kept_and_checked(vmm, tmp_path):
    monitor, disk = Monitor(vmm), image(tmp_path / "disk")

    def drive(name, root=False, **more):
        return "PUT", f"/drives/{name}", {"drive_id": name, "path_on_host": disk,
                                          "is_root_device": root, **more}

    def interface(name, **more):
        return "PUT", f"/network-interfaces/{name}", {"iface_id": name, "host_dev_name": name,
                                                      **more}

    for request in (drive("a"), drive("b"), drive("root", True), drive("a", is_read_only=True),
                    interface("t0", guest_mac="02:00:00:00:00:01")):
        monitor.call(*request)
    before = monitor.get("/vm/config")
    assert [(entry["drive_id"], entry["is_read_only"]) for entry in before["drives"]] == [
        ("root", False), ("a", True), ("b", False)]

    for request, words in [
        (drive("c", True), "'root' is already the root"),
        (drive("c", drive_id="d"), "the path has the id 'c'"),
        (drive("c", path_on_host=tmp_path), "is a folder"),
        (drive("c", partuuid="1 init=/x"), "hexadecimal"),
        (interface("t1", guest_mac="02:00"), "must look like"),
        (interface("t1", guest_mac="02:00:00:00:00:01"), "already has that guest_mac"),
        (("PATCH", "/machine-config", {"vcpu_count": 3, "smt": True}), "even"),
        (("PUT", "/logger", {"level": "loud"}), "Warning"),
        (("GET", "/balloon"), "no balloon"),
        (("PUT", "/balloon", {"amount_mib": 4096, "deflate_on_oom": True}), "than mem_size_mib"),
        (("PUT", "/boot-source", {"kernel_image_path": disk, "boot_args": "x" * 3000}), "2047"),
        (("PATCH", "/machine-config", {"cpu_template": "V1N1"}), "template V1N1"),
        (("PUT", "/cpu-config", {"msr_modifiers": [{"addr": "0x10a"}]}), "custom CPU templates"),
        (("PUT", "/mmds/config", {"network_interfaces": ["t1"]}), "no network interface 't1'"),
        (("PUT", "/mmds/config", {"network_interfaces": []}), "at least one"),
        (("PUT", "/mmds/config", {"network_interfaces": ["t0"], "ipv4_address": "192.0.2.1"}),
         "from 169.254.1.0"),
    ]:
        assert words in monitor.refusal(*request)
    monitor.put("/cpu-config")
    assert monitor.get("/vm/config") == before

    for number in range(21):
        monitor.call(*drive(f"more{number}"))
    assert "at most 24" in monitor.refusal(*drive("h"))


@pytest.mark.no_kvm
def test_the_vsock_socket_exists_from_its_put(vmm, tmp_path):
    monitor, first, second = Monitor(vmm), vmm.socket_path(), vmm.socket_path()
    assert "No such file" in monitor.refusal("PUT", "/vsock",
                                             {"guest_cid": 3, "uds_path": tmp_path / "none/v"})
    for path in (first, first, second):
        monitor.put("/vsock", guest_cid=3, uds_path=path)
        assert path.is_socket()
    monitor.put("/vm/stop")
    assert monitor.wait() == 0 and not first.exists() and not second.exists()


def test_an_unknown_key_at_the_top_of_a_config_file_is_a_warning(vmm, tmp_path):
    done = vmm("--no-api", "--config-file", write_config(tmp_path, config(_comment="x", drivs=[])))
    assert "hello" in done.stdout
    assert "ignoring the unknown field '_comment'" in done.stderr
    assert "did you mean drives?" in done.stderr


@pytest.mark.arm64
def test_there_are_as_many_devices_as_interrupts(vmm, tmp_path):
    def disks(count):
        return [word for _ in range(count) for word in ("--disk", f"{image(tmp_path / 'disk')},ro")]

    most = {"amd64": 17, "arm64": 24}[ARCH]
    vm = vmm.run("--builtin", "idle", *disks(most))
    vm.expect("ready")
    vm.control("snapshot", tmp_path / "saved")
    assert len(vmm.restore(tmp_path / "saved", "--same-paths").stats()["devices"]) == most
    refused = vmm("run", "--builtin", "hello", "--balloon", *disks(most), check=False)
    assert refused.returncode == 1 and f"{most} virtio devices" in refused.stderr


@pytest.mark.parametrize("encode", [
    str.encode,
    lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
    lambda text: text.encode("utf-16"),
    lambda text: text.replace(": 32", ": 32.0").encode(),
    lambda text: gzip.compress(text.encode()),
], ids=["plain", "bom-crlf", "utf-16", "point", "gzip"])
def test_a_config_file_as_people_save_it(vmm, tmp_path, encode):
    unset = dict.fromkeys(("cpu-config", "balloon", "vsock", "logger", "mmds-config", "entropy"))
    text = json.dumps(config(**unset, pmem=[], drives=[]), indent=2)
    done = vmm("--no-api", "--config-file", write_config(tmp_path, encode(text)))
    assert (done.stdout, done.stderr) == ("hello cpus=1\n", "")


@pytest.mark.no_kvm
@pytest.mark.parametrize("content, words", [
    (b"", "is empty"),
    (b'{\n  "boot-source": {,\n}', "line 2, column 19"),
    (b'{"drives": [],\r\n}', "remove the comma"),
    (b"// mine\n{}", "no comments"),
    (b"{}", "boot-source is missing"),
    (b'{"boot_source": {}}', "did you mean boot-source?"),
    (gzip.compress(b"{}" * 500, mtime=0)[:-12], "damaged gzip"),
    (gzip.compress(b" " * 2 * MIB, mtime=0), "limit of 1 MiB"),
    ({"mmds-config": {"network_interfaces": ["eth0"]}}, "no network interface 'eth0'"),
    ({"drives": [{"drive_id": "a"}]}, "drives[0].path_on_host is missing"),
    ({"network-interfaces": [{"iface_id": "a", "host_dev_name": tap} for tap in "bc"]},
     "two network-interfaces have the iface_id 'a'"),
], ids="empty syntax comma comment no-kernel typo cut large mmds field twice".split())
def test_a_bad_config_file_gets_one_line(vmm, tmp_path, content, words):
    path = write_config(tmp_path, content if isinstance(content, bytes) else config(**content))
    done = vmm("--api-sock", tmp_path / "api", "--config-file", path, check=False)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and words in line and str(path) in line
    assert not (tmp_path / "api").exists()


@pytest.mark.no_kvm
def test_flags_that_are_lacking_are_refused_by_name(vmm):
    for flags, name in [(["--enable-pci"], "PCI"), (["--module", "x"], "filtering"),
                        (["--seccomp-filter", "x"], "custom seccomp"),
                        (["--describe-snapshot", "x"], "Firecracker's state-file")]:
        done = vmm("--api-sock", vmm.socket_path(), *flags, check=False)
        assert done.returncode == 2 and f"does not support {name}" in done.stderr


def test_without_a_socket_the_id_is_a_name(vmm, tmp_path):
    process = vmm.spawn("--id", "web", "--config-file", write_config(tmp_path, config("idle")))
    process.expect("ready")
    vmm("stop", "web")
    assert process.wait() == 0


def test_the_log_the_metrics_and_the_serial_port_go_to_files(vmm, tmp_path):
    log, metrics, serial = (tmp_path / name for name in ("log", "metrics", "serial"))
    monitor = Monitor(vmm, "--id", "box", "--log-path", log, "--level", "info", "--show-level",
                      "--start-time-us", 1)
    monitor.put("/metrics", metrics_path=metrics, emit_id=True, properties={"team": 'a"b'})
    monitor.put("/serial", serial_out_path=serial)
    monitor.put("/boot-source", kernel_image_path=workload(), boot_args="idle")
    monitor.start()
    wait_until(lambda: "ready" in serial.read_text() and metrics.read_text())
    monitor.put("/actions", action_type="FlushMetrics")
    first, second = map(json.loads, metrics.read_text().splitlines())
    assert first["utc_timestamp_ms"] <= second["utc_timestamp_ms"]
    assert (second["id"], second["properties"]) == ("box", {"team": 'a"b'})
    assert second["libvmm"]["state"] == "running"
    assert second["api_server"]["process_startup_time_us"] > 0
    assert re.search(r"^\d{4}-\S+ \[box:vmm:INFO\] the VM has started$", log.read_text(), re.M)
    assert monitor.stdout == monitor.stderr == ""


def test_a_metrics_fifo_that_no_one_reads_blocks_nothing(vmm, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    monitor = boot(vmm, "idle", "--metrics-path", fifo)
    flush = ("PUT", "/actions", {"action_type": "FlushMetrics"})
    assert any(monitor.request(*flush)[0] == 400 for _ in range(5000))
    with open(fifo, "rb", buffering=0) as reader:
        assert all(map(json.loads, reader.read(16 * MIB).splitlines()))
        monitor.call(*flush)
        assert json.loads(reader.read(MIB))["logger"]["missed_metrics_count"] == 1


@pytest.mark.parametrize("backend", ["File", "Uffd", "mem_file_path"])
def test_a_snapshot_and_a_diff_are_loaded(vmm, tmp_path, backend):
    state, memory = tmp_path / "state", tmp_path / "memory"
    source = boot(vmm, "memory,size=8M,rest=5ms")
    for kind in ("Full", "Diff"):  # a diff into the same file brings it up to date
        source.patch("/vm", state="Resumed")
        source.send("p")
        source.expect("pass pages")
        source.patch("/vm", state="Paused")
        source.put("/snapshot/create", snapshot_path=state, mem_file_path=memory,
                   snapshot_type=kind)
    assert memory.stat().st_size == 32 * MIB

    target, where = Monitor(vmm), {"mem_file_path": memory}
    assert "No such file" in target.refusal("PUT", "/snapshot/load",
                                            {"snapshot_path": tmp_path / "none", **where})
    if backend == "Uffd":
        handler, memory = page_handler(vmm, memory, 1)
    if backend != "mem_file_path":
        where = {"mem_backend": {"backend_type": backend, "backend_path": memory}}
    target.put("/snapshot/load", snapshot_path=state, **where)
    assert target.get("/")["state"] == "Paused"
    assert target.get("/machine-config")["mem_size_mib"] == 32
    target.patch("/vm", state="Resumed")
    verify(target)
    if backend == "Uffd":
        handler.expect("served")


def test_a_load_never_serves_a_damaged_page(vmm, tmp_path):
    state, memory = tmp_path / "state", tmp_path / "memory"
    source = boot(vmm, "memory,size=8M,wait=1")
    source.patch("/vm", state="Paused")
    source.put("/snapshot/create", snapshot_path=state, mem_file_path=memory)
    body = {"snapshot_path": state, "mem_file_path": memory, "resume_vm": True}
    flip_bit(memory, 9 * MIB)
    (target := Monitor(vmm)).put("/snapshot/load", **body)
    target.send("v")
    assert target.wait() == 1 and "fails its checksum" in target.stderr
    assert "verify" not in target.stdout

    flip_bit(memory, 9 * MIB)
    (target := Monitor(vmm)).put("/snapshot/load", **body)
    verify(target)
    assert str(memory) in Path(f"/proc/{target.pid}/maps").read_text()

    # The guest never reads the last page, but a snapshot must not give it a new checksum.
    flip_bit(memory, 31 * MIB)
    (target := Monitor(vmm)).put("/snapshot/load", **body)
    vmm("snapshot", target.path, tmp_path / "copy", check=False)
    assert target.wait() == 1 and "fails its checksum" in target.stderr
    assert not (tmp_path / "copy").exists()


def test_a_clone_is_loaded_paused_and_given_a_copy_of_the_drive(vmm, tmp_path):
    files = {"snapshot_path": tmp_path / "state", "mem_file_path": tmp_path / "memory"}
    parent, clone = Monitor(vmm), Monitor(vmm)
    parent.put("/boot-source", kernel_image_path=workload(), boot_args="memory,size=4M,wait=1")
    parent.put("/machine-config", vcpu_count=1, mem_size_mib=32, track_dirty_pages=True)
    parent.put("/drives/a", drive_id="a", path_on_host=image(tmp_path / "a"), is_root_device=False,
               partuuid="0eaa91a0-01", cache_type="Writeback", io_engine="Async")
    parent.start()
    parent.expect("ready")
    parent.put("/snapshot/create", **files)

    clone.put("/snapshot/load", **files)
    found = clone.get("/vm/config")
    assert found == parent.get("/vm/config")
    assert (found["vsock"], found["pmem"], found["drives"][0]["rate_limiter"]) == (None, [], None)
    assert "is locked" in clone.refusal("PATCH", "/vm", {"state": "Resumed"})
    clone.patch("/drives/a", drive_id="a", path_on_host=image(tmp_path / "copy"))
    clone.patch("/vm", state="Resumed")
    verify(clone)
    verify(parent)


def test_a_load_says_what_is_in_its_way(vmm, tmp_path):
    state, monitor = tmp_path / "state", Monitor(vmm)
    boot(vmm, "idle").put("/snapshot", path=state)
    (theirs := tmp_path / "theirs").write_bytes(bytes.fromhex("0000648684191007").ljust(1 << 17))

    def refusal(**body):
        return monitor.refusal("PUT", "/snapshot/load", {"snapshot_path": state, **body})

    assert "Firecracker's state file" in refusal(snapshot_path=theirs)
    assert "not both" in refusal(mem_file_path=state,
                                 mem_backend={"backend_type": "File", "backend_path": state})
    assert "no network interface 'eth9'" in refusal(
        network_overrides=[{"iface_id": "eth9", "host_dev_name": "tap9"}])
    monitor.put("/machine-config", vcpu_count=1, mem_size_mib=64)
    assert "its own machine-config" in refusal()


def test_a_migration_through_the_api_alone(vmm):
    source, target = boot(vmm, "memory,size=8M,rest=5ms"), Monitor(vmm)
    address = target.put("/migration/receive", address=f"unix:{vmm.socket_path()}")["address"]
    assert target.get("/stats")["state"] == "incoming"
    assert source.put("/migration", address=address, wait=True)["status"] == "completed"
    assert source.wait() == 0
    verify(target)
    wait_until(lambda: target.get("/migration")["status"] == "completed")


@pytest.mark.x86
def test_the_config_of_a_vm_that_flags_made(vmm):
    vm = vmm.run("--builtin", "idle", "--cpus", 2, "--smt", "--memory", "16M")
    vm.expect("ready")
    machine = Api(vm.api_sock).get("/vm/config")["machine-config"]
    assert (machine["vcpu_count"], machine["mem_size_mib"], machine["smt"]) == (2, 16, True)


def limiter(**buckets):
    return {name: {"size": size, "refill_time": 100, "one_time_burst": 0}
            for name, size in buckets.items()}


@pytest.fixture
def taps():
    names = ["fc-tap0", "fc-tap1"]
    subprocess.run(["modprobe", "tun"], check=False)
    for name in names:
        subprocess.run(["ip", "tuntap", "add", name, "mode", "tap"], check=True)
    yield names
    for name in names:
        subprocess.run(["ip", "link", "delete", name], check=True)


@pytest.mark.lab
@pytest.mark.x86
def test_linux_with_every_device_boots_is_saved_and_loads(vmm, tmp_path, taps):
    root, data, vsock = image(tmp_path / "root"), image(tmp_path / "data"), vmm.socket_path()
    initrd = initramfs("stty -echo; echo ready; while read -r line; do eval $line; done", modules=[
        "virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon", "virtio-rng",
        "vmw_vsock_virtio_transport"])
    source = Monitor(vmm, "--metrics-path", tmp_path / "metrics")

    def shell(monitor, command):
        monitor.send(f"echo [$({command})]\n")
        return monitor.expect(r"^\[(.*)\]\n")[1]

    source.put("/machine-config", vcpu_count=1, mem_size_mib=160)
    source.put("/boot-source", kernel_image_path=stock_kernel().uncompressed, initrd_path=initrd,
               boot_args=f"{CMDLINE} reboot=k pci=off -- for-init")
    source.put("/drives/data", drive_id="data", path_on_host=data, is_root_device=False,
               rate_limiter=limiter(ops=1000))
    source.put("/drives/rootfs", drive_id="rootfs", path_on_host=root, is_root_device=True,
               is_read_only=True)
    source.put("/network-interfaces/eth0", iface_id="eth0", host_dev_name=taps[0],
               guest_mac="06:00:00:00:00:2a", rx_rate_limiter=limiter(bandwidth=MIB))
    source.put("/vsock", guest_cid=7, uds_path=vsock)
    source.put("/entropy", rate_limiter=limiter(bandwidth=MIB))
    for number in range(11):  # which uses every interrupt
        source.put(f"/drives/more{number}", drive_id=f"more{number}", path_on_host=root,
                   is_root_device=False, is_read_only=True, cache_type="Writeback")
    source.put("/balloon", amount_mib=0, deflate_on_oom=True, stats_polling_interval_s=1)
    source.start()
    source.expect("ready")
    assert re.search("root=/dev/vda ro.* -- for-init$", shell(source, "cat /proc/cmdline"))
    assert shell(source, "cat /sys/block/vd[ab]/ro /sys/class/net/eth0/address "
                 "/sys/class/misc/hw_random/rng_current") == "1 0 06:00:00:00:00:2a virtio_rng.0"
    assert shell(source, "cat /sys/block/vd[bm]/queue/write_cache; wc -c </dev/vdm") == \
        f"write through write back {MIB}"

    shell(source, "echo kept | dd of=/dev/vdb conv=fsync 2>/dev/null; echo memory > /word")
    source.put("/actions", action_type="FlushMetrics")
    lines = map(json.loads, (tmp_path / "metrics").read_text().splitlines())
    assert sum(line["block_data"]["write_bytes"] for line in lines) == 4096

    larger = image(shutil.copy(data, tmp_path / "larger"), 2)
    source.patch("/drives/data", drive_id="data", path_on_host=larger,
                 rate_limiter=limiter(bandwidth=MIB))
    wait_until(lambda: shell(source, "cat /sys/block/vdb/size") == "4096")
    source.patch("/network-interfaces/eth0", iface_id="eth0", tx_rate_limiter=limiter(ops=500))
    source.patch("/balloon", amount_mib=8)
    source.patch("/balloon/statistics", stats_polling_interval_s=2)
    wait_until(lambda: source.get("/balloon/statistics")["actual_mib"] == 8)
    assert 100 * MIB < wait_until(lambda: source.get("/balloon/statistics").get("total_memory"))

    source.patch("/vm", state="Paused")
    source.put("/snapshot/create", snapshot_path=tmp_path / "state", mem_file_path=tmp_path / "ram")
    source.put("/vm/stop")
    assert source.wait() == 0 and not vsock.exists()

    for backend, path in (("File", tmp_path / "ram"),
                          ("Uffd", page_handler(vmm, tmp_path / "ram", 64)[1])):
        target, moved = Monitor(vmm), vmm.socket_path()
        target.put("/snapshot/load", snapshot_path=tmp_path / "state", resume_vm=True,
                   mem_backend={"backend_type": backend, "backend_path": path},
                   network_overrides=[{"iface_id": "eth0", "host_dev_name": taps[1]}],
                   vsock_override={"uds_path": moved})
        assert shell(target, "cat /word; head -n 1 /dev/vdb") == "memory kept"
        found = target.get("/vm/config")
        assert found["drives"][1]["rate_limiter"] == limiter(ops=1000, bandwidth=MIB)
        assert found["network-interfaces"] == [{
            "iface_id": "eth0", "host_dev_name": taps[1], "guest_mac": "06:00:00:00:00:2a",
            "rx_rate_limiter": limiter(bandwidth=MIB), "tx_rate_limiter": limiter(ops=500)}]
        assert found["vsock"] == {"guest_cid": 7, "uds_path": str(moved)}
        assert found["balloon"]["amount_mib"] == 8
        connect(moved).close()
        target.send("reboot -f\n")
        assert target.wait() == 0 and not moved.exists()
