"""Debian's Redis under skewed keys: the memory that reclaim gives back, and what that costs."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

from harness import Vmm, wait_until
from harness.aging import MIB, cgroup_of, stats
from harness.bench import Table, alternate, in_each_lab
from harness.linux_load import boot_load, despite_lab_faults, load_args, samples_per_second
from lab.host import Lab

Figures = dict[str, float]

SERVER = "redis-server --port 0 --unixsocket /redis.sock --save '' >/dev/null & "


def load(args: argparse.Namespace) -> list[str]:
    return load_args(f"redis {args.keys} {args.bytes} {args.compression} {round(args.skew * 100)}",
                     SERVER, ["redis-server"])


def one_run(args: argparse.Namespace, snapshot: Path, options: list[str]) -> Figures:
    with Vmm() as vmm:
        # The limit is never reached. Its cgroup counts the monitor and the cold store too.
        vm = vmm.restore(snapshot, "--load", "eager", "--paused", "--memory-limit", "2G", *options)
        wait_until(lambda: bool(stats(vm)["state"] == "paused"))
        vm.control("resume")
        # A default VM's rate does not change with time, and the lab is slow.
        seconds = args.duration / (4 if options else 40)
        rates = [samples_per_second([vm], seconds) for _ in range(4)]
        now, host_bytes = stats(vm), int((cgroup_of(vm.pid) / "memory.current").read_text())
    return {"rate": statistics.mean(rates), "last": rates[-1], "refaults": now["refaults"],
            "memory": host_bytes / MIB, "store": now["cold_store_bytes"] / MIB,
            "huge": 100 * now["huge_bytes"] / now["resident_bytes"]}


def measure(args: argparse.Namespace) -> dict[str, list[Figures]]:
    reclaim = ["--reclaim-after", args.reclaim_after, "--cold-store", tempfile.gettempdir()]
    with tempfile.TemporaryDirectory() as folder:
        snapshot = Path(folder, "snapshot")
        with Vmm() as vmm:
            boot_load(vmm, load(args), "--memory", args.memory).control("snapshot", snapshot,
                                                                        "--pause")
        sides = {"ours": reclaim, "peer": [], "again": []}
        return alternate({name: despite_lab_faults(partial(one_run, args, snapshot, options))
                          for name, options in sides.items()}, args.rounds, warmup=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", type=int, default=256, metavar="MIB")
    parser.add_argument("--keys", type=int, default=30000)
    parser.add_argument("--bytes", type=int, default=4000, help="of a value")
    parser.add_argument("--compression", type=int, default=4, metavar="N")
    parser.add_argument("--skew", type=float, default=1.2, help="the exponent of Zipf's law")
    parser.add_argument("--reclaim-after", default="4s")
    parser.add_argument("--duration", type=float, default=40, metavar="SECONDS")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--kernels", nargs="+", choices=["stable", "latest"],
                        default=["stable", "latest"])
    args = parser.parse_args()

    load(args)
    results = in_each_lab({kernel: Lab(kernel=kernel, icount=True) for kernel in args.kernels},
                          lambda: measure(args))
    table = Table(f"{args.keys:,} values of {args.bytes:,} bytes, skew {args.skew:g}",
                  f"--reclaim-after {args.reclaim_after}", "a default VM",
                  place="in the lab, on an instruction clock")
    for kernel, runs in results.items():
        ours, peer, again = ({key: [run[key] for run in runs[side]] for key in runs[side][0]}
                             for side in ("ours", "peer", "again"))
        table.add_rounds(f"{kernel}: requests from the start", "/s", ours["rate"], peer["rate"],
                         at_least=0.97)
        table.add_rounds("  in the last quarter", "/s", ours["last"], peer["last"])
        table.add_rounds("  a default VM against itself", "/s", again["rate"], peer["rate"])
        table.add_rounds("  host memory at the end, with the cold store in RAM", "MiB",
                         ours["memory"], peer["memory"], at_most=0.6)
        for key, name, unit in (("store", "the cold store", "MiB"), ("refaults", "refaults", ""),
                                ("huge", "resident memory in huge pages", "%")):
            table.add(f"  {name}", unit, statistics.mean(ours[key]))
    table.print()


if __name__ == "__main__":
    main()
