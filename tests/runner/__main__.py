"""Parses the commands of ./dev that need more than a shell."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from lab.host import Lab
from lab.kernel import FLAVOURS
from lab.paths import ARCH, CACHE, CHECKOUT, LabError

from . import integration
from .build import build, build_tsan
from .groups import Job, run_group, run_side_by_side, summarize
from .lint import lint
from .unit import fuzz, fuzzer_names, unit_tests

_FUZZ_SECONDS = 60


def _parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"./dev {command}", allow_abbrev=False)
    parser.add_argument("--arch", choices=["amd64", "arm64"], default=ARCH)
    return parser


def _scratch() -> tempfile.TemporaryDirectory[str]:
    """A folder that every lab can write to."""
    CACHE.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="run-", dir=CACHE)


def _test_everything() -> int:
    os.chdir(CHECKOUT)
    built = run_group("build", lambda _: build())
    if built.failed:
        return summarize([built])
    with _scratch() as scratch:
        jobs: dict[str, Job] = {}
        planned = run_group("collect", lambda _: jobs.update(
            integration.jobs(["--durations=5"], Path(scratch))))
        jobs |= {
            "lint": lint,
            "unit": lambda group: unit_tests(group, build()),
            "unit, ThreadSanitizer": lambda group: unit_tests(group, build_tsan()),
            "fuzz": lambda group: fuzz(group, fuzzer_names()),
        }
        return summarize([built, planned, *run_side_by_side(jobs)])


def command_test(argv: list[str]) -> int:
    if not argv:
        return _test_everything()
    parser = _parser("test")
    parser.add_argument("--kernel", choices=FLAVOURS, help="run the chosen tests in this lab")
    args, for_pytest = parser.parse_known_args(argv)
    only = Lab(args.arch, args.kernel or Lab.kernel) if args.kernel or args.arch != ARCH else None
    build(args.arch)
    with _scratch() as scratch:
        jobs = integration.jobs(for_pytest, Path(scratch), only)
        return summarize([run_group(name, job) for name, job in jobs.items()])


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
    workers = len(os.sched_getaffinity(0))
    return summarize([run_group("lint", lambda group: lint(group, files, workers))])


def _choose(kind: str, chosen: list[str], known: list[str]) -> list[str]:
    if unknown := set(chosen) - set(known):
        raise LabError(f"no {kind} '{unknown.pop()}'; choose from: {', '.join(known)}")
    return chosen or known


def command_fuzz(argv: list[str]) -> int:
    seconds = int(argv.pop()) if argv and argv[-1].isdigit() else _FUZZ_SECONDS
    names = _choose("fuzzer", argv, fuzzer_names())
    return summarize([run_group("fuzz", lambda group: fuzz(group, names, seconds))])


def command_bench(argv: list[str]) -> int:
    # A file that runs nothing by itself is a module that benchmarks share.
    scripts = {path.stem: path for path in sorted(CHECKOUT.glob("tests/bench/*.py"))
               if "__main__" in path.read_text()}
    names = _choose("benchmark", argv[:1], list(scripts))
    build(_parser("bench").parse_known_args(argv[1:] if "--arch" in argv else [])[0].arch)
    statuses = [subprocess.call([sys.executable, scripts[name], *argv[1:]]) for name in names]
    return 1 if any(statuses) else 0


def command_demo(argv: list[str]) -> int:
    from harness.host import boots_linux

    arch = _parser("demo").parse_args(argv).arch
    print(f"Building for {arch}.", flush=True)
    build(arch)
    command = ["/usr/bin/python3", "-u", "-m", "runner.demo"]
    if arch == ARCH and boots_linux():
        return subprocess.call(command)
    print(f"This host's KVM cannot run {arch} Linux guests, so the demo runs in the lab: an "
          "emulated\nhost with KVM of its own. Its times are those of an emulator.", flush=True)
    return Lab(arch).run(command)


def main() -> int:
    commands = {"test": command_test, "soak": command_soak, "build": command_build,
                "lint": command_lint, "fuzz": command_fuzz, "bench": command_bench,
                "demo": command_demo}
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    try:
        return commands[sys.argv[1]](sys.argv[2:])
    except LabError as error:
        print(f"dev: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
