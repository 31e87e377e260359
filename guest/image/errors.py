"""Failures that are told in one line, and the helper programs that can cause them."""

import os
import shutil
import sys


class Failure(Exception):
    """Its text names the cause and, if there is one, the remedy."""


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def progress(text: str) -> None:
    """Only for a person, since the standard streams are the guest's command's too."""
    if sys.stderr.isatty():
        print(printable(text), file=sys.stderr, flush=True)


def program(name: str, package: str) -> str:
    if path := shutil.which(name, path=os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"):
        return path
    raise Failure(f"{name} is missing; install Debian's {package} package")


def last_line(output: bytes) -> str:
    return (output.decode(errors="replace").strip().splitlines() or ["it says nothing"])[-1]
