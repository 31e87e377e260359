"""A running VM."""

from __future__ import annotations

import contextlib
import os
import secrets
import subprocess
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ._command import Error, call, flags, local, report, words

Path = str | os.PathLike[str]
Command = str | Sequence[str]

_TIMED_OUT = 124
_IDLE = ["/../bin/sh", "-c", "while :; do sleep 86400; done"]  # the guest's own shell


def _remove(name: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(Error):  # it has ended by itself
            call("stop", name)
        call("logs", name, "--delete")


def _argv(command: Command) -> list[str]:
    return ["/bin/sh", "-c", command] if isinstance(command, str) else list(command)


class Sandbox:
    """Ends, with its forks, at close(), at the end of a `with` block, or with the program."""

    def __init__(self, name: str) -> None:
        """Takes charge of the running VM that has this name."""
        self.name = name
        self._forks: list[Sandbox] = []
        self._remove = weakref.finalize(self, _remove, name, os.getpid())

    @classmethod
    def _launch(cls, verb: str, options: Mapping[str, object], *rest: str) -> Sandbox:
        options = {"name": f"sandbox-{secrets.token_hex(6)}", **options}
        return cls(call(verb, "--detach", *flags(options), *rest).removesuffix("\n"))

    @classmethod
    def start(cls, image: Path | None = None, command: Sequence[str] | None = None, *,
              idle: bool = False, **options: object) -> Sandbox:
        """Runs an image, or else the default guest. `options` are the flags of `vmm run`.

        The VM ends when its command does, which by default is the image's. With `idle` it has none.
        """
        if idle and image:
            command, options = _IDLE, {**options, "entrypoint": ""}
        return cls._launch("run", {"image": image, **options}, *(["--",
                                                                  *command] if command else []))

    @classmethod
    def restore(cls, snapshot: Path, **options: object) -> Sandbox:
        """`options` are the flags of `vmm restore`."""
        return cls._launch("restore", options, local(snapshot))

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with contextlib.ExitStack() as ending:
            ending.callback(self._remove)
            for fork in self._forks:
                ending.callback(fork.close)

    def keep(self) -> str:
        """Lets the VM outlive its parent, its `with` block and the program. Returns its name."""
        self._remove.detach()
        return self.name

    def _exec_words(self, command: Command, **options: object) -> list[str]:
        return words("exec", self.name, *flags(options), "--", *_argv(command))

    def popen(self, command: Command, *, env: Mapping[str, str] | None = None,
              cwd: str | None = None, user: str | None = None, tty: bool = False,
              **popen: Any) -> subprocess.Popen[Any]:
        """Starts a command. Its streams are pipes, unless `popen` says otherwise."""
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(self._exec_words(command, env=env, workdir=cwd, user=user, tty=tty),
                                **(pipes | popen))

    def exec(self, command: Command, *, input: str | bytes | None = None,
             env: Mapping[str, str] | None = None, cwd: str | None = None, user: str | None = None,
             timeout: float | None = None, text: bool = True,
             check: bool = False) -> subprocess.CompletedProcess[Any]:
        """As subprocess.run(), with the output captured. A string is run by the guest's shell."""
        limit = None if timeout is None else f"{max(1, round(timeout * 1000))}ms"
        started = time.monotonic()
        done = subprocess.run(
            self._exec_words(command, env=env, workdir=cwd, user=user, timeout=limit),
            input=input.encode() if isinstance(input, str) else input or b"", capture_output=True)
        if (timeout is not None and done.returncode == _TIMED_OUT
                and time.monotonic() - started >= timeout):
            raise subprocess.TimeoutExpired(command, timeout, done.stdout, done.stderr)
        output, errors = (data.decode(errors="replace") if text else data
                          for data in (done.stdout, done.stderr))
        result = subprocess.CompletedProcess(command, done.returncode, output, errors)
        if check:
            result.check_returncode()
        return result

    def upload(self, source: Path, destination: str) -> None:
        """A file or a folder, by the rules of `vmm cp`."""
        call("cp", local(source), f"{self.name}:{destination}")

    def download(self, source: str, destination: Path) -> None:
        call("cp", f"{self.name}:{source}", local(destination))

    def _own_shell(self, script: str, path: str, data: bytes = b"") -> bytes:
        done = self.exec([_IDLE[0], "-c", script, "sh", path], input=data, text=False)
        if done.returncode:
            raise Error(f"{path}: {done.stderr.decode(errors='replace').strip()}")
        return bytes(done.stdout)

    def write(self, path: str, data: str | bytes) -> None:
        self._own_shell('mkdir -p -- "$(dirname -- "$1")" && cat >"$1"', path,
                        data.encode() if isinstance(data, str) else data)

    def read(self, path: str) -> bytes:
        return self._own_shell('cat <"$1"', path)

    def _fork(self, options: Mapping[str, object]) -> list[Sandbox]:
        options = {"name": f"fork-{secrets.token_hex(6)}", **options}
        children = [Sandbox(child["name"])
                    for child in report("fork", self.name, *flags(options))["children"]]
        self._forks += children
        return children

    def fork(self, **options: object) -> Sandbox:
        """A running copy. `options` are the flags of `vmm fork`."""
        return self._fork(options)[0]

    def forks(self, count: int, **options: object) -> list[Sandbox]:
        """Several, of one instant, which share their memory."""
        return self._fork({"count": count, **options})

    def checkpoint(self, tag: str = "default") -> None:
        call("checkpoint", self.name, "--", tag)

    def rollback(self, tag: str | None = None) -> None:
        call("rollback", self.name, *(["--", tag] if tag else []))

    def snapshot(self, path: Path, **options: object) -> dict[str, Any]:
        return report("snapshot", self.name, local(path), *flags(options))

    def migrate(self, address: str, **options: object) -> dict[str, Any]:
        """Hands the VM to a `vmm receive`, after which it is no longer this object's to end."""
        result = report("migrate", self.name, address, *flags(options))
        with contextlib.suppress(Error):  # on this host, the name has gone along
            if self._remove.detach():
                call("logs", self.name, "--delete")
        return result

    def stats(self) -> dict[str, Any]:
        return report("stats", self.name)

    def logs(self) -> str:
        return call("logs", self.name)
