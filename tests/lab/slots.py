"""Keeps a machine to one lab for each CPU, however many commands want one."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

from .paths import CACHE, locked


@contextlib.contextmanager
def lab_slots(count: int) -> Iterator[None]:
    """Waits until `count` more labs may run. An emulator that is short of CPU trips timeouts."""
    names = [f"lab-{slot}" for slot in range(max(count, os.cpu_count() or 1))]
    with contextlib.ExitStack() as stack:
        # One caller collects at a time, so two cannot each hold half of what they need.
        with locked("lab-queue"):
            free = [stack.enter_context(open(CACHE / "locks" / name, "w")) for name in names]
            while len(names) - len(free) < count:
                for slot in free:
                    with contextlib.suppress(BlockingIOError):
                        fcntl.flock(slot, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        free.remove(slot)
                        break
                else:
                    time.sleep(0.1)
        yield
