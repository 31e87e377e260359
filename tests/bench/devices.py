"""Disk and network throughput of one Linux guest, under vmm and under QEMU microvm."""

import argparse
import json
import socket
import sys
import time
from collections.abc import Callable

from harness import IN_LAB, TIMEOUT_S, Process, Vmm, initramfs, stock_kernel
from harness.bench import Table, medians, rerun_in_lab
from harness.devices import MOUNT_TOOLS, blank_disk, streams, taps, tools_disk
from harness.linux import CMDLINE
from harness.qemu import Qemu

MIB = 1 << 20
DISK_MIB = 64
ADDRESSES = {"vmm": "192.0.2.2", "QEMU": "192.0.2.3"}
DISK_CASES = {
    "Disk, sequential reads of 1 MiB": "--rw=read --bs=1M --iodepth=4",
    "Disk, sequential writes of 1 MiB": "--rw=write --bs=1M --iodepth=4",
    "Disk, random reads of 4 KiB, 16 deep": "--rw=randread --bs=4k --iodepth=16",
    "Disk, random writes of 4 KiB, 16 deep": "--rw=randwrite --bs=4k --iodepth=16",
}


def script(seconds: float) -> str:
    jobs = " ".join(f"--name=job --stonewall {options}" for options in DISK_CASES.values())
    return MOUNT_TOOLS + f"""
    ip address add $address/24 dev eth0; ip link set eth0 up
    streams bulk tcp 9
    dd if=/dev/zero of=/dev/vda bs=1M count={DISK_MIB} oflag=direct 2>/dev/null
    echo ready
    while read word; do
        $tool fio --thread --filename=/dev/vda --direct=1 --ioengine=libaio --time_based \\
            --runtime={seconds * 1000:.0f}ms --gtod_reduce=1 --output-format=json {jobs} |
            grep '"bw_bytes"' | tr -d ' \\n'
        echo end
    done
    """


def disk_rates(guest: Process) -> dict[str, float]:
    guest.send("go\n")
    text = guest.expect(r'^(".*),end\n')[1].replace('"bw_bytes":', "")
    rates = [rate / MIB for rate in json.loads(f"[{text}]") if rate]
    return dict(zip(DISK_CASES, rates, strict=True))


def tcp_rate(address: str, seconds: float, to_guest: bool) -> float:
    buffer, moved = bytearray(MIB), 0
    with socket.create_connection((address, 9), TIMEOUT_S) as stream:
        start = time.perf_counter()
        stream.sendall(b"s" if to_guest else b"z")
        while time.perf_counter() - start < seconds:
            moved += stream.send(buffer) if to_guest else stream.recv_into(buffer)
        if to_guest:
            stream.shutdown(socket.SHUT_WR)
            stream.recv(1)
        return moved / MIB / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each case in a round")
    parser.add_argument("--aio", default="io_uring", choices=["io_uring", "threads"],
                        help="QEMU's disk engine")
    args = parser.parse_args()
    tools, kernel = tools_disk(), stock_kernel().uncompressed
    initrd = initramfs(script(args.seconds), modules=["virtio_mmio", "virtio_blk", "virtio_net"],
                       files=streams())
    # Always, because it makes a bridge.
    if not IN_LAB:
        sys.exit(rerun_in_lab(*sys.argv[1:]))

    with taps(2) as names, Vmm() as vmm:
        ours, theirs = (blank_disk(vmm.folder / name, DISK_MIB) for name in ADDRESSES)
        guests: dict[str, Process] = {}
        guests["vmm"] = vmm.run(
            "--kernel", kernel, "--initrd", initrd, "--disk", ours, "--disk", f"{tools},ro",
            "--net", f"tap={names[0]}", "--cmdline", f"{CMDLINE} address={ADDRESSES['vmm']}")
        guests["vmm"].expect("ready\n")
        guests["QEMU"] = Qemu(
            # With a second I/O APIC, the guest hangs in the lab. It finds the last bus first.
            "-M", "ioapic2=off", "-global", "virtio-mmio.force-legacy=false",
            "-drive", f"id=a,if=none,format=raw,aio={args.aio},file={theirs}",
            "-drive", f"id=b,if=none,format=raw,readonly=on,file.locking=off,file={tools}",
            "-netdev", f"tap,id=n,script=no,downscript=no,ifname={names[1]}",
            "-device", "virtio-blk-device,drive=a,bus=virtio-mmio-bus.2",
            "-device", "virtio-blk-device,drive=b,bus=virtio-mmio-bus.1",
            "-device", "virtio-net-device,netdev=n,bus=virtio-mmio-bus.0",
            kernel=kernel, initrd=initrd, cmdline=f"{CMDLINE} address={ADDRESSES['QEMU']}")
        vmm.adopt(guests["QEMU"])
        guests["QEMU"].expect("ready\n")
        assert not any("failed" in guest.stdout for guest in guests.values()), "a mount failed"

        def contender(name: str) -> Callable[[], dict[str, float]]:
            return lambda: disk_rates(guests[name]) | {
                "TCP to the guest": tcp_rate(ADDRESSES[name], args.seconds, True),
                "TCP from the guest": tcp_rate(ADDRESSES[name], args.seconds, False)}

        results = medians({name: contender(name) for name in guests}, args.rounds)

    table = Table("Devices, with 1 vCPU, an image in the host's memory and no vhost")
    for case, rate in results["vmm"].items():
        table.add(case, "MiB/s", rate, results["QEMU"][case], at_least=1)
    table.print()


if __name__ == "__main__":
    main()
