"""The metadata service. The guests are in the lab, on taps that lead nowhere."""

import json
import shutil
import subprocess

import pytest

from harness import initramfs, stock_kernel
from harness.api import Monitor
from harness.cloud_init import cloud_init_disk
from harness.linux import CMDLINE
from harness.placement import needs

ODD = '$(reboot) "\\ <b> é'


@pytest.mark.no_kvm
def test_the_document_is_put_patched_and_limited(vmm, tmp_path):
    assert "not initialized" in Monitor(vmm).refusal("PATCH", "/mmds", {"a": 1})
    (path := tmp_path / "data").write_text(json.dumps({"a": {"b": ODD, "c": None}}), "utf-8-sig")
    monitor = Monitor(vmm, "--metadata", path, "--mmds-size-limit", 100)
    assert monitor.get("/mmds") == {"a": {"b": ODD, "c": None}}
    monitor.patch("/mmds", a={"c": None, "d": [1, None]}, e={"f": None})
    merged = {"a": {"b": ODD, "d": [1, None]}, "e": {}}
    for method, length in (("PUT", 100), ("PATCH", 60)):
        assert monitor.request(method, "/mmds", {"z": "z" * length})[0] == 413
    assert "line 1" in monitor.refusal("PUT", "/mmds", b"{")
    assert monitor.get("/mmds") == merged


def boot(vmm, script, document, cmdline="", disk=None, **service):
    subprocess.run(["modprobe", "tun"], check=False)
    monitor = Monitor(vmm)
    monitor.put("/machine-config", vcpu_count=1, mem_size_mib=256 if disk else 128)
    monitor.put("/boot-source", kernel_image_path=stock_kernel().uncompressed,
                boot_args=f"{CMDLINE} {cmdline}", initrd_path=initramfs(
                    "ip address add 169.254.0.2/16 dev eth0; ip link set eth0 up\n" + script,
                    modules=["virtio_mmio", "virtio_net", "virtio_blk"]))
    if disk:
        monitor.put("/drives/a", drive_id="a", path_on_host=disk, is_root_device=False)
    monitor.put("/network-interfaces/eth0", iface_id="eth0", host_dev_name="mmds0")
    monitor.put("/mmds/config", network_interfaces=["eth0"], **service)
    monitor.call("PUT", "/mmds", document)
    monitor.start()
    return monitor


@pytest.mark.lab
@pytest.mark.x86
def test_linux_reads_it_with_a_token_and_a_clone_has_its_own(vmm, tmp_path):
    def shell(monitor, command):
        monitor.send(f"{command}; echo; echo done\n")
        return monitor.expect(r"(?s)(.*?)\s*^done\n")[1].strip()

    source = boot(vmm, r"""
        stty -echo
        renew() { token=$(printf 'PUT /latest/api/token HTTP/1.0\r\n%s\r\n\r\n' \
            'X-metadata-token-ttl-seconds: 999' | nc 169.254.7.7 80 | tail -n 1); }
        get() { wget -q -O - --header "X-metadata-token: $token" http://169.254.7.7/$1 2>&1; }
        echo ready; while read -r line; do eval "$line"; done
    """, {"odd": ODD, "long": "x" * 40000}, version="V2", ipv4_address="169.254.7.7")
    source.expect("ready\n")
    assert "401" in shell(source, "get odd")
    assert shell(source, "renew; get odd") == ODD
    assert shell(source, "get long | wc -c") == "40000"
    source.patch("/mmds", odd="secret of the parent")
    assert shell(source, "get") == "long\nodd"

    source.put("/snapshot", path=tmp_path / "saved")
    assert b"secret of the parent" not in (tmp_path / "saved").read_bytes()
    (clone := Monitor(vmm)).put("/snapshot/load", snapshot_path=tmp_path / "saved", resume_vm=True,
                                network_overrides=[{"iface_id": "eth0", "host_dev_name": "mmds1"}])
    assert "401" in shell(clone, "get odd")
    assert "404" in shell(clone, "renew; get odd")
    clone.put("/mmds", odd="clone")
    assert shell(clone, "get odd") == "clone"


@pytest.mark.lab
@pytest.mark.x86
@pytest.mark.slow
@pytest.mark.timeout(1200)
@needs(cloud_init_disk)
def test_cloud_init_configures_a_guest_from_it(vmm, tmp_path):
    settings = {"write_files": [{"path": "/note", "content": ODD}],
                "bootcmd": ["echo ran >/boot/a"]}
    monitor = boot(vmm, """
        mkdir /new; mount -t ext4 /dev/vda /new
        for folder in dev proc sys; do mount --bind /$folder /new/$folder; done
        PATH=/usr/sbin:/usr/bin:/bin chroot /new /usr/bin/cloud-init init
        grep -A25 Traceback /new/var/log/cloud-init.log
        echo "[$(hostname) $(cat /new/boot/a /new/note)]"
    """, {"latest": {"meta-data": "instance-id: i-1\nlocal-hostname: web7\n",
                     "user-data": "#cloud-config\n" + json.dumps(settings)}},
        "ds=nocloud-net;s=http://169.254.169.254/latest/",
        shutil.copy(cloud_init_disk(), tmp_path / "disk"))
    assert monitor.expect(r"^\[(\S+ .*\n.*)\]\n", timeout=1000)[1] == f"web7 ran\n{ODD}"
