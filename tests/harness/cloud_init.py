"""A disk with Debian's cloud-init, which looks for no cloud but the one that it is told of."""

import sys
import tempfile
from pathlib import Path

from lab.debian import BASE_SUITE, Archive, run
from lab.paths import ARCH, cached

_PACKAGES = ["cloud-init", "base-files", "coreutils", "dash", "hostname", "iproute2", "mount",
             "util-linux"]
_SETTINGS = """\
datasource_list: [NoCloud]
network: {config: disabled}
cloud_init_modules: [bootcmd, write-files, set_hostname]
system_info: {distro: debian}
"""


def cloud_init_disk() -> Path:
    def make(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch, Archive(BASE_SUITE, ARCH) as archive:
            root = Path(scratch)
            archive.unpack(_PACKAGES, root, dependencies=True)
            (root / "etc/cloud/cloud.cfg").write_text(_SETTINGS)
            (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
            (root / "etc/group").write_text("root:x:0:\nadm:x:4:\n")
            run(sys.executable, "-m", "compileall", "-qq", "-s", root, "-p", "/",
                *root.glob("usr/lib/python3*"))
            run("mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", root, folder / "disk",
                "400M")

    return cached("cloud-init", (BASE_SUITE, _PACKAGES, _SETTINGS), make) / "disk"
