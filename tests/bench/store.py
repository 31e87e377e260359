"""Stores: what is sent, how soon a VM wakes, and speed beside rclone, all on MinIO. It needs root.

With the argument `sharing`, the stored size of many Linux sandboxes instead.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from harness import Vm, Vmm, migrate
from harness.aging import ask
from harness.bench import Table, alternate, any_vmm, medians, need_linux_host, warm_free_memory
from harness.images import LAB_FLAGS, redis_image, use_image
from harness.migration import make_key
from harness.network import private_network
from harness.s3 import credentials
from harness.servers import conda_programs, rclone, start_s3

SIZE_MIB, HOT_MIB, DELAY_S, SANDBOXES = 1024, 4, 0.02, 20


def delayed(port: int) -> int:
    """Returns the port of a proxy that holds each request up."""
    listener = socket.create_server(("127.0.0.1", 0))

    def requests(client: socket.socket, server: socket.socket) -> None:
        with contextlib.suppress(OSError), client, server:
            while data := client.recv(1 << 20):
                if data.startswith((b"GET /", b"PUT /", b"HEAD /", b"DELETE /")):
                    time.sleep(DELAY_S)
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)

    def answers(client: socket.socket, server: socket.socket) -> None:
        room = memoryview(bytearray(1 << 20))
        with contextlib.suppress(OSError):
            while length := server.recv_into(room):
                client.sendall(room[:length])

    def serve() -> None:
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for end, relay in zip(ends, (requests, answers)):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=relay, args=ends, daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
    return int(listener.getsockname()[1])


def guest(vmm: Vmm, mib: int, keys: str) -> Vm:
    vm = vmm.run("--memory", mib + 8, "--builtin", f"memory,size={mib}M,pattern=random,{keys}")
    vm.expect("^ready")
    return vm


def cold(vmm: Vmm, action: Callable[[], Vm | None]) -> Callable[[], float]:
    def measure() -> float:
        shutil.rmtree(vmm.folder / "cache", ignore_errors=True)
        (vmm.folder / "fetched").unlink(missing_ok=True)
        os.sync()
        warm_free_memory(2 * SIZE_MIB)
        start = time.perf_counter()
        vm = action()
        spent_ms = (time.perf_counter() - start) * 1000
        if vm:
            vm.control("stop")
        return spent_ms

    return measure


def first_reply(vmm: Vmm, place: object, *flags: str) -> Vm:
    ask(vm := vmm.restore(place, *flags), "p")
    return vm


def transfers(vmm: Vmm, table: Table) -> None:
    file, serial = vmm.folder / "snapshot", iter(range(1000))
    vm = guest(vmm, SIZE_MIB, f"wait=1,hot={SIZE_MIB * 256 // 100 * 4}K")
    vm.control("snapshot", file)

    def upload() -> None:
        vm.control("snapshot", f"s3://bucket/{next(serial)}/vm")

    def copy(source: object, destination: object) -> Callable[[], None]:
        def run() -> None:
            rclone(vmm, "copyto", "--no-check-dest", source, destination)
        return run

    def download() -> Vm:
        (loaded := vmm.restore("s3://bucket/0/vm", "--load", "eager")).stats()
        return loaded

    times = alternate({"up": cold(vmm, upload), "rclone up": cold(vmm, copy(file,
                                                                            "s3:bucket/file")),
                       "down": cold(vmm, download),
                       "rclone down": cold(vmm, copy("s3:bucket/file", vmm.folder / "fetched"))}, 3)
    for case, way in (("Upload", "up"), ("Download", "down")):
        table.add(f"{case}, against rclone", "MiB/s", SIZE_MIB * 1000 / median(times[way]),
                  SIZE_MIB * 1000 / median(times[f"rclone {way}"]), at_least=0.9)
    first = vm.json("park", "s3://bucket/again/vm")["bytes"]
    again = first_reply(vmm, "s3://bucket/again/vm").json("park", "s3://bucket/again/vm")["bytes"]
    table.add("Parking again after a scattered 1% has changed", "MiB", again / 2**20, first / 2**20,
              at_most=0.03)


def waking(vmm: Vmm, port: int, table: Table) -> None:
    keys, fetched = f"wait=1,hot={HOT_MIB}M,readonly={HOT_MIB // 2}M", vmm.folder / "fetched"
    for name, mib in (("large", SIZE_MIB), ("small", SIZE_MIB // 4)):
        vm = guest(vmm, mib, keys)
        if name == "large":
            vm.control("snapshot", "s3://bucket/large/unknown")
        vm.control("park", f"s3://bucket/{name}/vm")
        first_reply(vmm, f"s3://bucket/{name}/vm").control("park", f"s3://bucket/{name}/vm")
    vmm.env.update(credentials(delayed(port)))

    def download_first() -> Vm:
        rclone(vmm, "copyto", "s3:bucket/file", fetched)
        return first_reply(vmm, fetched)

    times = {name: median(values) for name, values in alternate({
        "large": cold(vmm, lambda: first_reply(vmm, "s3://bucket/large/vm")),
        "small": cold(vmm, lambda: first_reply(vmm, "s3://bucket/small/vm")),
        "peer": cold(vmm, download_first)}, 3).items()}
    unknown = cold(vmm, lambda: first_reply(vmm, "s3://bucket/large/unknown"))()
    vmm.env.update(credentials(port))
    table.add("To the first reply, against downloading first", "ms", times["large"], times["peer"],
              at_most=0.2)
    table.add("The same, against a quarter of the size", "ms", times["large"], times["small"],
              at_most=1.5)
    table.add("The same with no working set known, against downloading first", "ms", unknown,
              times["peer"])


def handover(vmm: Vmm, table: Table) -> None:
    flags = ["--memory", "264M", "--builtin", "memory,size=256M,hot=16M,pattern=random"]
    key, serial = make_key(vmm), iter(range(1000))

    def by_home() -> dict[str, float]:
        home = ["--home", f"s3://bucket/homes/{next(serial)}", "--lease", "2s", *flags]
        (source := vmm.run(*home)).expect("^ready")
        with vmm.run(*home) as target:
            assert source.wait() == 0
            pause_ms = target.stats()["migration"]["downtime_ms"]
            target.control("stop")
        return {"pause": pause_ms}

    def by_hand() -> dict[str, float]:
        (source := vmm.run(*flags)).expect("^ready")
        target, _ = migrate(source, "--key", key, "--disks", mode="auto", address="tcp:127.0.0.1:0",
                            receive=["--key", key])
        with target:
            return {"pause": target.stats()["migration"]["downtime_ms"]}

    found = medians({"home": by_home, "migrate": by_hand})
    table.add("The pause of a handover, against vmm migrate", "ms", found["home"]["pause"],
              found["migrate"]["pause"], at_most=2)


def sharing() -> None:
    """Each has written 1,000 keys of its own to Redis, and saved them to its disk."""
    script = ("until redis-cli ping; do sleep 0.1; done; "
              "head -c 300000 /dev/urandom | base64 -w 400 | "
              "awk '{print \"SET key\" NR, $0} END {print \"SAVE\"}' | redis-cli && sync")
    prepared, peer_bytes = redis_image(), 0
    need_linux_host()
    with Vmm() as vmm, tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        image = use_image(vmm, prepared)
        for number in range(SANDBOXES):
            vm = vmm.run("--image", image, *LAB_FLAGS)
            vm.control("exec", "--", "sh", "-c", script)
            vm.control("snapshot", f"{folder}/file")
            vm.control("park", f"store:{folder}/store/{number}")
            subprocess.run(["zstd", "-3qf", f"{folder}/file"], check=True)
            peer_bytes += os.path.getsize(f"{folder}/file.zst")
        ours = sum(path.stat().st_size for path in Path(folder).glob("store/*/*"))
    table = Table("A store", peer="zstd -3", guest="Linux")
    table.add(f"{SANDBOXES} used sandboxes of one image", "MiB", ours / 2**20, peer_bytes / 2**20,
              at_most=0.25)
    table.print()


def main() -> None:
    if sys.argv[1:] == ["sharing"]:
        return sharing()
    conda_programs()
    table = Table(f"A store on MinIO, and {SIZE_MIB} MiB that do not compress", peer="Against")
    with private_network(), any_vmm() as vmm:
        port = start_s3(vmm)
        transfers(vmm, table)
        waking(vmm, port, table)
        handover(vmm, table)
    table.print()


if __name__ == "__main__":
    main()
