"""The files in docs/fleet, as the programs that take them judge them."""

import json
import os
import subprocess

import pytest

from harness import CHECKOUT, Process, wait_until
from harness.installs import sh
from harness.network import private_network
from harness.placement import needs
from harness.servers import kubernetes_programs

FLEET = CHECKOUT / "docs/fleet"

pytestmark = [pytest.mark.outside, pytest.mark.slow]


@needs(kubernetes_programs)
def test_kubernetes_takes_the_stateful_set_and_vmm_its_arguments(vmm, tmp_path):
    programs = kubernetes_programs()
    kubectl = [programs / "kubectl", "--server=https://127.0.0.1:6443", "--token=token",
               "--insecure-skip-tls-verify", f"--cache-dir={tmp_path}"]
    (tmp_path / "tokens").write_text("token,admin,1,system:masters\n")
    sh("ssh-keygen", "-q", "-m", "PEM", "-N", "", "-t", "rsa", "-f", tmp_path / "key")
    with private_network():
        vmm.adopt(Process([programs / "etcd", "--data-dir", tmp_path / "etcd"]))
        vmm.adopt(Process([
            programs / "kube-apiserver", "--etcd-servers=http://127.0.0.1:2379",
            "--allow-privileged",
            "--bind-address=127.0.0.1", "--advertise-address=192.0.2.1", f"--cert-dir={tmp_path}",
            f"--token-auth-file={tmp_path}/tokens", "--service-account-issuer=test",
            f"--service-account-key-file={tmp_path}/key",
            f"--service-account-signing-key-file={tmp_path}/key"]))
        wait_until(lambda: not subprocess.run([*kubectl, "get", "namespace", "default"],
                                              capture_output=True).returncode,
                   what="the API server")
        sh(*kubectl, "apply", "--validate=strict", "-f", FLEET / "statefulset.yaml")
        found = json.loads(sh(*kubectl, "get", "statefulset", "db", "-o", "json"))

        [container] = found["spec"]["template"]["spec"]["containers"]
        done = vmm(*container["args"], check=False, env=vmm.env | {"AWS_ENDPOINT_URL": "none"})
        assert done.returncode == 1 and "AWS_ENDPOINT_URL" in done.stderr


def test_systemd_finds_no_fault_with_the_unit(vmm, tmp_path):
    unit = (FLEET / "vmm-home@.service").read_text().replace("ExecStart=vmm", f"ExecStart={vmm}")
    (tmp_path / "vmm-home@.service").write_text(unit)
    assert sh("systemd-analyze", "verify", "vmm-home@db.service",
              env=dict(os.environ, SYSTEMD_UNIT_PATH=f"{tmp_path}:")) == ""
