"""Parses the commands of ./dev that need more than a shell."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from harness.host import boots_linux, can_open
from harness.images import redis_image
from harness.servers import conda_programs
from lab.host import Lab
from lab.kernel import FLAVOURS
from lab.paths import ARCH, CHECKOUT, LabError

from .build import build
from .fuzz import fuzzer_names, fuzzers, fuzzers_build
from .integration import places
from .lint import linters
from .report import Report
from .work import Queue, work_through

_FUZZ_SECONDS = 60


def _parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"./dev {command}", allow_abbrev=False)
    parser.add_argument("--arch", choices=["amd64", "arm64"], default=ARCH)
    return parser


def _run(queue: Queue[Any], threads: int = 0) -> int:
    report = Report()
    work_through([queue], report, threads)
    return report.summarize()


def _hide_kvm() -> None:
    """Starts this command again in a mount namespace where /dev/kvm cannot be opened."""
    as_user = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
    os.execvp("unshare", ["unshare", "--mount", *as_user, "sh", "-ec",
                          'mount --bind -o nodev /dev/kvm /dev/kvm; exec "$@"', "sh",
                          *sys.orig_argv])


def command_test(argv: list[str]) -> int:
    parser = _parser("test")
    parser.add_argument("--kernel", choices=FLAVOURS, help="run the chosen tests in this lab")
    parser.add_argument("--all", action="store_true", help="run the slow tests too")
    parser.add_argument("--no-kvm", action="store_true", help="hide this machine's KVM")
    args, for_pytest = parser.parse_known_args(argv)
    if args.no_kvm and can_open("/dev/kvm"):
        _hide_kvm()
    if args.kernel or args.arch != ARCH:
        for_pytest.append(f"--only-in={args.arch} {args.kernel or Lab.kernel}")
    if not for_pytest:
        os.chdir(CHECKOUT)
    report = Report()
    with report.doing("preparing", "building"):
        build()
    queues: list[Queue[Any]] = [*places(for_pytest + ["--all"] * args.all, report)]
    fillers = []
    if not for_pytest:
        fillers = [fuzzers_build(), linters(quick=not args.all)]
        queues.append(fuzzers(fuzzer_names()))
    work_through(queues, report, fillers=fillers)
    return report.summarize()


def command_soak(argv: list[str]) -> int:
    return command_test(["--soak", *argv])


def command_build(argv: list[str]) -> int:
    print(build(_parser("build").parse_args(argv).arch))
    return 0


def command_lint(argv: list[str]) -> int:
    files = []
    for name in argv:
        path = Path(name).resolve()
        if not path.exists() or not path.is_relative_to(CHECKOUT):
            raise LabError(f"{name} is not in the checkout")
        files += [item.relative_to(CHECKOUT) for item in (path, *path.rglob("*")) if item.is_file()]
    build()  # clang-tidy takes its flags from the build.
    return _run(linters(files))


def _choose(kind: str, chosen: list[str], known: list[str]) -> list[str]:
    if unknown := set(chosen) - set(known):
        raise LabError(f"no {kind} '{unknown.pop()}'; choose from: {', '.join(known)}")
    return chosen or known


def command_fuzz(argv: list[str]) -> int:
    seconds = int(argv.pop()) if argv and argv[-1].isdigit() else _FUZZ_SECONDS
    names = _choose("fuzzer", argv, fuzzer_names())
    return _run(fuzzers(names, seconds), threads=1)


def command_bench(argv: list[str]) -> int:
    # A file that runs nothing by itself is a module that benchmarks share.
    scripts = {path.stem: path for path in sorted(CHECKOUT.glob("tests/bench/*.py"))
               if "__main__" in path.read_text()}
    names = _choose("benchmark", argv[:1], list(scripts))
    build(_parser("bench").parse_known_args(argv[1:] if "--arch" in argv else [])[0].arch)
    statuses = [subprocess.call([sys.executable, scripts[name], *argv[1:]]) for name in names]
    return 1 if any(statuses) else 0


def command_demo(argv: list[str]) -> int:
    arch = _parser("demo").parse_args(argv).arch
    print(f"Building for {arch}.", flush=True)
    build(arch)
    if arch == ARCH:
        redis_image()  # converted here, where that is quick
    command = ["/usr/bin/python3", "-u", "-m", "runner.demo"]
    if arch == ARCH and boots_linux():
        return subprocess.call(command)
    print(f"This host's KVM cannot run {arch} Linux guests, so the demo runs in the lab: an "
          "emulated\nhost with KVM of its own. Its times are those of an emulator.", flush=True)
    return Lab(arch).run(command)


def command_cluster(argv: list[str]) -> int:
    _parser("cluster").parse_args(argv)
    conda_programs()
    build()
    redis_image()
    command = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc",
               "/usr/bin/python3", "-u", "-m", "runner.cluster"]
    if not os.geteuid() and boots_linux():
        return subprocess.call(command)
    print("Without root and a KVM that can run Linux, the cluster runs in the lab: an emulated\n"
          "host with KVM of its own. That takes some minutes.", flush=True)
    return Lab(memory_mib=6144).run(command)


def main() -> int:
    commands = {"test": command_test, "soak": command_soak, "build": command_build,
                "lint": command_lint, "fuzz": command_fuzz, "bench": command_bench,
                "demo": command_demo, "cluster": command_cluster}
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    # Under nohup, or in a script's background, the programs under test would ignore them too.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    try:
        return commands[sys.argv[1]](sys.argv[2:])
    except LabError as error:
        print(f"dev: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
