"""Parts of other Debian releases, to build and test with."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from .debian import Archive
from .paths import ARCH, CACHE, CHECKOUT, cached

# What a build and the core tests need. myhostname brings libcap into every lookup of a name.
_PACKAGES = """base-files bash binutils busybox-static coreutils cpio dash diffutils findutils g++
    gcc grep gzip iproute2 kmod libc-bin libcmocka-dev libcurl4-gnutls-dev libexpat1-dev libfdt-dev
    libgnutls28-dev libjansson-dev liblz4-dev libmicrohttpd-dev libnss-myhostname libseccomp-dev
    liburing-dev libxxhash-dev libzstd-dev mawk meson mount ninja-build pkgconf procps
    python3-pytest python3-yaml qemu-utils sed util-linux zlib1g-dev""".split()

_ENTER = """
    root=$1 checkout=$2 cache=$3 scratch=$4
    shift 4
    mount --bind "$root" "$root" # unshare needs / to be a mount
    for folder in /dev /proc /sys "$checkout" "$cache" "$scratch"; do
        mkdir -p "$root$folder"
        mount --rbind "$folder" "$root$folder"
    done
    exec chroot "$root" env -C "$checkout" PATH=/usr/sbin:/usr/bin TMPDIR="$scratch" \\
        VMM_CACHE="$cache" "$@"
"""


def oldest_headers() -> Path:
    """Debian 11's /usr/include of Linux 5.10, the oldest that is supported."""
    def make(root: Path) -> None:
        with Archive("bullseye", ARCH) as archive:
            archive.unpack(["linux-libc-dev"], root)

    return cached(f"headers-bullseye-{ARCH}", (), make) / "usr/include"


def newest_root() -> Path:
    """Debian 13."""
    def make(root: Path) -> None:
        print("lab: unpacking Debian 13", file=sys.stderr)
        (root / "usr/lib64").mkdir(parents=True)
        (root / "lib64").symlink_to("usr/lib64")
        with Archive("trixie", ARCH) as archive:
            archive.unpack(_PACKAGES, root, dependencies=True)
        # What the packages' installation scripts would have done.
        (root / "usr/bin/awk").symlink_to("mawk")
        (root / "usr/bin/cc").symlink_to("gcc")
        (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/bash\n"
                                         "nobody:x:65534:65534::/nonexistent:/bin/false\n")
        (root / "etc/group").write_text("root:x:0:\nnogroup:x:65534:\n")
        (root / "etc/hosts").write_text("127.0.0.1 localhost\n::1 localhost\n")
        (root / "etc/nsswitch.conf").write_text("hosts: myhostname files\n")

    return cached(f"root-trixie-{ARCH}", _PACKAGES, make)


def inside(root: Path, scratch: Path, command: Sequence[str | Path]) -> list[str | Path]:
    """A command that runs `command` in `root`, from the checkout and with `scratch` as TMPDIR."""
    as_root = ["--map-root-user"] if os.geteuid() else []
    return ["unshare", *as_root, "--mount", "sh", "-ec", _ENTER, "sh", root, CHECKOUT, CACHE,
            scratch, *command]
