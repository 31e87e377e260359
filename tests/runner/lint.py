"""Runs the linter of each language on the files that are written in it."""

import functools
import json
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from lab.debian import foreign_root
from lab.paths import ARCH, CACHE, CHECKOUT, build_dir, digest

from .work import Check, Checks, problem_of

# The analyzer gives a function up after this many states. Its default, 225,000, is most of the
# time that linting takes.
_QUICK_ANALYSIS = ["-Xclang", "-analyzer-config", "-Xclang", "max-nodes=30000"]


def project_files() -> list[Path]:
    listing = subprocess.check_output(["git", "ls-files", "-z", "--cached", "--others",
                                       "--exclude-standard"], cwd=CHECKOUT, text=True)
    return [Path(name) for name in listing.split("\0") if (CHECKOUT / name).is_file()]


def _language(path: Path) -> str:
    if path.suffix:
        return {".h": "c", ".bash": "sh"}.get(path.suffix, path.suffix[1:])
    with open(CHECKOUT / path, "rb") as file:
        shebang = re.match(rb"#!.*(sh|py)(?:thon3?)?\b", file.readline(200))
    return shebang[1].decode() if shebang else ""


@functools.cache
def _compile_flags() -> dict[Path, list[str]]:
    """For each file of the native build, the flags that change what its text means."""
    database = build_dir() / "compile_commands.json"
    entries = json.loads(database.read_text())
    return {(build_dir() / entry["file"]).resolve():
            [flag for flag in shlex.split(entry["command"])
             if flag.startswith(("-I", "-D", "-std=", "-ffreestanding"))] for entry in entries}


def _clang_tidy(path: Path, quick: bool) -> str | None:
    source = CHECKOUT / path
    flags = _compile_flags().get(source) or [
        "-std=gnu17", "-D_GNU_SOURCE", "-I.", f"-I{CHECKOUT}", f"-I{CHECKOUT}/vmm/include"]
    for arch, words, cpu in (("arm64", "arm64", "aarch64"),
                             ("amd64", "x86|idle_vms|exit_storm", "x86_64")):
        if arch != ARCH and re.search(words, str(path)):
            flags = [*flags, f"--target={cpu}-linux-gnu", f"--sysroot={foreign_root(arch)}"]
    depth = _QUICK_ANALYSIS if quick else []
    # With comments and macro definitions, this is everything that clang-tidy will see.
    expanded = subprocess.run(["clang", "-E", "-P", "-C", "-dD", *flags, source], cwd=build_dir(),
                              capture_output=True).stdout.replace(bytes(CHECKOUT), b"")
    clean = CACHE / "tidy" / digest(expanded, source.read_bytes(), " ".join(depth),
                                    (CHECKOUT / ".clang-tidy").read_bytes())
    if clean.exists():
        return None
    problem = problem_of("clang-tidy", "--quiet", source, "--", *flags, *depth, cwd=build_dir())
    if problem is None:
        clean.parent.mkdir(parents=True, exist_ok=True)
        clean.touch()
    return problem


def _is_test(path: Path) -> bool:
    return path.name.startswith("test_") or path.parts[:2] == ("tests", "integration")


def _tidy_all(paths: Sequence[Path], quick: bool) -> str | None:
    return "".join(_clang_tidy(path, quick) or "" for path in paths) or None


def linters(files: Sequence[Path] = (), quick: bool = False) -> Checks:
    """The checks of `files`, which are relative to the checkout, or else the whole project."""
    by_language: dict[str, list[Path]] = {"c": [], "sh": [], "py": []}
    for path in files or project_files():
        by_language.get(_language(path), []).append(path)

    checks: list[Check] = []
    mypy_cache = CACHE / "mypy" / digest(CHECKOUT)
    for command, paths in (
            (["clang-format", "--dry-run", "--Werror"], by_language["c"]),
            (["shellcheck"], by_language["sh"]),
            (["/usr/bin/flake8"], by_language["py"]),
            (["/usr/bin/mypy", "--scripts-are-modules", f"--cache-dir={mypy_cache}"],
             [path for path in by_language["py"] if not _is_test(path)])):
        if paths:
            checks.append((os.path.basename(command[0]), functools.partial(
                problem_of, *command, *paths, cwd=CHECKOUT, env=dict(os.environ, PYTHONPATH=""))))

    by_folder: dict[Path, list[Path]] = {}
    for path in by_language["c"]:
        if path.suffix == ".c":
            by_folder.setdefault(path.parent, []).append(path)
    # The largest first, so that the CPUs finish together.
    for folder in sorted(by_folder, key=lambda folder: -len(by_folder[folder])):
        checks.append((f"clang-tidy {folder}",
                       functools.partial(_tidy_all, by_folder[folder], quick)))
    return Checks("lint", checks)
