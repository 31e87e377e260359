"""Debian's stock kernels, unpacked: the lab's hosts and the tests' guests."""

import shutil
import struct
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .paths import ARCH, LabError, cached

# Flavour: (suite, metapackage).
FLAVOURS = {
    "oldest": ("bookworm", "linux-image-cloud-{arch}"),
    "stable": ("bookworm", "linux-image-6.12-cloud-{arch}"),
    "latest": ("trixie-backports", "linux-image-cloud-{arch}"),
    "16k": ("trixie-backports", "linux-image-{arch}-16k"),
}

# Most of a general-purpose kernel's bulk, and of no use in a virtual machine.
_UNUSED_MODULES = ("sound", "drivers/gpu", "drivers/media", "drivers/iio", "drivers/usb",
                   "drivers/infiniband", "drivers/net/ethernet", "drivers/net/wireless")


@dataclass(frozen=True)
class Kernel:
    root: Path  # holds boot/ and lib/modules/, as `modprobe -d` expects

    @property
    def image(self) -> Path:
        """The file as Debian ships it: a bzImage, or an arm64 Image."""
        return next(self.root.glob("boot/vmlinuz-*"))

    @property
    def uncompressed(self) -> Path:
        """The same kernel in the form that boots fastest: an ELF with a PVH note, or an Image."""
        return self.root / "vmlinux"

    @property
    def release(self) -> str:
        return self.image.name.removeprefix("vmlinuz-")

    def module_files(self, names: Iterable[str]) -> list[Path]:
        """The modules and their dependencies in load order, less those that are built in."""
        folder = self.root / "lib/modules" / self.release

        def name_of(path: str) -> str:
            return path.rpartition("/")[2].partition(".")[0].replace("-", "_")

        built_in = set(map(name_of, (folder / "modules.builtin").read_text().split()))
        needs = {name_of(line.partition(":")[0]): line
                 for line in (folder / "modules.dep").read_text().splitlines()}
        order: list[str] = []
        for name in map(name_of, names):
            if name in needs:
                order += reversed(needs[name].replace(":", "").split())
            elif name not in built_in:
                raise LabError(f"Linux {self.release} has no module {name}")
        return [folder / path for path in dict.fromkeys(order)]


def _decompress(image: bytes) -> bytes:
    if image[0x202:0x206] == b"HdrS":  # bzImage; the payload ends with its unpacked size
        offset, size = struct.unpack_from("<II", image, 0x248)
        start = (image[0x1f1] + 1) * 512 + offset
        image = image[start:start + size - 4]
    elif image[4:8] == b"zimg":  # EFI zboot
        start, size = struct.unpack_from("<II", image, 8)
        image = image[start:start + size]
    tool = {b"\x28\xb5": "zstd", b"\xfd7": "xz", b"\x02\x21": "lz4", b"\x1f\x8b": "gzip"}
    if image[:2] not in tool:
        return image
    return subprocess.run([tool[image[:2]], "-dc"], input=image, stdout=subprocess.PIPE,
                          check=True).stdout


def stock_kernel(flavour: str = "stable", arch: str = ARCH) -> Kernel:
    """Fetches the kernel on first use. The lab does so for its guests before it boots."""
    if flavour == "16k" and arch != "arm64":
        raise LabError("the kernel with 16 KiB pages needs --arch arm64")
    suite, metapackage = FLAVOURS[flavour]
    metapackage = metapackage.format(arch=arch)

    def make(root: Path) -> None:
        from .debian import Archive, run  # slow to import under emulation, and seldom needed

        print(f"lab: fetching {metapackage} from {suite}", file=sys.stderr)
        with Archive(suite, arch) as archive:
            image = next(p for p in archive.depends(metapackage) if p.startswith("linux-image-"))
            parts = [package for package in archive.depends(image)
                     if package.startswith(("linux-base-", "linux-binary-", "linux-modules-"))]
            archive.unpack([image, *parts], root)
        modules = next(root.glob("lib/modules/*"))
        (root / "boot").mkdir(exist_ok=True)
        if not any(root.glob("boot/vmlinuz-*")):
            shutil.copy(next(modules.glob("vmlinuz*")), root / f"boot/vmlinuz-{modules.name}")
        kernel = Kernel(root)
        kernel.uncompressed.write_bytes(_decompress(kernel.image.read_bytes()))
        for unused in _UNUSED_MODULES:
            shutil.rmtree(modules / "kernel" / unused, ignore_errors=True)
        # Decompressing once here spares every emulated boot from doing it.
        run("find", modules, "-name", "*.ko.xz", "-exec", "xz", "-d", "--no-sparse", "{}", "+")
        run("depmod", "-b", root, kernel.release)

    return Kernel(cached(f"kernel-{flavour}-{arch}", (suite, metapackage), make))
