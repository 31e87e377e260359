"""QEMU's smallest machine on KVM: the benchmarks' peer, and a second opinion on a host."""

import json
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lab.paths import ARCH

from .process import TIMEOUT_S, Process

_MACHINE = {
    # Without a real-time clock, Linux would spend seconds looking for one.
    "amd64": "qemu-system-x86_64 -M microvm,rtc=on,x-option-roms=off,pcie=off,usb=off",
    "arm64": "qemu-system-aarch64 -M virt,gic-version=3",
}[ARCH]


class Qemu(Process):
    """Boots a guest with its serial port on stdin and stdout. `args` are further options."""

    def __init__(self, *args: object, kernel: Path | str, initrd: Path | str = "",
                 cmdline: str = "", cpus: int = 1, memory_mib: int = 256,
                 pass_fds: Sequence[int] = ()) -> None:
        self.events: list[Any] = []
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(TIMEOUT_S)
        self._replies = self._socket.makefile("rb")
        self._greeted = False
        if ARCH == "arm64":
            cmdline = cmdline.replace("ttyS0", "ttyAMA0")
        with theirs:
            super().__init__([
                *_MACHINE.split(), "-accel", "kvm", "-cpu", "host", "-smp", cpus, "-m", memory_mib,
                "-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
                "-serial", "stdio", "-kernel", kernel, "-append", cmdline,
                *(["-initrd", initrd] if initrd else []),
                "-chardev", f"socket,id=qmp,fd={theirs.fileno()}", "-mon", "qmp,mode=control",
                *args], pass_fds=[theirs.fileno(), *pass_fds])

    def _receive(self) -> Any:
        line = self._replies.readline()
        assert line, f"QEMU closed its monitor\n{self.report()}"
        message = json.loads(line)
        if "event" in message:
            self.events.append(message)
        return message

    def qmp(self, command: str, arguments: dict[str, Any] | None = None) -> Any:
        """Runs a QMP command and returns its result."""
        if not self._greeted:
            self._greeted = True
            self._receive()
            self.qmp("qmp_capabilities")
        request = {"execute": command, "arguments": arguments or {}}
        self._socket.sendall(json.dumps(request).encode())
        while "event" in (reply := self._receive()):
            pass
        assert "return" in reply, f"{command}: {reply}"
        return reply["return"]

    def event(self, name: str, **data: object) -> Any:
        """Takes the first such event, waiting if need be. Events begin with the first `qmp`."""
        while True:
            for event in self.events:
                if event["event"] == name and data.items() <= event.get("data", {}).items():
                    self.events.remove(event)
                    return event
            self._receive()

    def close(self) -> None:
        super().close()
        self._replies.close()
        self._socket.close()
