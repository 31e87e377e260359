"""Runs the fuzzers."""

import functools
import os
import subprocess

from lab.paths import CACHE, CHECKOUT

from .build import build_fuzzers
from .work import Checks, problem_of

_SMOKE_RUNS = 5000
_SMOKE_LIMIT_S = 10


def fuzzer_names() -> list[str]:
    return sorted(path.name.removesuffix("_fuzz.c")
                  for path in CHECKOUT.glob("tests/fuzz/*_fuzz.c"))


def _fuzz(name: str, seconds: int) -> str | None:
    findings = CACHE / "fuzz" / name
    (findings / "corpus").mkdir(parents=True, exist_ok=True)
    seeds = sorted(CHECKOUT.glob(f"tests/fuzz/seeds/{name}/*"))
    command = ["setarch", "-R", str(build_fuzzers() / f"tests/fuzz/{name}_fuzz"),
               f"-artifact_prefix={findings}/", "-timeout=60"]
    env = {"UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1", **os.environ}
    if seconds:
        command += [f"-max_total_time={seconds}", "-print_final_stats=1", f"{findings}/corpus",
                    *{str(seed.parent) for seed in seeds}]
        status = subprocess.call(command, stdin=subprocess.DEVNULL, env=env, cwd=CHECKOUT)
        return f"its input is in {findings}" if status else None
    command += ["-seed=1", f"-runs={_SMOKE_RUNS}", f"-max_total_time={_SMOKE_LIMIT_S}"]
    if seeds:
        command.append("-seed_inputs=" + ",".join(str(s.relative_to(CHECKOUT)) for s in seeds))
    problem = problem_of(*command, env=env, cwd=CHECKOUT)
    return problem and problem[-20000:]


def fuzzers(names: list[str], seconds: int = 0) -> Checks:
    """With `seconds`, each explores and keeps its corpus; without, makes a short repeatable run."""
    return Checks("fuzz", [(name, functools.partial(_fuzz, name, seconds)) for name in names])


def fuzzers_build() -> Checks:
    """To have them ready by the time that they run."""
    def make() -> None:
        build_fuzzers()

    return Checks("fuzz", [("building", make)])
