"""What the migration tests share."""

import http.client
import json
from pathlib import Path
from typing import Any

from .api import Api
from .process import Process, wait_until
from .vm import Vm, Vmm


def busy_guest(vmm: Vmm, *args: object, memory: str = "32M", keys: str = "") -> Vm:
    """A guest that writes all of its memory at random, and checks each page as it does."""
    vm = vmm.run("--memory", memory, "--builtin", f"memory,pattern=random{keys}", *args)
    vm.expect("ready")
    return vm


def verify(vm: Vm) -> None:
    """The guest runs here, and has never seen a wrong page."""
    vm.send("v")
    assert vm.expect(r"verify .* bad=(\d+) ")[1] == "0", vm.report()


def make_key(vmm: Vmm, name: str = "the key") -> Path:
    vmm("keygen", vmm.folder / name)
    return vmm.folder / name


def start_migration(source: Vm, address: str, *args: object) -> Process:
    source.wait_ready()
    return source.vmm.spawn("migrate", source.api_sock, address, "--json", *args)


def outcome(client: Process) -> Any:
    """The report of a migration, once it has ended."""
    status = client.wait()
    report = json.loads(client.stdout)
    assert status == (report["status"] != "completed"), client.report()
    return report


def phase_of(vm: Vm) -> str | None:
    """None if the VM has no migration, or has exited."""
    try:
        status, report = Api(vm.api_sock).request("GET", "/migration")
    except (OSError, http.client.HTTPException):
        return None
    return str(report["phase"]) if status == 200 else None


def await_phase(vm: Vm, phase: str) -> None:
    wait_until(lambda: phase_of(vm) == phase, what=f"the phase {phase}")
