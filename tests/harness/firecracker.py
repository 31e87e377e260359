"""vmm under Firecracker's name and in its jailer, with the bare-metal guest as the kernel."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from lab.paths import build_dir

from .api import Api
from .process import TIMEOUT_S, Process, wait_until
from .vm import Vmm


def workload() -> str:
    return str(build_dir() / "guest/workload.elf")


def config(boot_args: str = "hello", kernel: str = "", **sections: Any) -> dict[str, Any]:
    return {"boot-source": {"kernel_image_path": kernel or workload(), "boot_args": boot_args},
            "machine-config": {"vcpu_count": 1, "mem_size_mib": 32}, **sections}


def image(path: Path, mib: int = 1) -> str:
    with open(path, "ab") as file:
        file.truncate(mib << 20)
    return str(path)


def verify(monitor: Process) -> None:
    monitor.send("v")
    assert monitor.expect(r"verify pages=[1-9]\d* bad=(\d+) ")[1] == "0"


def as_firecracker(vmm: Vmm) -> Path:
    """From now on, `vmm` runs under that name."""
    if vmm.path.name != "firecracker":
        (vmm.folder / "bin").mkdir()
        (link := vmm.folder / "bin/firecracker").symlink_to(vmm.path)
        vmm.path = link
    return vmm.path


class Jail(Api):
    """The folder of a jail, with the guest in it as /kernel, and its monitor's socket."""

    def __init__(self, vmm: Vmm, name: str, user: int = 0) -> None:
        self.root = vmm.folder / "firecracker" / name / "root"
        super().__init__(self.root / "run/firecracker.socket")
        self.root.mkdir(parents=True)
        shutil.copy(workload(), self.root / "kernel")
        self._vmm = vmm
        self.command = [build_dir() / "vmm/jailer", "--id", name, "--uid", user, "--gid", user,
                        "--exec-file", as_firecracker(vmm), "--chroot-base-dir", vmm.folder]

    def enter(self, *args: object) -> Process:
        self._vmm.adopt(process := Process([*self.command, *args]))
        wait_until(lambda: self.answers() or not process.running, what="the control socket")
        assert process.running, process.report()
        return process

    def daemonize(self, *args: object) -> int:
        """Returns the monitor's process id."""
        subprocess.run([str(word) for word in (*self.command, "--daemonize", *args)], check=True,
                       timeout=TIMEOUT_S)
        pid = int((self.root / "firecracker.pid").read_text())
        self._vmm.end_later(os.pidfd_open(pid))
        wait_until(self.answers, what="the control socket")
        return pid
