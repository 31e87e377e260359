"""Drives the vmm executable."""

import contextlib
import itertools
import json
import os
import select
import signal
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from lab.paths import build_dir

from .process import TIMEOUT_S, Process, wait_until


def _built_executable() -> Path:
    """Asks Meson, which decides the layout of the build folder."""
    installed = json.loads((build_dir() / "meson-info/intro-installed.json").read_text())
    for built, destination in installed.items():
        if destination.endswith("/bin/vmm"):
            return Path(built)
    raise FileNotFoundError(f"{build_dir()} has no vmm executable")


def threads_vmm() -> Path:
    """The executable whose built-in guest runs on plain threads, and needs no KVM."""
    return build_dir() / "tests/threads/vmm-threads"


class Vmm:
    """The executable, and everything started through it. It can be used as a path."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or _built_executable()
        self.processes: list[Process] = []
        self._cleanup = contextlib.ExitStack()
        # Short, because the path of a socket is limited to 107 bytes.
        self.folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="vmm")))
        self.env = dict(os.environ, XDG_RUNTIME_DIR=str(self.folder),
                        XDG_DATA_HOME=str(self.folder / "data"),
                        XDG_CACHE_HOME=str(self.folder / "cache"))
        # Where the test's own executables find it.
        self.env["PATH"] += f":{build_dir()}/vmm/store"
        self._serial = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    def socket_path(self) -> Path:
        """A fresh path in the private folder."""
        return self.folder / f"{next(self._serial)}.sock"

    def __call__(self, *args: object, check: bool = True, prefix: Sequence[object] = (),
                 **run: Any) -> subprocess.CompletedProcess[Any]:
        """Runs `PREFIX vmm ARGS` to its end; `run` goes to subprocess.run."""
        options: dict[str, Any] = {"text": True, "timeout": TIMEOUT_S, "env": self.env,
                                   "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        if "input" not in run:
            options["stdin"] = subprocess.DEVNULL
        done = subprocess.run([str(word) for word in (*prefix, self, *args)], **(options | run))
        if check and done.returncode:
            raise AssertionError(f"{done.args} exited with {done.returncode}\n"
                                 f"{done.stdout}{done.stderr}")
        return done

    def json(self, *args: object, **options: Any) -> Any:
        """Runs `vmm ARGS --json` and parses its output."""
        return json.loads(self(*args, "--json", **options).stdout)

    def spawn(self, *args: object, prefix: Sequence[object] = (), **popen: Any) -> Process:
        """Starts `PREFIX vmm ARGS` in the background."""
        process = Process([*prefix, self, *args], **{"env": self.env, **popen})
        self.adopt(process)
        return process

    def adopt(self, process: Process) -> None:
        """Closes `process` with the rest, and shows its output if the test fails."""
        self.processes.append(self._cleanup.enter_context(process))

    def end_later(self, pidfd: int) -> None:
        """Kills a process that is not a child with the rest."""
        def kill() -> None:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            select.select([pidfd], [], [], TIMEOUT_S)
            os.close(pidfd)

        self._cleanup.callback(kill)

    def adopt_detached(self, vm: object, **options: Any) -> int:
        """Makes a detached VM end with the rest, and returns its monitor's process id."""
        pid = int(self.json("stats", vm, **options)["pid"])
        self.end_later(os.pidfd_open(pid))
        return pid

    def run(self, *args: object, **options: Any) -> "Vm":
        return Vm(self, "run", *args, **options)

    def restore(self, *args: object, **options: Any) -> "Vm":
        return Vm(self, "restore", *args, **options)

    def receive(self, *args: object, address: str = "", **options: Any) -> "Vm":
        """Returns once it is listening, by default on a private Unix socket; see Vm.address."""
        vm = Vm(self, "receive", address or f"unix:{self.socket_path()}", *args, **options)
        vm.address = vm.expect_stderr(r"listening on (.+)\n")[1]
        return vm


class Vm(Process):
    """A foreground `vmm run`, `receive` or `restore` with a control socket of its own."""

    def __init__(self, vmm: Vmm, verb: str, *args: object, prefix: Sequence[object] = (),
                 **popen: Any) -> None:
        self.vmm = vmm
        self.api_sock = vmm.socket_path()
        self.address = ""
        self._ready = False
        super().__init__([*prefix, vmm, verb, "--api-sock", self.api_sock, *args],
                         **{"env": vmm.env, **popen})
        vmm.adopt(self)

    def wait_ready(self) -> None:
        """Waits until the control socket takes connections."""
        def listening() -> bool:
            assert self.running, f"the monitor has exited\n{self.report()}"
            with socket.socket(socket.AF_UNIX) as probe:
                return probe.connect_ex(str(self.api_sock)) == 0

        self._ready = self._ready or wait_until(listening, what="the control socket")

    def control(self, verb: str, *args: object, **options: Any) -> subprocess.CompletedProcess[Any]:
        """Runs `vmm VERB VM ARGS`, with the options of calling a Vmm."""
        self.wait_ready()
        return self.vmm(verb, self.api_sock, *args, **options)

    def json(self, verb: str, *args: object, **options: Any) -> Any:
        return json.loads(self.control(verb, *args, "--json", **options).stdout)

    def stats(self) -> Any:
        return self.json("stats")


def migrate(source: Vm, *args: object, mode: str = "postcopy", receive: Sequence[object] = (),
            address: str = "") -> tuple[Vm, Any]:
    """Moves the guest to a new monitor, and returns that and the migration's report.

    `args` go to `vmm migrate` and `receive` to `vmm receive`. The source must exit cleanly.
    """
    target = source.vmm.receive(*receive, address=address)
    report = source.json("migrate", target.address, "--mode", mode, *args)
    assert report["status"] == "completed", report
    assert source.wait() == 0, source.report()
    return target, report
