"""libvmm as an embedder gets it: installed, or as a Meson subproject."""

import os
import re

import pytest

from harness import CHECKOUT, build_dir
from harness.installs import INSTALLED, SUBPROJECT, build_as_subproject, install, installed, sh
from harness.placement import needs

HEADER = CHECKOUT / "vmm/include/libvmm.h"

pytestmark = needs(install)


def run_example(name, *args):
    env = dict(os.environ, LD_LIBRARY_PATH=str(installed("libvmm.so").parent))
    return sh(INSTALLED / name, *args, env=env, cwd="/", timeout=120)


def declared():
    return set(re.findall(r"^VMM_API [^(]*?(\w+)\(", HEADER.read_text(), re.M))


@pytest.mark.outside
@pytest.mark.parametrize("compiler", ["gcc -xc -std=c99", "g++ -xc++ -std=c++11"])
def test_the_header_compiles_alone(compiler):
    header = installed("libvmm.h")
    assert sh(*compiler.split(), "-pedantic", "-Wall", "-Wextra", "-Wshadow", "-fsyntax-only",
              header) == ""


@pytest.mark.outside
def test_cpp_can_name_the_structs_that_functions_hide(tmp_path):
    text = HEADER.read_text()
    hidden = declared() & set(re.findall(r"^struct (\w+) \{", text, re.M))
    assert "vmm_migrate" in hidden
    (tmp_path / "user.cc").write_text("#include <libvmm.h>\n" + "".join(
        f"{name}_options a_{name}{{}}; struct {name} b_{name}{{}}; auto c_{name} = &{name};\n"
        for name in hidden))
    assert sh("g++", "-Wall", "-Wshadow", "-fsyntax-only", f"-I{installed('libvmm.h').parent}",
              tmp_path / "user.cc") == ""


@pytest.mark.outside
def test_every_call_is_documented():
    assert not re.findall(r"(?<!\*/\n)^VMM_API .*", HEADER.read_text(), re.M)


@pytest.mark.outside
def test_the_libraries_export_the_header_and_nothing_else():
    def symbols(*args):
        return set(re.findall(r"^\w+ [B-Z] (\S+)", sh("nm", "--defined-only", *args), re.M))

    shared = installed("libvmm.so")
    assert {name.partition("@@LIBVMM_")[0] for name in symbols("-D", shared)} == declared()
    assert all("@@" in name for name in symbols("-D", shared))
    assert symbols(installed("libvmm.a")) == declared()
    assert "[libvmm.so.0]" in sh("readelf", "-d", shared)


@pytest.mark.outside
def test_the_library_keeps_to_itself():
    """No exit, stdio, environment, signal handlers or globals, but for lookups and TLS."""
    used = set(re.findall(r" U (\w+)", sh("nm", "-D", installed("libvmm.so"))))
    assert not used & {"exit", "_exit", "abort", "__assert_fail", "getenv", "printf", "puts",
                       "stderr", "stdout", "perror", "sigaction", "signal", "fork", "system"}
    table = sh("objdump", "-t", installed("libvmm.a"))
    assert re.findall(r" O \.(?:bss|data|data\.rel|data\.rel\.local)\t\w+ (.*)", table) == [
        "kept", "gnutls", "once.0"]


@pytest.mark.outside
@pytest.mark.x86
def test_the_abi_is_the_released_one():
    assert sh(CHECKOUT / "tests/abi/check", installed("libvmm.so")) == ""


def test_the_boot_example():
    assert "hello cpus=2" in run_example("boot")


def test_the_boot_example_linked_statically():
    assert "hello cpus=2" in run_example("boot-static")
    assert "libvmm" not in sh("readelf", "-d", INSTALLED / "boot-static")


def test_the_migrate_example():
    output = run_example("migrate")
    assert re.search(r"done pages=\d+ bad=0 ", output) and "migrated in" in output


def test_the_fork_example():
    assert len(re.findall(r"done pages=\d+ bad=0 ", run_example("fork"))) == 4


def test_the_page_source_example(tmp_path):
    output = run_example("page_source", tmp_path / "snapshot", tmp_path / "memory")
    assert re.search(r"done pages=\d+ bad=0 ", output)
    assert int(re.search(r"served (\d+) bytes", output)[1]) > 0


@needs(build_as_subproject)
def test_use_as_a_meson_subproject():
    assert "hello cpus=2" in sh(SUBPROJECT / "build/boot")


def create_and_destroy(cycles):
    program = build_dir() / "tests/unit/library_test"
    return sh(program, "creating_*", env=dict(os.environ, VMM_TEST_CYCLES=str(cycles),
                                              GLIBC_TUNABLES="glibc.malloc.tcache_count=0"))


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_a_thousand_vms_leak_nothing():
    assert "[  PASSED  ] 1 test(s)" in create_and_destroy(1000)


@pytest.mark.soak
@pytest.mark.arm64
def test_three_hundred_vms_that_each_ran_leak_nothing():
    assert "[  PASSED  ] 1 test(s)" in create_and_destroy(750)  # two in five run
