"""Container images for the tests, and a registry on loopback."""

import contextlib
import gzip
import hashlib
import io
import json
import socket
import subprocess
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lab.paths import ARCH, build_dir, cached

from .default_guest import default_guest
from .linux import CMDLINE, with_libraries
from .process import Process, wait_until
from .vm import Vmm

Entry = tuple[tarfile.TarInfo, bytes]

# For `vmm run --image`.
LAB_FLAGS = ["--append", CMDLINE]


def entry(name: str, data: bytes = b"", **fields: Any) -> Entry:
    """A name that ends in a slash is a folder's. `fields` are those of a TarInfo."""
    info = tarfile.TarInfo(name)
    if name.endswith("/"):
        info.type, info.mode = tarfile.DIRTYPE, 0o755
    elif "linkname" in fields:
        info.type = tarfile.SYMTYPE
    info.size = len(data)
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def archive(entries: Iterable[Entry]) -> bytes:
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for info, contents in entries:
            tar.addfile(info, io.BytesIO(contents))
    return data.getvalue()


def write_oci(folder: Path, layers: Iterable[Iterable[Entry]], top: dict[str, Any] | None = None,
              **config: Any) -> str:
    """Returns its reference. `top` overrides fields of the configuration's outer object."""
    def blob(kind: str, data: bytes) -> dict[str, Any]:
        digest = hashlib.sha256(data).hexdigest()
        (folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)
        (folder / "blobs/sha256" / digest).write_bytes(data)
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": f"sha256:{digest}",
                "size": len(data)}

    tars = [archive(layer) for layer in layers]
    sums = [f"sha256:{hashlib.sha256(tar).hexdigest()}" for tar in tars]
    whole = {"architecture": ARCH, "os": "linux", "config": config,
             "rootfs": {"type": "layers", "diff_ids": sums}, **(top or {})}
    manifest = {"schemaVersion": 2, "config": blob("config.v1+json", json.dumps(whole).encode()),
                "layers": [blob("layer.v1.tar+gzip", gzip.compress(tar, 1, mtime=0))
                           for tar in tars]}
    (folder / "index.json").write_text(json.dumps({
        "schemaVersion": 2,
        "manifests": [blob("manifest.v1+json", json.dumps(manifest).encode())]}))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{folder}"


def busybox_layer() -> list[Entry]:
    applets = subprocess.check_output(["/bin/busybox", "--list"], text=True).split()
    return [entry("bin/busybox", Path("/bin/busybox").read_bytes(), mode=0o755),
            *(entry(f"bin/{name}", linkname="busybox") for name in applets if name != "busybox"),
            entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\nweb:x:70:71::/srv:/bin/sh\n"),
            entry("etc/group", b"root:x:0:\nweb:x:71:\nstaff:x:50:web\n")]


def program_layer(*programs: str) -> list[Entry]:
    return [entry(name, path.read_bytes(), mode=0o755)
            for name, path in with_libraries(programs).items()]


def prepared(name: str, layers: list[list[Entry]], **config: Any) -> Path:
    """A folder with the image in oci/, and in cache/ a cache that has converted it."""
    inputs = ([archive(layer) for layer in layers], config,
              [path.read_bytes() for path in sorted(build_dir().glob("guest/image/*.py"))])
    folder = cached(f"images/{name}", inputs, lambda at: write_oci(at / "oci", layers, **config))
    with Vmm() as vmm:
        vmm.env["XDG_CACHE_HOME"] = str(folder / "cache")
        if not (folder / "converted").exists():
            vmm("image", "pull", f"oci:{folder}/oci")
            (folder / "converted").touch()
    return folder


def web_image() -> Path:
    """busybox's web server, as the user web."""
    site = [entry("srv/", uid=70, gid=71), entry("srv/index.html", b"hello\n", uid=70),
            entry("bin/enter", b'#!/bin/sh\necho "entered $COLOUR"; exec "$@"\n', mode=0o755)]
    return prepared("web", [busybox_layer(), site], Entrypoint=["enter"], User="web",
                    Cmd=["httpd", "-fvp", "8080"], Env=["COLOUR=red"], WorkingDir="/srv")


def redis_image() -> Path:
    """This system's Redis."""
    return prepared("redis", [busybox_layer(), program_layer("redis-server", "redis-cli")],
                    Cmd=["redis-server", "--protected-mode", "no"], WorkingDir="/data")


def use_image(vmm: Vmm, folder: Path) -> str:
    """Gives `vmm` the default guest and a cache of its own, and returns the image's reference."""
    subprocess.run(["cp", "-a", "--sparse=always", folder / "cache", vmm.folder], check=True)
    vmm.env.update(VMM_GUEST_DIR=str(default_guest()), XDG_CACHE_HOME=str(vmm.folder / "cache"))
    return f"oci:{folder}/oci"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def registry(vmm: Vmm) -> Iterator[str]:
    """Gives the address of Debian's registry, which skopeo under `vmm` may then use without TLS."""
    port, home = free_port(), vmm.folder / "home"
    (home / ".config/containers").mkdir(parents=True)
    (home / ".config/containers/registries.conf").write_text(
        f'[[registry]]\nlocation = "127.0.0.1:{port}"\ninsecure = true\n')
    (home / "registry.yml").write_text(json.dumps({
        "version": "0.1", "storage": {"filesystem": {"rootdirectory": str(home / "registry")}},
        "http": {"addr": f"127.0.0.1:{port}"}}))
    vmm.env["HOME"] = str(home)

    def listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with Process(["docker-registry", "serve", home / "registry.yml"]):
        wait_until(listening, what="the registry")
        yield f"127.0.0.1:{port}"
