"""Sandboxes from an image: starts, commands, copies and memory, each beside the plain way."""

import argparse
import os
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from harness import Process, Vmm, wait_until
from harness.bench import Table, alternate, need_linux_host
from harness.images import (LAB_FLAGS, busybox_layer, entry, free_port, prepared, program_layer,
                            use_image)
from lab.host import Lab

LARGE_MIB, SMALL_FILES, SANDBOXES = 64, 10_000, 10


def timed(action: Callable[[], object]) -> Callable[[], float]:
    def measure() -> float:
        start = time.perf_counter()
        action()
        return (time.perf_counter() - start) * 1000

    return measure


def compare(table: Table, case: str, ours: Callable[[], float], peer: Callable[[], float],
            at_most: float, rounds: int = 3, warmup: int = 1) -> None:
    times = alternate({"ours": ours, "peer": peer}, rounds, warmup)
    table.add(case, "ms", median(times["ours"]), median(times["peer"]), at_most=at_most)


def start(vmm: Vmm, image: str, name: str, *words: str) -> int:
    vmm("run", "--image", image, *LAB_FLAGS, "--name", name, "--detach", *words)
    return vmm.adopt_detached(name)


def commands(vmm: Vmm, image: str, table: Table) -> None:
    key, port = vmm.folder / "key", free_port()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    start(vmm, image, "box", "-p", f"{port}:22", "--copy", f"{key}.pub:/root/.ssh/authorized_keys",
          "--", "dropbear", "-RFE")
    wait_until(lambda: "Not backgrounding" in vmm("logs", "box").stdout)
    ssh = ["ssh", "-F", "/dev/null", "-i", str(key), "-p", str(port), "-S", f"{key}.sock", "-o",
           "StrictHostKeyChecking=no", "-o", "UserKnownHostsFile=/dev/null", "root@127.0.0.1"]
    with Process([*ssh, "-MN"]):
        wait_until(Path(f"{key}.sock").exists)
        compare(table, "exec, against ssh with a shared connection",
                timed(lambda: vmm("exec", "box", "--", "true")),
                timed(lambda: subprocess.run([*ssh, "true"], stdin=subprocess.DEVNULL, check=True)),
                1, rounds=15)


def copies(vmm: Vmm, table: Table) -> None:
    def afresh(script: str) -> Callable[[], float]:
        def measure() -> float:
            vmm("exec", "box", "--", "sh", "-c", "rm -rf /in; mkdir /in; sync", timeout=900)
            return timed(lambda: subprocess.run(["sh", "-c", script, vmm], env=vmm.env,
                                                cwd=vmm.folder, check=True))()
        return measure

    (vmm.folder / "large").write_bytes(os.urandom(1 << 20) * LARGE_MIB)
    (vmm.folder / "small").mkdir()
    for number in range(SMALL_FILES):
        (vmm.folder / f"small/{number}").write_text(str(number) * 100)
    for case, name, rounds in ((f"{LARGE_MIB} MiB", "large", 3),
                               (f"{SMALL_FILES:,} small files", "small", 1)):
        compare(table, f"cp of {case}, against tar through exec", afresh(f'"$0" cp {name} box:/in'),
                afresh(f'tar -cf- {name} | "$0" exec box -- tar -C /in -xf-'), 1.1, rounds, 0)
    vmm("stop", "box")


def memory_mib(pids: list[int]) -> float:
    """The monitors' and their porters' shares of what they map, and their page tables."""
    family = [child for pid in pids for child in
              (str(pid), *Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]
    text = "".join(Path(f"/proc/{pid}/{name}").read_text() for pid in family
                   for name in ("smaps_rollup", "status"))
    return sum(map(int, re.findall(r"^(?:Pss|VmPTE):\s+(\d+)", text, re.MULTILINE))) / 1024


def starts(vmm: Vmm, image: str, table: Table) -> None:
    def run(*flags: str) -> Callable[[], float]:
        return timed(lambda: vmm("run", "--image", image, *LAB_FLAGS, *flags, "--", "true"))

    compare(table, "A second run, against a cold boot", run(), run("--no-template"), 0.1, 2)


def work(vmm: Vmm, image: str, table: Table) -> None:
    vmm("run", "--image", image, *LAB_FLAGS, "--", "true")
    pids = [start(vmm, image, "idle0", "--", "sleep", "9999")]
    time.sleep(5)
    one = memory_mib(pids)
    pids += [start(vmm, image, f"idle{n}", "--", "sleep", "9999") for n in range(1, SANDBOXES)]
    time.sleep(5)
    table.add("The memory of one idle sandbox", "MiB", one)
    table.add(f"Of {SANDBOXES}", "MiB", memory_mib(pids), at_most=2 * one + 8 * SANDBOXES)
    for number in range(SANDBOXES):
        vmm("stop", f"idle{number}")
    commands(vmm, image, table)
    copies(vmm, table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["work", "starts"], default="work",
                        help="in the lab, starts are timed on an instruction clock")
    part = parser.parse_args().part
    folder = prepared("bench", [busybox_layer(), program_layer("/usr/sbin/dropbear"),
                                [entry("etc/dropbear/"), entry("root/", mode=0o700)]])
    need_linux_host(Lab(icount=part == "starts"))
    table = Table("Sandboxes", peer="Against", guest="Linux")
    with Vmm() as vmm:
        (starts if part == "starts" else work)(vmm, use_image(vmm, folder), table)
    table.print()


if __name__ == "__main__":
    main()
