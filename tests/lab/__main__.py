"""./dev lab: runs a command on an emulated host with hardware-style KVM."""

import argparse
import re
import signal
import sys

from .host import Lab
from .kernel import FLAVOURS
from .paths import ARCH, LabError

LAB_FAILED = 199


def mebibytes(text: str) -> int:
    size = re.fullmatch(r"(\d+(?:\.\d+)?)(?:([MG])(?:i?B)?)?", text, re.IGNORECASE)
    if not size:
        raise argparse.ArgumentTypeError(f"'{text}' is not a size such as 512M or 4G")
    return int(float(size[1]) * (1024 if size[2] in ("g", "G") else 1))


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="./dev lab", description="Runs COMMAND on an emulated host with hardware-style KVM.",
        epilog=f"The exit status is COMMAND's, or {LAB_FAILED} if the lab itself failed.")
    parser.add_argument("--arch", choices=["amd64", "arm64"], default=ARCH)
    parser.add_argument("--kernel", choices=FLAVOURS, default=Lab.kernel)
    parser.add_argument("--cpus", type=int, default=Lab.cpus, metavar="N")
    parser.add_argument("--memory", type=mebibytes, default=Lab.memory_mib, metavar="SIZE")
    parser.add_argument("--cpu", default=Lab.cpu, metavar="MODEL", help="one of QEMU's models")
    parser.add_argument("--icount", action="store_true", help="run on an instruction clock")
    parser.add_argument("command", nargs="+", metavar="COMMAND")
    args = parser.parse_args()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    try:
        lab = Lab(args.arch, args.kernel, args.cpus, args.memory, args.cpu, args.icount)
        return lab.run(args.command, stdin=0)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except LabError as error:
        print(f"lab: {error}", file=sys.stderr)
        return LAB_FAILED


if __name__ == "__main__":
    sys.exit(main())
