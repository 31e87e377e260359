"""The Debian packages, built from a clone and used by an ordinary user."""

import os
import subprocess

import pytest

from harness import Vmm
from harness.installs import PACKAGES, build_packages, sh
from harness.placement import needs

NOBODY = 65534

pytestmark = needs(build_packages)


@pytest.mark.outside
def test_lintian_accepts_them():
    assert {deb.name.partition("_")[0] for deb in PACKAGES.glob("*.deb")} == {
        "vmm", "libvmm0", "libvmm-dev"}
    sh("lintian", "--allow-root", "--fail-on", "error,warning", *PACKAGES.glob("*.changes"))


@pytest.fixture
def as_nobody():
    """A command prefix: a user who owns the two devices, in a /dev that nothing else sees."""
    if os.geteuid():
        pytest.skip("needs root to become another user")
    nodes = [(name, os.stat(f"/dev/{name}").st_rdev) for name in ("kvm", "userfaultfd", "null")]
    script = "mount -t tmpfs -o mode=755 dev /dev"
    for name, number in nodes:
        script += (f" && mknod /dev/{name} c {os.major(number)} {os.minor(number)}"
                   f" && chown {NOBODY} /dev/{name}")
    return ["unshare", "--mount", "sh", "-c", script + ' && exec "$@"', "sh", "setpriv",
            f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]


def test_an_ordinary_user_boots_and_migrates_with_them(as_nobody):
    with Vmm() as vmm:
        for deb in PACKAGES.glob("*.deb"):
            subprocess.check_call(["dpkg-deb", "-x", deb, vmm.folder / "root"])
        os.chown(vmm.folder, NOBODY, NOBODY)
        vmm.path = vmm.folder / "root/usr/bin/vmm"
        source = vmm.run("--builtin", "memory,wait=1", "--memory", "64M", prefix=as_nobody, cwd="/")
        source.expect("ready")
        assert os.stat(f"/proc/{source.pid}").st_uid == NOBODY
        target = vmm.receive(prefix=as_nobody, cwd="/")
        assert source.json("migrate", target.address, "--mode", "postcopy",
                           prefix=as_nobody)["status"] == "completed"
        target.send("v")
        assert target.expect(r"verify pages=\d+ bad=(\d+) ")[1] == "0"
