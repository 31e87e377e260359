"""An idle Linux guest that has used all its memory: what it holds, and how soon it replies."""

import argparse
import functools
import socket
import statistics
import struct
import tempfile
import time
from pathlib import Path

from harness import Vmm
from harness.aging import MIB, cgroup_of, counters, stats
from harness.bench import Table, in_each_lab
from harness.default_guest import default_guest
from harness.linux import CMDLINE
from harness.linux_load import EXITS_AT_ONCE
from lab.host import Lab

Figures = dict[str, float]

FRAME = struct.Struct("<HHI")
START, EXIT = 1, 6
# Text, which is neither dropped as zeros nor slow to make. The guest keeps all of it.
FILL = """mount -t tmpfs -o size=100% none /tmp; seq 150000 >/tmp/seed
while [ $(awk '/MemFree/ { print $2 }' /proc/meminfo) -gt 20000 ]; do
    cat /tmp/seed /tmp/seed /tmp/seed /tmp/seed >>/tmp/all
done"""


def reply_ms(vsock: Path) -> float:
    """From connecting to the guest's agent until it has run a command."""
    start = time.monotonic()
    with socket.socket(socket.AF_UNIX) as link, link.makefile("rb") as answers:
        link.connect(str(vsock))
        link.sendall(b"CONNECT 1023\n")
        assert answers.readline().startswith(b"OK")
        link.sendall(FRAME.pack(START, 1, 5) + b"true\0")
        assert FRAME.unpack(answers.read(FRAME.size))[:2] == (EXIT, 0)
        return (time.monotonic() - start) * 1000


def wakings(args: argparse.Namespace, *options: str) -> list[Figures]:
    with Vmm() as vmm:
        vmm.env["VMM_GUEST_DIR"] = str(default_guest())
        vsock = vmm.socket_path()
        # The limit is never reached. Its cgroup counts the monitor and the kernel's tables too.
        vm = vmm.run("--memory", args.memory, "--memory-limit", f"{4 * args.memory}M",
                     "--vsock", vsock, "--cmdline", f"{CMDLINE} {EXITS_AT_ONCE}", *options)
        vm.control("exec", "--", "sh", "-ec", FILL)
        cgroup, found = cgroup_of(vm.pid), []
        for _ in range(1 + args.rounds):
            time.sleep(args.rest)
            # Files are the programs, the guest's kernel, and the tmpfs that stands in for a disk.
            held = (int((cgroup / "memory.current").read_text()) -
                    counters(cgroup / "memory.stat")["file"])
            before = stats(vm)
            found.append({"held": held / MIB, "reply": reply_ms(vsock),
                          "refaults": stats(vm)["refaults"] - before["refaults"]})
        vm.kill()
    return found


def measure(args: argparse.Namespace) -> list[list[Figures]]:
    run = functools.partial(wakings, args)
    return [run("--reclaim", "auto", "--cold-store", tempfile.gettempdir()), run()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", type=int, default=512, metavar="MIB")
    parser.add_argument("--rest", type=float, default=30, metavar="SECONDS")
    parser.add_argument("--rounds", type=int, default=5, help="wakings after the first")
    parser.add_argument("--kernels", nargs="+", choices=["stable", "latest"],
                        default=["stable", "latest"])
    args = parser.parse_args()

    default_guest()
    results = in_each_lab({kernel: Lab(kernel=kernel, icount=True) for kernel in args.kernels},
                          lambda: measure(args))
    table = Table(f"A guest of {args.memory} MiB after {args.rest:g} s of rest", "--reclaim auto",
                  "resident", place="in the lab, on an instruction clock")
    for kernel, sides in results.items():
        ours, peer = ({key: [each[key] for each in side] for key in side[0]} for side in sides)
        table.add(f"{kernel}: the most host memory, against {max(peer['held']):.0f} MiB", "MiB",
                  max(ours["held"]), at_most=32)
        table.add_rounds("  the first reply", "ms", ours["reply"][1:], peer["reply"][1:], at_most=3)
        table.add("  its refaults", "", statistics.mean(ours["refaults"][1:]))
        table.add("  the same reply at the very first waking", "ms", ours["reply"][0],
                  peer["reply"][0])
    table.print()


if __name__ == "__main__":
    main()
