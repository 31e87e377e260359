"""What the running kernel lacks, for tests that then expect a refusal."""

import os
import re
from typing import Any

from .vm import Vm, Vmm

RELEASE = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
NO_EXITS = "exit mode needs userfaultfd's poison markers; use Linux 6.6 or later"


def checks(vmm: Vmm, **options: Any) -> dict[str, Any]:
    """The doctor's, by name."""
    return {check["name"]: check for check in vmm.json("doctor", check=False, **options)["checks"]}


def has_exits(vmm: Vmm) -> bool:
    """Whether --faults exit can work. A kernel that is new enough is given no choice."""
    return RELEASE >= (6, 6) or checks(vmm)["uffd_poison"]["result"] == "ok"


def check_exits_are_refused(source: Vm, mode: str = "postcopy") -> None:
    """A migration to a target in exit mode fails with the remedy, and leaves the guest running."""
    target = source.vmm.receive("--faults", "exit")
    done = source.control("migrate", target.address, "--mode", mode, check=False)
    assert done.returncode == 1 and NO_EXITS in done.stderr, done.stderr
    assert target.wait() == 1 and source.stats()["state"] == "running"
