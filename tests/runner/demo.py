"""Boots stock Debian Linux, moves it to a second monitor by postcopy, and watches it carry on."""

import sys

from harness import Vm, Vmm, linux_args, migrate

_GUEST = """
    echo "guest: Linux $(uname -r) on $(uname -m) with $(nproc) CPUs"
    dd if=/dev/urandom of=/tmp/data bs=1M count=16 2>/dev/null
    round=0
    while :; do
        round=$((round + 1))
        sum=$(md5sum </tmp/data | cut -d' ' -f1)
        echo "guest: round $round, up $(cut -d' ' -f1 /proc/uptime) s, 16 MiB in RAM sum to $sum"
        sleep 0.5
    done
"""


def _watch(vm: Vm, side: str) -> set[str]:
    """Shows a few of the guest's rounds, and returns their checksums."""
    checksums = set()
    for _ in range(3):
        line = vm.expect(r"(guest: round .* sum to (\w+))\n")
        print(f"  [{side}] {line[1]}")
        checksums.add(line[2])
    return checksums


def main() -> int:
    with Vmm() as vmm:
        print("\n$ vmm run --kernel vmlinux --initrd initrd --cpus 2 --memory 256M")
        source = vmm.run(*linux_args(_GUEST), "--cpus", 2, "--memory", "256M")
        print("  [source]", source.expect(r"(guest: Linux .*)\n")[1])
        before = _watch(source, "source")

        print("\n$ vmm receive unix:SOCKET &\n$ vmm migrate VM unix:SOCKET --mode postcopy")
        target, report = migrate(source)
        print(f"  Moved {report['bytes'] / 2**20:.0f} MiB in {report['total_ms']:.0f} ms. "
              f"The guest stood still for {report['downtime_ms']:.1f} ms, then ran on the target\n"
              f"  while its memory arrived; {report['faults']} faults were served on demand. "
              "The source has exited.\n")
        after = _watch(target, "target")

    if len(before | after) != 1:
        print("\nThe guest's memory has changed.", file=sys.stderr)
        return 1
    print("\nThe guest carried on, with its memory intact.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
