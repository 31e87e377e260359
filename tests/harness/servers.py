"""Real S3 servers and schedulers, from conda-forge. Start them only in a private network."""

import json
import shutil
import subprocess
from pathlib import Path

from lab.debian import run
from lab.paths import LabError, cached

from .images import free_port
from .process import Process, wait_until
from .s3 import credentials
from .vm import Vmm


def _conda(name: str, *packages: str) -> Path:
    def make(folder: Path) -> None:
        if not shutil.which("micromamba"):
            raise LabError(f"{', '.join(packages)} come from conda-forge; install micromamba")
        run("micromamba", "create", "-qy", "-p", folder / "env", "-c", "conda-forge", *packages)

    return cached(f"conda/{name}", packages, make) / "env/bin"


def conda_programs() -> Path:
    return _conda("cluster", "nomad", "minio-server", "seaweedfs", "rclone")


def kubernetes_programs() -> Path:
    return _conda("kubernetes", "kubernetes-server", "kubernetes-client", "etcd")


def rclone(vmm: Vmm, *args: object, check: bool = True) -> bool:
    """Its remote `s3:` is the server that `vmm` uses. Returns whether it has succeeded."""
    settings = {"TYPE": "s3", "PROVIDER": "Other", "ENDPOINT": vmm.env["AWS_ENDPOINT_URL"],
                "ACCESS_KEY_ID": vmm.env["AWS_ACCESS_KEY_ID"],
                "SECRET_ACCESS_KEY": vmm.env["AWS_SECRET_ACCESS_KEY"]}
    env = {"no_proxy": "*"} | {f"RCLONE_CONFIG_S3_{name}": value for name,
                               value in settings.items()}
    done = subprocess.run([conda_programs() / "rclone", "--config=", "--retries=1",
                           "--low-level-retries=1", *map(str, args)], env=env, capture_output=True)
    assert not (check and done.returncode), done
    return not done.returncode


def start_s3(vmm: Vmm, kind: str = "minio") -> int:
    """`vmm` can then use s3://bucket. Returns the port."""
    port, data, programs = free_port(), vmm.folder / kind, conda_programs()
    vmm.env.update(credentials(port))
    user, secret = vmm.env["AWS_ACCESS_KEY_ID"], vmm.env["AWS_SECRET_ACCESS_KEY"]
    data.mkdir()
    if kind == "minio":
        command = [programs / "minio", "server", "--quiet", f"--address=127.0.0.1:{port}", data]
    else:
        (data / "s3.json").write_text(json.dumps({"identities": [{
            "name": user, "credentials": [{"accessKey": user, "secretKey": secret}],
            "actions": ["Admin", "Read", "Write", "List"]}]}))
        command = [programs / "weed", "server", "-ip=127.0.0.1", f"-dir={data}", "-s3",
                   f"-s3.port={port}", f"-s3.config={data}/s3.json", "-master.telemetry=false",
                   "-master.volumeSizeLimitMB=256", "-volume.max=64", "-volume.preStopSeconds=0"]
    server = Process(command, cwd=data, env={
        "HOME": str(data), "MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": secret,
        "MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "AWS_EC2_METADATA_DISABLED": "true"})
    vmm.adopt(server)
    wait_until(lambda: not server.running or rclone(vmm, "mkdir", "s3:bucket", check=False),
               what=kind)
    assert server.running, server.report()
    return port
