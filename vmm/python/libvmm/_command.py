"""Runs the `vmm` command."""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from typing import Any

Word = str | int | os.PathLike[str]


class Error(Exception):
    """Something that vmm could not do. The text names the cause."""


def words(*arguments: Word) -> list[str]:
    program = shutil.which(os.environ.get("VMM", "vmm"))
    if not program:
        raise Error("there is no vmm command; install it, or give its path in $VMM")
    return [program, *(str(word) if isinstance(word, int) else os.fspath(word)
                       for word in arguments)]


def flags(options: Mapping[str, object]) -> list[str]:
    """As --name=value, so that no value is ever taken for a flag. A list repeats its flag."""
    result = []
    for name, given in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(given, Mapping):
            given = [f"{key}={value}" for key, value in given.items()]
        for value in given if isinstance(given, (list, tuple)) else [given]:
            if value is not None and value is not False:
                result.append(flag if value is True else f"{flag}={value}")
    return result


def local(path: str | os.PathLike[str]) -> str:
    """A path that cannot be mistaken for a flag or for VM:PATH, and keeps a final "/."."""
    return os.path.join(".", path)


def call(*arguments: Word) -> str:
    done = subprocess.run(words(*arguments), stdin=subprocess.DEVNULL, capture_output=True,
                          text=True, errors="replace")
    if done.returncode:
        raise Error(done.stderr.strip() or f"vmm ended with status {done.returncode}")
    return done.stdout


def report(*arguments: Word) -> dict[str, Any]:
    return dict(json.loads(call(*arguments, "--json")))
