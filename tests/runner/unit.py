"""The C tests: cmocka programs under Meson, and the fuzzers."""

import json
import os
import re
from pathlib import Path

from lab.paths import CACHE, CHECKOUT

from .build import build_fuzzers
from .groups import Group, problem_of

_SANITIZERS = {"TSAN_OPTIONS": "halt_on_error=1",
               "UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1"}
_SMOKE_RUNS = 5000
_SMOKE_LIMIT_S = 10


def unit_tests(group: Group, folder: Path) -> None:
    """Counts cmocka's cases, or the whole program where it has none."""
    log = folder / "meson-logs/testlog.json"
    log.unlink(missing_ok=True)
    # GCC's ThreadSanitizer cannot cope with the address randomization of recent kernels.
    problem = problem_of("setarch", "-R", "meson", "test", "-C", folder, "--no-rebuild",
                         "--num-processes=1", "--timeout-multiplier=5",
                         env=_SANITIZERS | dict(os.environ))
    for line in log.read_text().splitlines() if log.exists() else []:
        test = json.loads(line)
        output = test.get("stdout", "") + test.get("stderr", "")
        passed = output.count("[       OK ]")
        # A case gives its reason by printing it before it skips.
        skips = re.findall(r"\[ RUN      \] (\S+)\n((?:[^[].*\n)*)\[  SKIPPED \] \1\n", output)
        group.passed += passed
        group.skipped += [f"{test['name']}: {case}: {why.strip() or 'no reason given'}"
                          for case, why in skips]
        if test["result"] == "SKIP":
            group.skipped.append(f"{test['name']}: {output.strip()}")
        elif test["result"] != "OK":
            group.check(f"{test['name']}: {test['result']}", output[-20000:])
        elif not passed and not skips:
            group.passed += 1
    if problem is not None and not group.failed:
        group.check("meson test", problem)


def fuzzer_names() -> list[str]:
    return sorted(path.name.removesuffix("_fuzz.c")
                  for path in CHECKOUT.glob("tests/fuzz/*_fuzz.c"))


def fuzz(group: Group, names: list[str], seconds: int = 0) -> None:
    """With `seconds`, explores and keeps the corpus; without, makes a short repeatable run."""
    folder = build_fuzzers() / "tests/fuzz"
    for name in names:
        findings = CACHE / "fuzz" / name
        (findings / "corpus").mkdir(parents=True, exist_ok=True)
        seeds = sorted(CHECKOUT.glob(f"tests/fuzz/seeds/{name}/*"))
        command = [str(folder / f"{name}_fuzz"), f"-artifact_prefix={findings}/", "-timeout=60"]
        if seconds:
            command += [f"-max_total_time={seconds}", "-print_final_stats=1", f"{findings}/corpus",
                        *{str(seed.parent) for seed in seeds}]
        else:
            command += ["-seed=1", f"-runs={_SMOKE_RUNS}", f"-max_total_time={_SMOKE_LIMIT_S}"]
            if seeds:
                listed = ",".join(str(seed.relative_to(CHECKOUT)) for seed in seeds)
                command.append(f"-seed_inputs={listed}")
        command = ["setarch", "-R", *command]
        env = _SANITIZERS | dict(os.environ)
        if seconds:
            status = group.call(*command, env=env, cwd=CHECKOUT)
            group.check(name, f"{name} failed; its input is in {findings}" if status else None)
        else:
            problem = problem_of(*command, env=env, cwd=CHECKOUT)
            group.check(name, problem and problem[-20000:])
