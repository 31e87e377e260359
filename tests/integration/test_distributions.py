"""The build and the core, with other versions than Debian 12's."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import CHECKOUT
from harness.host import has_kvm
from lab.host import Lab
from lab.roots import inside, newest_root, oldest_headers

pytestmark = pytest.mark.outside


def attempt(*command, **options):
    return subprocess.run(command, text=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
                          stderr=subprocess.STDOUT, **options)


def succeed(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout[-20000:]
    return done.stdout


def test_all_that_is_too_old_is_named_in_one_line(tmp_path):
    for name, version in (("liburing", "0.7"), ("jansson", "2.12")):
        (tmp_path / f"{name}.pc").write_text(f"Name: {name}\nDescription:\nVersion: {version}\n")
    (tmp_path / "linux").mkdir()
    (tmp_path / "linux/version.h").write_text("#define LINUX_VERSION_CODE 328704\n")
    done = attempt("meson", "setup", tmp_path / "build", CHECKOUT,
                   env=dict(os.environ, PKG_CONFIG_PATH=str(tmp_path), CPATH=str(tmp_path)))
    assert done.returncode == 1
    assert re.findall("ERROR: Problem encountered: (.*)", done.stdout) == [
        "libvmm needs at least Linux headers 5.10 (found 5.4), jansson 2.13 (found 2.12), "
        "liburing 2.0 (found 0.7); see docs/install.md"], done.stdout


def test_the_manual_gives_the_versions_that_meson_asks_for():
    asked = re.findall(r"'(\w+)': '(\d[\d.]*)'", (CHECKOUT / "meson.build").read_text())
    manual = (CHECKOUT / "docs/install.md").read_text().lower()
    assert len(asked) >= 10
    assert [pair for pair in asked if "| %s | %s |" % pair not in manual] == []


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_it_builds_with_the_oldest_kernel_headers(tmp_path):
    headers = oldest_headers()
    folders = os.pathsep.join(map(str, (headers, *headers.glob("*-linux-gnu"))))
    env = dict(os.environ, C_INCLUDE_PATH=folders, CC="gcc")
    succeed("meson", "setup", "--werror", "--buildtype=plain", "-Dtests=false", tmp_path, CHECKOUT,
            env=env)
    succeed("ninja", "--quiet", "-k0", "-C", tmp_path, env=env)
    assert f"{headers}/linux/userfaultfd.h" in succeed("ninja", "-C", tmp_path, "-t", "deps")


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_core_builds_and_passes_in_debian_13():
    root = newest_root()
    # A short path, for the sockets in it.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        scratch = Path(name)
        build = scratch / "build"
        succeed(*inside(root, scratch, ["meson", "setup", "--werror", build]))
        succeed(*inside(root, scratch, ["ninja", "--quiet", "-C", build]))
        for choice in (["-m", "arm64 and not (linux or lab or lab_latest)"],
                       ["-m", "not (linux or lab or lab_latest)", "-k",
                        "test_names or test_plainly or test_api.py and not validator"]):
            command = inside(root, scratch, ["env", f"VMM_BUILD={build}", "python3", "-B", "-m",
                                             "pytest", "-q", *choice])
            if has_kvm():
                print(succeed(*command))
            else:
                assert Lab().run(command) == 0
