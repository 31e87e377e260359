"""The build folders: native, cross, and those with sanitizers."""

import os
import re
import shutil
from pathlib import Path

from lab.debian import foreign_root
from lab.paths import ARCH, CACHE, CHECKOUT, LabError, build_dir, cached, digest, locked

from .work import problem_of

TSAN_DIR = CHECKOUT / "build-tsan"

_CPU_FAMILY = {"amd64": "x86_64", "arm64": "aarch64"}

_CROSS_FILE = """\
[binaries]
c = [{launcher}'{triplet}-gcc', '--sysroot={root}']
ar = '{triplet}-ar'
objcopy = '{triplet}-objcopy'
strip = '{triplet}-strip'
pkgconfig = 'pkgconf'

[properties]
sys_root = '{root}'
pkg_config_libdir = ['{root}/usr/lib/{triplet}/pkgconfig', '{root}/usr/share/pkgconfig']

[host_machine]
system = 'linux'
cpu_family = '{cpu}'
cpu = '{cpu}'
endian = 'little'
"""


def _cross_file(arch: str) -> Path:
    if re.search(r"[\s']", str(CACHE)):
        raise LabError(f"pkgconf cannot use a sysroot in '{CACHE}'; set VMM_CACHE to a path "
                       "without spaces or quotes")
    cpu = _CPU_FAMILY[arch]
    text = _CROSS_FILE.format(root=foreign_root(arch), cpu=cpu, triplet=f"{cpu}-linux-gnu",
                              launcher="'ccache', " if shutil.which("ccache") else "")
    return cached(f"cross-{arch}", text,
                  lambda folder: (folder / "cross.ini").write_text(text)) / "cross.ini"


def _build(folder: Path, options: list[str], compiler: str = "") -> Path:
    env = dict(os.environ, CC=compiler) if compiler else None
    stamp = folder / f"options-{digest(options, compiler)}"
    with locked(f"build-{digest(folder)}"):
        problem = None
        if options and not stamp.exists():
            shutil.rmtree(folder, ignore_errors=True)
        if not (folder / "build.ninja").exists():
            problem = problem_of("meson", "setup", "--werror", *options, folder, CHECKOUT, env=env)
        if problem is None:
            stamp.touch()
            problem = problem_of("ninja", "--quiet", "-C", folder)
    if problem is not None:
        raise LabError(f"{problem}the build in {folder} failed")
    return folder


def build(arch: str = ARCH) -> Path:
    options = [] if arch == ARCH else [f"--cross-file={_cross_file(arch)}"]
    return _build(build_dir(arch), options)


def build_tsan() -> Path:
    return _build(TSAN_DIR, ["-Db_sanitize=thread", "-Doptimization=1"])


def build_fuzzers() -> Path:
    # Clang leaves a sanitizer's runtime out of shared libraries, hence b_lundef.
    return _build(CHECKOUT / "build-fuzz",
                  ["-Dfuzz=true", "-Db_lundef=false", "-Doptimization=1"],
                  "ccache clang" if shutil.which("ccache") else "clang")


def build_for_labs() -> None:
    for arch in _CPU_FAMILY:
        build(arch)
