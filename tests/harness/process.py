"""A child process whose output can be waited for."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import IO, Any, Self, TypeVar

from lab.paths import IN_LAB

# How long any one wait may take. It only bounds failures, so it is generous.
NATIVE_TIMEOUT_S, LAB_TIMEOUT_S = 60.0, 240.0
TIMEOUT_S = LAB_TIMEOUT_S if IN_LAB else NATIVE_TIMEOUT_S

_T = TypeVar("_T")


def wait_until(condition: Callable[[], _T], timeout: float = TIMEOUT_S, what: str = "") -> _T:
    """Polls until `condition` returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g} s for {what or condition}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return result


class _Output:
    """Collects one stream on a thread of its own, so that the child never blocks on it."""

    def __init__(self, pipe: IO[bytes] | None) -> None:
        self.data = bytearray()
        self.cursor = 0
        self.ended = pipe is None
        self.changed = threading.Condition()
        if pipe:
            threading.Thread(target=self._collect, args=(pipe,), daemon=True).start()

    def _collect(self, pipe: IO[bytes]) -> None:
        with pipe:
            while not self.ended:
                chunk = os.read(pipe.fileno(), 65536)
                with self.changed:
                    self.data += chunk
                    self.ended = not chunk
                    self.changed.notify_all()

    def text(self) -> str:
        return self.data.replace(b"\r", b"").decode(errors="replace")

    def search(self, pattern: str, timeout: float) -> re.Match[str] | None:
        regex = re.compile(pattern, re.MULTILINE)
        with self.changed:
            self.changed.wait_for(lambda: self.ended or regex.search(self.text(), self.cursor),
                                  timeout)
            match = regex.search(self.text(), self.cursor)
        if match:
            self.cursor = match.end()
        return match

    def wait_for_end(self) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.ended, TIMEOUT_S)


class Process:
    """Starts `command`; `popen` goes to subprocess.Popen. Close it, or use it in `with`."""

    def __init__(self, command: Sequence[object], **popen: Any) -> None:
        self.command = [str(word) for word in command]
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.started = time.perf_counter()
        self.popen: subprocess.Popen[bytes] = subprocess.Popen(self.command, **(pipes | popen))
        self.pid = self.popen.pid
        self._stdout = _Output(self.popen.stdout)
        self._stderr = _Output(self.popen.stderr)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def stdout(self) -> str:
        """All of the output so far, without carriage returns."""
        return self._stdout.text()

    @property
    def stdout_bytes(self) -> bytes:
        return bytes(self._stdout.data)

    @property
    def stderr(self) -> str:
        return self._stderr.text()

    @property
    def running(self) -> bool:
        return self.popen.poll() is None

    def expect(self, pattern: str, timeout: float = TIMEOUT_S) -> re.Match[str]:
        r"""Waits for a match in stdout after the previous match.

        A line may arrive in pieces, so end the pattern with \n to be sure of a whole number.
        """
        return self._expect(self._stdout, pattern, timeout)

    def expect_stderr(self, pattern: str, timeout: float = TIMEOUT_S) -> re.Match[str]:
        return self._expect(self._stderr, pattern, timeout)

    def _expect(self, output: _Output, pattern: str, timeout: float) -> re.Match[str]:
        __tracebackhide__ = True
        if match := output.search(pattern, timeout):
            return match
        if output.ended:
            self.wait()
        why = "before the output ended" if output.ended else f"within {timeout:g} s"
        raise AssertionError(f"no {pattern!r} {why}\n{self.report()}")

    def skip_output(self) -> None:
        """Makes `expect` ignore what has been printed so far."""
        self._stdout.cursor = len(self.stdout)

    def send(self, data: str | bytes) -> None:
        assert self.popen.stdin
        self.popen.stdin.write(data.encode() if isinstance(data, str) else data)
        self.popen.stdin.flush()

    def close_stdin(self) -> None:
        if self.popen.stdin:
            with contextlib.suppress(BrokenPipeError):
                self.popen.stdin.close()

    def kill(self, number: int = signal.SIGKILL) -> None:
        self.popen.send_signal(number)

    def wait(self, timeout: float = TIMEOUT_S) -> int:
        """Returns the exit status, once all of the output has been collected."""
        try:
            status = self.popen.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"no exit within {timeout:g} s\n{self.report()}") from None
        self._stdout.wait_for_end()
        self._stderr.wait_for_end()
        return status

    def close(self) -> None:
        """Ends the process, first giving it the chance to tidy up."""
        self.popen.terminate()
        try:
            self.popen.wait(TIMEOUT_S / 20)
        except subprocess.TimeoutExpired:
            self.popen.kill()
            self.popen.wait()
        self.close_stdin()

    def report(self) -> str:
        state = "running" if self.running else f"status {self.popen.returncode}"
        return (f"$ {shlex.join(self.command)}  ({state})\n"
                f"--- stdout\n{self.stdout[-3000:]}\n--- stderr\n{self.stderr[-3000:]}")
