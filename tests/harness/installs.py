"""libvmm in the forms that users get it in. Each is made afresh for a run, through `needs`."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from lab.paths import CHECKOUT, build_dir

INSTALLED, SUBPROJECT, PACKAGES = (build_dir() / "installs" / name
                                   for name in ("prefix", "subproject", "packages"))


def sh(*command: object, **options: Any) -> str:
    done = subprocess.run([str(word) for word in command], text=True, stdin=subprocess.DEVNULL,
                          stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}"
    return str(done.stdout)


def _empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def installed(name: str) -> Path:
    return next(INSTALLED.rglob(name))


def install() -> None:
    """Also compiles each example against the shared library, and `boot-static`."""
    def flags(*options: str) -> list[str]:
        return sh("pkgconf", f"--define-variable=prefix={installed('libvmm.h').parents[1]}",
                  "--cflags", "--libs", *options, installed("libvmm.pc")).split()

    def compile_example(source: Path, name: str, libraries: list[str]) -> None:
        sh("cc", "-Wall", "-Wextra", "-Werror", source, "-o", INSTALLED / name, *libraries)

    _empty(INSTALLED)
    sh("meson", "install", "-C", build_dir(), "--no-rebuild", "--destdir", INSTALLED)
    for source in CHECKOUT.glob("examples/*.c"):
        compile_example(source, source.stem, flags())
    compile_example(CHECKOUT / "examples/boot.c", "boot-static", [
        str(installed("libvmm.a")) if flag == "-lvmm" else flag for flag in flags("--static")])


def build_as_subproject() -> None:
    _empty(SUBPROJECT)
    (SUBPROJECT / "subprojects").mkdir()
    (link := SUBPROJECT / "subprojects/libvmm").symlink_to(CHECKOUT)
    shutil.copy(CHECKOUT / "examples/boot.c", SUBPROJECT)
    (SUBPROJECT / "meson.build").write_text(
        "project('user', 'c')\nexecutable('boot', 'boot.c', dependencies: dependency('libvmm'))\n")
    try:
        sh("meson", "setup", "--force-fallback-for=libvmm", "--buildtype=plain", "build",
           cwd=SUBPROJECT)
        sh("ninja", "-C", "build", "boot", cwd=SUBPROJECT)
    finally:
        link.unlink()  # it makes a loop of the checkout


def build_packages() -> None:
    """From a clone, so of what has been committed."""
    _empty(PACKAGES)
    sh("git", "clone", "-q", CHECKOUT.as_uri(), PACKAGES / "libvmm")
    sh("dpkg-buildpackage", "-b", "--no-sign", cwd=PACKAGES / "libvmm",
       env=dict(os.environ, DEB_BUILD_OPTIONS="noautodbgsym", CCACHE_BASEDIR=str(PACKAGES)))
    shutil.rmtree(PACKAGES / "libvmm")
