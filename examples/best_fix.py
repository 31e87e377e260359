"""Tries three fixes of a program in three forks, and keeps the one whose tests pass.

Usage: python3 best_fix.py IMAGE [FLAG=VALUE...]    (any image with a shell)
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from libvmm import Sandbox

PROGRAM = 'echo $(($1 % 4 == 0))\n'
TESTS = 'for case in 2024:1 2023:0 1900:0 2000:1; do\n' \
        '    [ "$(sh leap.sh "${case%:*}")" = "${case#*:}" ] || exit\ndone\n'
FIXES = [
    'echo $(($1 % 4 == 0 && $1 % 100 != 0))\n',
    'echo $(($1 % 4 == 0 && $1 % 100 != 0 || $1 % 400 == 0))\n',
    'echo $(($1 % 400 == 0))\n',
]


def passes(sandbox: Sandbox, program: str) -> bool:
    sandbox.write("/work/leap.sh", program)
    return sandbox.exec(["sh", "tests.sh"], cwd="/work", timeout=60).returncode == 0


def main(image: str, *settings: str) -> None:
    options: dict[str, Any] = dict(setting.split("=", 1) for setting in settings)
    with Sandbox.start(image, idle=True, **options) as base:
        base.write("/work/tests.sh", TESTS)
        print("the program", "passes" if passes(base, PROGRAM) else "fails")

        forks = base.forks(len(FIXES))
        with ThreadPoolExecutor() as pool:
            results = list(pool.map(passes, forks, FIXES))
        for number, passed in enumerate(results, 1):
            print("fix", number, "passes" if passed else "fails")
        print("kept", forks[results.index(True)].keep())


if __name__ == "__main__":
    main(*sys.argv[1:])
