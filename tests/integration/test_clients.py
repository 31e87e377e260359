"""The calls that four of Firecracker's clients make, as their sources have them."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from harness import wait_until
from harness.api import Monitor
from harness.firecracker import Jail, as_firecracker, config, image, verify, workload
from harness.linux import tiny_kernel
from harness.snapshots import page_handler

pytestmark = pytest.mark.lab  # they make taps and mounts


@pytest.fixture(autouse=True)
def named(vmm):
    subprocess.run(["modprobe", "tun"], check=False)
    as_firecracker(vmm)


def test_kata_containers(vmm, tmp_path, request):
    def mount(*args):
        subprocess.run(["mount", *args], check=True)

    assert vmm("--version").stdout.split("\n")[0].split(" ")[1] == "v1.16.0"
    jail = Jail(vmm, "sandbox")
    mount("--bind", "--make-shared", jail.root, jail.root)
    request.addfinalizer(lambda: subprocess.run(["umount", "--lazy", jail.root], check=True))
    names = ["rootfs", *(f"drive_{number}" for number in range(8))]
    for name in names:
        image(jail.root / name, name == "rootfs")  # the others hold places, and are empty
    for name in ("logs.fifo", "metrics.fifo"):
        os.mkfifo(jail.root / name)
    (jail.root / "fcConfig.json").write_text(json.dumps(config("idle", "/kernel", **{
        "drives": [{"drive_id": name, "path_on_host": f"/{name}", "is_root_device": False,
                    "is_read_only": name == "rootfs"} for name in names],
        "vsock": {"guest_cid": 3, "uds_path": "/kata.hvsock", "vsock_id": "root"},
        "network-interfaces": [{"iface_id": "eth0", "host_dev_name": "tap0_kata",
                                "guest_mac": "02:00:00:00:00:07", "rx_rate_limiter": {},
                                "tx_rate_limiter": {}}],
        "logger": {"level": "Error", "log_path": "/logs.fifo"},
        "metrics": {"metrics_path": "/metrics.fifo"}}), indent="\t"))
    jail.daemonize("--", "--config-file", "/fcConfig.json")
    wait_until(lambda: jail.get("/")["state"] == "Running")
    assert jail.get("/") == {"id": "sandbox", "state": "Running", "app_name": "Firecracker",
                             "vmm_version": "1.16.0"}
    assert (jail.root / "kata.hvsock").is_socket()

    mount("--bind", image(tmp_path / "container", 4), jail.root / "drive_7")
    jail.patch("/drives/drive_7", drive_id="drive_7", path_on_host="/drive_7")
    assert [device["capacity_bytes"] for device in jail.get("/stats")["devices"]
            if device["id"] == "drive_7"] == [4 << 20]


@pytest.mark.x86
def test_flintlock(vmm, tmp_path):
    # mov byte [0xc0000000], 123; mov al, 0xfe; out 0x64, al
    code = bytes.fromhex("c605000000c07b b0fe e664")
    (kernel := tmp_path / "kernel").write_bytes(tiny_kernel(code))
    (tmp_path / "metadata.json").write_text(json.dumps({"latest": {"user-data": "#cloud-config"}}))
    (tmp_path / "firecracker.cfg").write_text(json.dumps(config("ds=nocloud-net", str(kernel), **{
        "machine-config": {"vcpu_count": 2, "mem_size_mib": 32, "smt": True, "cpu_template": None,
                           "track_dirty_pages": False},
        "drives": [{"drive_id": "root", "path_on_host": image(tmp_path / "root"),
                    "is_root_device": True, "is_read_only": False, "cache_type": "Unsafe"}],
        "network-interfaces": [{"iface_id": "eth0", "host_dev_name": "flintlock0"}],
        "mmds-config": {"version": "V1", "network_interfaces": ["eth0"]},
        "logger": {"log_path": str(tmp_path / "log"), "level": "Debug", "show_level": True,
                   "show_log_origin": True},
        "metrics": {"metrics_path": str(tmp_path / "metrics")}})))
    vmm("--id", "01HZX3V4Q8", "--boot-timer", "--no-api", "--config-file",
        tmp_path / "firecracker.cfg", "--metadata", tmp_path / "metadata.json")
    assert re.search(r"Guest-boot-time = +\d+ us \d+ ms", (tmp_path / "log").read_text())


def test_e2b(vmm, tmp_path):
    files = {"snapshot_path": tmp_path / "snapfile", "mem_file_path": tmp_path / "memfile"}
    limit = {"bandwidth": {"size": 1024, "one_time_burst": 0, "refill_time": 100}}
    template = Monitor(vmm)
    template.put("/boot-source", kernel_image_path=workload(), boot_args="memory,size=1M,wait=1")
    template.put("/drives/rootfs", drive_id="rootfs", path_on_host=image(tmp_path / "rootfs"),
                 is_root_device=False, is_read_only=False, io_engine="Async")
    template.put("/network-interfaces/eth0", iface_id="eth0", host_dev_name="e2b0",
                 guest_mac="02:FC:00:00:00:05")
    template.put("/mmds/config", version="V2", network_interfaces=["eth0"])
    template.put("/machine-config", vcpu_count=1, mem_size_mib=16, smt=True,
                 track_dirty_pages=False)
    template.put("/entropy", rate_limiter=limit)
    template.start()
    template.expect("ready")
    template.patch("/vm", state="Paused")
    template.put("/snapshot/create", snapshot_type="Full", **files)
    template.put("/vm/stop")
    assert template.wait() == 0 and not Path("/sys/class/net/e2b0").exists()

    sandbox = Monitor(vmm)
    sandbox.put("/snapshot/load", snapshot_path=files["snapshot_path"], resume_vm=False,
                enable_diff_snapshots=False, mem_backend={
                    "backend_type": "Uffd",
                    "backend_path": page_handler(vmm, files["mem_file_path"], 64)[1]})
    sandbox.patch("/vm", state="Resumed")
    sandbox.put("/mmds", instanceID="i1", envID="base")
    verify(sandbox)
    found = sandbox.get("/vm/config")
    assert found["entropy"] == {"rate_limiter": limit} and found["mmds-config"]["version"] == "V2"


@pytest.mark.x86
def test_firecracker_containerd(vmm, tmp_path):
    monitor = Monitor(vmm, "--id", "0")
    monitor.put("/machine-config", vcpu_count=1, mem_size_mib=32, smt=False, cpu_template="T2")
    monitor.put("/boot-source", kernel_image_path=workload(), boot_args="idle")
    for name in ("root_drive", "stub0"):
        monitor.put(f"/drives/{name}", drive_id=name, path_on_host=image(tmp_path / name),
                    is_root_device=False, is_read_only=name == "root_drive")
    monitor.put("/vsock", guest_cid=3, uds_path=vmm.socket_path(), vsock_id="agent_api")
    monitor.put("/network-interfaces/1", iface_id="1", host_dev_name="fcctr0")
    monitor.put("/mmds/config", network_interfaces=["1"], version="V1")
    monitor.start()
    monitor.expect("ready")
    assert monitor.get("/machine-config")["cpu_template"] == "T2"
    monitor.patch("/drives/stub0", drive_id="stub0", path_on_host=image(tmp_path / "layer", 2))
    monitor.put("/mmds", a={"b": "1"})
    monitor.patch("/mmds", a={"c": "2"})
    assert monitor.get("/mmds") == {"a": {"b": "1", "c": "2"}}
