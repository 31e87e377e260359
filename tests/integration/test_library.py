"""libvmm as an embedder gets it: installed, or as a Meson subproject."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from harness import CHECKOUT, build_dir

HEADER = CHECKOUT / "vmm/include/libvmm.h"


def sh(*command, **options):
    done = subprocess.run([str(word) for word in command], text=True, stdin=subprocess.DEVNULL,
                          stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}"
    return done.stdout


class Installed:
    def __init__(self, root):
        sh("meson", "install", "-C", build_dir(), "--no-rebuild", "--destdir", root)
        self.root = root
        self.libdir = self.find("libvmm.so").parent
        self.env = dict(os.environ, PKG_CONFIG_PATH=str(self.libdir / "pkgconfig"),
                        LD_LIBRARY_PATH=str(self.libdir))

    def find(self, name):
        return next(self.root.rglob(name))

    def flags(self, *options):
        prefix = self.find("libvmm.h").parents[1]
        return sh("pkgconf", f"--define-variable=prefix={prefix}", "--cflags", "--libs", *options,
                  "libvmm", env=self.env).split()

    def run_example(self, name, *args, libraries=None):
        program = self.root / name
        sh("cc", "-Wall", "-Wextra", "-Werror", CHECKOUT / f"examples/{name}.c", "-o", program,
           *(libraries or self.flags()))
        return sh(program, *args, env=self.env, cwd="/", timeout=120)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return Installed(tmp_path_factory.mktemp("installed"))


def declared():
    return set(re.findall(r"^VMM_API [^(]*?(\w+)\(", HEADER.read_text(), re.M))


@pytest.mark.parametrize("compiler", ["gcc -xc -std=c99", "g++ -xc++ -std=c++11"])
def test_the_header_compiles_alone(installed, compiler):
    header = installed.find("libvmm.h")
    assert sh(*compiler.split(), "-pedantic", "-Wall", "-Wextra", "-fsyntax-only", header) == ""


def test_every_call_is_documented():
    assert not re.findall(r"(?<!\*/\n)^VMM_API .*", HEADER.read_text(), re.M)


def test_the_libraries_export_the_header_and_nothing_else(installed):
    def symbols(*args):
        return set(re.findall(r"^\w+ [B-Z] (\S+)", sh("nm", "--defined-only", *args), re.M))

    shared = installed.find("libvmm.so")
    assert {name.partition("@@LIBVMM_")[0] for name in symbols("-D", shared)} == declared()
    assert all("@@" in name for name in symbols("-D", shared))
    assert symbols(installed.find("libvmm.a")) == declared()
    assert "[libvmm.so.0]" in sh("readelf", "-d", shared)


def test_the_library_keeps_to_itself(installed):
    """No exit, stdio, environment, signal handlers or writable globals."""
    used = set(re.findall(r" U (\w+)", sh("nm", "-D", installed.find("libvmm.so"))))
    assert not used & {"exit", "_exit", "abort", "__assert_fail", "getenv", "printf", "puts",
                       "stderr", "stdout", "perror", "sigaction", "signal", "fork", "system"}
    table = sh("objdump", "-t", installed.find("libvmm.a"))
    assert not re.findall(r" O \.(?:bss|data|data\.rel|data\.rel\.local)\t.*", table)


@pytest.mark.x86
def test_the_abi_is_the_released_one(installed):
    assert sh(CHECKOUT / "tests/abi/check", installed.find("libvmm.so")) == ""


def test_the_boot_example(installed):
    assert "hello cpus=2" in installed.run_example("boot")


def test_the_boot_example_linked_statically(installed):
    libraries = [str(installed.find("libvmm.a")) if flag == "-lvmm" else flag
                 for flag in installed.flags("--static")]
    assert "hello cpus=2" in installed.run_example("boot", libraries=libraries)
    assert "libvmm" not in sh("readelf", "-d", installed.root / "boot")


def test_the_migrate_example(installed):
    output = installed.run_example("migrate")
    assert re.search(r"done pages=\d+ bad=0 ", output) and "migrated in" in output


def test_the_page_source_example(installed, tmp_path):
    output = installed.run_example("page_source", tmp_path / "snapshot", tmp_path / "memory")
    assert re.search(r"done pages=\d+ bad=0 ", output)
    assert int(re.search(r"served (\d+) bytes", output)[1]) > 0


def test_use_as_a_meson_subproject(tmp_path):
    (tmp_path / "subprojects").mkdir()
    (tmp_path / "subprojects/libvmm").symlink_to(CHECKOUT)
    (tmp_path / "boot.c").write_text((CHECKOUT / "examples/boot.c").read_text())
    (tmp_path / "meson.build").write_text(
        "project('user', 'c')\nexecutable('boot', 'boot.c', dependencies: dependency('libvmm'))\n")
    sh("meson", "setup", "--force-fallback-for=libvmm", "--buildtype=plain", "build", cwd=tmp_path)
    sh("ninja", "-C", "build", "boot", cwd=tmp_path)
    assert "hello cpus=2" in sh(tmp_path / "build/boot")


def create_and_destroy(cycles):
    program = Path(build_dir(), "tests/unit/library_test")
    return sh(program, "creating_*", env=dict(os.environ, VMM_TEST_CYCLES=str(cycles),
                                              GLIBC_TUNABLES="glibc.malloc.tcache_count=0"))


@pytest.mark.timeout(600)
def test_a_thousand_vms_leak_nothing():
    assert "[  PASSED  ] 1 test(s)" in create_and_destroy(1000)


@pytest.mark.soak
@pytest.mark.arm64
def test_three_hundred_vms_that_each_ran_leak_nothing():
    assert "[  PASSED  ] 1 test(s)" in create_and_destroy(750)  # two in five run
