"""What earlier builds wrote and run. A fixture's name begins with its version and architecture.

Those that end in -lab are made by fixtures/snapshots/make.sh in X86_LAB, or the usual arm64 lab.
"""

import io
import os
import re
import shutil

import pytest

from harness import CHECKOUT, Vmm, build_dir, linux_args
from harness.cpus import host_cpu, saved_cpu
from harness.migration import busy_guest, verify
from harness.placement import needs
from harness.released import released_vmm
from harness.snapshots import MIB, PAGE_BYTES, X86_LAB, ask
from runner.build import build_for_labs

FIXTURES = CHECKOUT / "tests/fixtures/snapshots"
FOLDERS = sorted(path.parent for path in FIXTURES.glob("1-*/diff.gz"))
MACHINE = os.uname().machine.replace("aarch64", "arm64")


def copy_of(folder, tmp_path):
    """With the disk that its VM expects."""
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "disk").write_bytes(bytes(MIB))
    return copy


def assert_restores(vmm, copy):
    done = vmm("restore", copy / "base.gz", "--disk", copy / "disk", input="q")
    assert " bad=0 passes=0 " in done.stdout
    vm = vmm.restore(copy / "diff.gz", "--disk", copy / "disk")
    assert ask(vm, "c")["passes"] == 1
    ask(vm, "v")


def refusal(vmm, copy):
    done = vmm("restore", copy / "base.gz", "--disk", copy / "disk", check=False)
    assert done.returncode == 1 and not done.stdout, done
    return done.stderr


def test_every_fixture_is_verified_on_any_host(vmm):
    assert {"1-x86_64-lab", "1-arm64-lab"} <= {folder.name for folder in FOLDERS}
    for folder in FOLDERS:
        base, diff = (vmm.json("inspect", folder / name) for name in ("base.gz", "diff.gz"))
        assert folder.name.startswith(f"{diff['format_version']}-{diff['arch']}")
        assert diff["verified"] and diff["base_id"] == base["id"]
        assert (diff["cpus"], diff["memory_bytes"]) == (2, 4 * MIB)
        assert [device["id"] for device in diff["devices"]] == ["disk0", "vsock", "rng", "balloon"]


@pytest.mark.outside
@needs(build_for_labs)
def test_the_x86_fixture_is_restored_in_the_lab_that_made_it(tmp_path):
    script = ('cd "$1" && printf q | "$0" restore base.gz --disk disk && '
              'printf vq | "$0" restore diff.gz --disk disk')
    output = io.BytesIO()
    status = X86_LAB.run(["sh", "-c", script, build_dir("amd64") / "vmm/vmm",
                          copy_of(FIXTURES / "1-x86_64-lab", tmp_path)],
                         stdout=output, stderr=output)
    assert status == 0 and re.fullmatch(
        rb"done .* bad=0 passes=0 .*\nverify pages=[1-9]\d* bad=0 .*\ndone .* bad=0 passes=1 .*\n",
        output.getvalue()), output.getvalue().decode()


@pytest.mark.outside
@pytest.mark.slow
@needs(build_for_labs)
def test_the_fixture_with_a_disk_brings_it_along(tmp_path):
    output = io.BytesIO()
    copy = shutil.copytree(FIXTURES / "2-x86_64-lab", tmp_path / "fixture")
    status = X86_LAB.run(["sh", "-c", 'printf vq | "$0" restore "$1" --disk "$2" && head -n 1 "$2"',
                          build_dir("amd64") / "vmm/vmm", copy / "diff.gz",
                          tmp_path / "new"], stdout=output, stderr=output)
    assert status == 0 and re.fullmatch(
        rb"verify .* bad=0 .*\ndone .* passes=1 .*\nthe first block\n", output.getvalue())


@pytest.mark.no_kvm
def test_the_fixture_of_version_2_is_verified(vmm):
    found = vmm.json("inspect", FIXTURES / "2-x86_64-lab/diff.gz")
    assert found["format_version"] == 2 and found["verified"] and found["devices"][0]["included"]


@pytest.mark.lab
@pytest.mark.arm64
@pytest.mark.parametrize("name", [folder.name for folder in FOLDERS if "arm64" in folder.name])
def test_an_arm64_fixture_is_restored_in_the_arm64_lab(vmm, tmp_path, name):
    copy = copy_of(FIXTURES / name, tmp_path)
    if MACHINE != "arm64":
        assert "architecture is arm64, and this host's is x86_64" in refusal(vmm, copy)
    elif PAGE_BYTES != 4096:
        assert "page size of 4 KiB" in refusal(vmm, copy)
    else:
        assert_restores(vmm, copy)


@pytest.mark.x86
@pytest.mark.parametrize("name", [folder.name for folder in FOLDERS if "x86_64" in folder.name])
def test_an_x86_fixture_is_restored_unless_kvm_itself_says_why_not(vmm, tmp_path, name):
    copy = copy_of(FIXTURES / name, tmp_path)
    guest, host = saved_cpu(copy / "base.gz"), host_cpu()

    def count_named():
        listed, more = re.search(r"that this host lacks: (.*?)(?: and (\d+) more in its log)?;",
                                 refusal(vmm, copy)).groups("0")
        return len(listed.split(", ")) + int(more)

    if guest.vendor != host.vendor:
        assert f"is {guest.vendor}, and this host's is {host.vendor}" in refusal(vmm, copy)
    elif lacking := guest.cpuid_shortfall(host):
        assert count_named() == lacking
    elif not guest.tsc_fits(host):
        assert f"{guest.tsc_khz} kHz, and this host's is {host.tsc_khz} kHz" in refusal(vmm, copy)
    elif lacking := guest.capability_shortfall(host):
        assert count_named() == lacking
    else:
        assert_restores(vmm, copy)


@pytest.fixture
def release():
    with Vmm(released_vmm()) as executable:
        yield executable


def take_over(vmm, source, mode):
    target = vmm.receive()
    assert source.json("migrate", target.address, "--mode", mode)["status"] == "completed"
    assert source.wait() == 0
    return target


@pytest.mark.slow
@needs(released_vmm)
@pytest.mark.parametrize("mode", ["postcopy", "precopy", "auto"])
def test_a_running_vm_comes_over_from_the_release(vmm, release, mode):
    # Precopy ends only if the guest lets it.
    source = busy_guest(release, "--cpus", 2, "--rng", "--balloon",
                        keys=",wait=1" * (mode == "precopy"))
    target = take_over(vmm, source, mode)
    verify(target)
    verify(take_over(vmm, target, mode))


@pytest.mark.slow
@pytest.mark.linux
@needs(released_vmm)
def test_so_does_linux(vmm, release):
    vm = release.run(*linux_args("""
        dd if=/dev/urandom of=/data bs=64k count=16 2>/dev/null
        while echo "memory $(md5sum </data)"; read -r line; do sleep 0.01; done
    """), "--cpus", 2, "--memory", "128M")
    memory = vm.expect(r"^memory (\w+) ")[1]
    for _ in range(2):
        vm = take_over(vmm, vm, "postcopy")
        vm.send("\n")
        assert vm.expect(r"^memory (\w+) ")[1] == memory
