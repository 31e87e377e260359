"""Snapshots that an earlier build wrote. A folder's name begins with its version and host."""

import re
import shutil

import pytest

from harness import CHECKOUT
from harness.snapshots import MIB, ask

FOLDERS = sorted(path.parent for path in CHECKOUT.glob("tests/fixtures/snapshots/*/diff.gz"))
OTHER_HOST = ("architecture is|page size of|CPU vendor|CPU feature|physical address bits|"
              "TSC frequency|refuses the VM's MSR|counter frequency|CPU register")


def test_every_fixture_is_verified_on_any_host(vmm):
    assert FOLDERS
    for folder in FOLDERS:
        base, diff = (vmm.json("inspect", folder / name) for name in ("base.gz", "diff.gz"))
        assert folder.name.startswith(f"{diff['format_version']}-{diff['arch']}")
        assert diff["verified"] and diff["base_id"] == base["id"]
        assert (diff["cpus"], diff["memory_bytes"]) == (2, 4 * MIB)
        assert [device["id"] for device in diff["devices"]] == ["disk0", "vsock", "rng", "balloon"]


@pytest.mark.parametrize("folder", [
    pytest.param(folder, id=folder.name, marks=[pytest.mark.arm64] * ("arm64" in folder.name))
    for folder in FOLDERS])
def test_a_fixture_is_restored_where_the_cpu_allows(vmm, tmp_path, folder):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (disk := tmp_path / "disk").write_bytes(bytes(MIB))
    tried = vmm("restore", copy / "base.gz", "--disk", disk, input="q", check=False)
    if tried.returncode == 1 and re.search(OTHER_HOST, tried.stderr):
        pytest.skip(tried.stderr.strip())
    assert tried.returncode == 0 and " bad=0 passes=0 " in tried.stdout, tried
    vm = vmm.restore(copy / "diff.gz", "--disk", disk)
    assert ask(vm, "c")["passes"] == 1
    ask(vm, "v")
