"""Runs Redis in a VM as a Nomad job over MinIO, then updates the job, drains a node and kills one.

It must be the first process of network, mount and PID namespaces of its own, so that Nomad sees
neither the host's cgroups nor any network, and nothing outlives it.
"""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

from harness import CHECKOUT, Process, Vmm, wait_until
from harness.images import LAB_FLAGS, redis_image, use_image
from harness.servers import conda_programs, start_s3

from .demo import ask_redis

HOME, PORT, PATIENCE_S = "s3://bucket/vms/db", 6379, 900
CLOUDS = "env_aws,env_gce,env_azure,env_digitalocean"


class Cluster:
    def __init__(self, vmm: Vmm) -> None:
        self.vmm, self.program = vmm, conda_programs() / "nomad"
        self.image = use_image(vmm, redis_image())
        vmm.env["PATH"] += f":{vmm.path.parent}"
        self.agents = {name: self._agent(name, number)
                       for number, name in enumerate(("server", "node-1", "node-2"))}
        wait_until(lambda: [node["Status"] for node in self.get("nodes")] == ["ready"] * 2,
                   PATIENCE_S, "Nomad")

    def _agent(self, name: str, number: int) -> Process:
        folder, port = self.vmm.folder / name, 4646 + 10 * number
        server: dict[str, Any] = {"server": {"enabled": True, "bootstrap_expect": 1}}
        client: dict[str, Any] = {
            "client": {"enabled": True, "servers": ["127.0.0.1:4647"], "network_interface": "lo",
                       "max_kill_timeout": "5m", "cpu_total_compute": 2000,
                       "options": {"fingerprint.denylist": CLOUDS, "driver.allowlist": "raw_exec"}},
            "plugin": [{"raw_exec": {"config": {"enabled": True}}}]}
        folder.mkdir()
        (folder / "agent.json").write_text(json.dumps({
            "name": name, "data_dir": str(folder / "data"), "bind_addr": "127.0.0.1",
            "disable_update_check": True, "ports": {"http": port, "rpc": port + 1,
                                                    "serf": port + 2},
            "advertise": dict.fromkeys(("http", "rpc", "serf"), "127.0.0.1"),
            "consul": {"server_auto_join": False, "client_auto_join": False,
                       "auto_advertise": False},
            **(client if number else server)}))
        subprocess.run(["cp", "-a", self.vmm.folder / "cache", folder], check=True)
        agent = Process([self.program, "agent", "-config", folder / "agent.json"],
                        env=self.vmm.env | {"XDG_CACHE_HOME": str(folder / "cache")})
        self.vmm.adopt(agent)
        return agent

    def get(self, path: str) -> Any:
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:4646/v1/{path}", timeout=60) as answer:
                return json.load(answer)
        except OSError:
            time.sleep(1)
            return []

    def nomad(self, *words: str, hidden: tuple[str, ...] = ()) -> None:
        print("\n$ nomad", *words)
        subprocess.run([self.program, *words[:-1], *hidden, words[-1]], env=self.vmm.env,
                       check=True,
                       stdout=subprocess.DEVNULL, cwd=CHECKOUT / "docs/fleet")

    def run_job(self, save_every: str) -> None:
        flags = [*LAB_FLAGS, "--save-every", save_every, "-p", f"{PORT}:6379"]
        self.nomad("job", "run", "vm.nomad.hcl", hidden=(
            "-detach", f"-var=home={HOME}", f"-var=image={self.image}",
            f"-var=flags={json.dumps(flags)}"))

    def await_task(self, former: Any = None) -> Any:
        """Waits until another allocation runs alone, and shows how its VM has come."""
        def sole() -> Any:
            time.sleep(1)
            found = [each for each in self.get("allocations") if each["ClientStatus"] == "running"]
            return len(found) == 1 and found[0]["ID"] != (former or {}).get("ID") and found[0]

        task = wait_until(sole, PATIENCE_S, "the next allocation")
        folder = self.vmm.folder / task["NodeName"] / "data/alloc" / task["ID"]
        log = folder / "alloc/logs/vmm.stderr.0"

        def has_come() -> bool:
            time.sleep(1)
            assert self.get(f"allocation/{task['ID']}")["ClientStatus"] == "running"
            return "state: running" in log.read_text()

        wait_until(has_come, PATIENCE_S, "the VM")
        for line in log.read_text().splitlines():
            if "elsewhere" in line or "resuming" in line or "state: running" in line:
                print(f"[{task['NodeName']}]", line.partition("vmm: ")[2])
        return task | {"live": "resuming" not in log.read_text(),
                       "socket": folder / "vmm/local/vmm.sock"}

    def kill_node(self, task: Any) -> None:
        print(f"\n$ kill -9 ALL-OF-{task['NodeName']}")
        pid = self.vmm.json("stats", task["socket"])["pid"]
        helpers = " ".join(path.read_text()
                           for path in Path(f"/proc/{pid}/task").glob("*/children"))
        self.agents[task["NodeName"]].kill()
        for each in (*map(int, helpers.split()), pid):
            os.kill(each, signal.SIGKILL)


def tour(vmm: Vmm) -> bool:
    def check() -> tuple[str, str]:
        """What Redis has in memory, and what the guest reads from its disk."""
        note = vmm("exec", task["socket"], "--", "sh", "-c",
                   "sync; echo 1 >/proc/sys/vm/drop_caches; cat note").stdout.strip()
        print(f"$ vmm exec VM -- cat note\n{note}")
        return ask_redis(PORT, "INCR visits"), note

    def saves() -> int:
        return len(list(vmm.folder.glob("minio/bucket/vms/manifests/*")))

    print("Starting MinIO, a Nomad server and two clients.")
    start_s3(vmm)
    cluster = Cluster(vmm)
    cluster.nomad("var", "put", "nomad/jobs/vm", "AWS_REGION=us-east-1", hidden=tuple(
        f"{name}={vmm.env[name]}" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")))
    cluster.run_job("1h")
    task = cluster.await_task()
    vmm("exec", task["socket"], "--", "sh", "-c", "echo on disk >note")
    answers = [check()]

    print("\nA change to the job starts a second task, which takes the VM over live.", end="")
    cluster.run_job("20s")
    task = cluster.await_task(task)
    assert task["live"], "the VM was parked, and not handed over"
    answers.append(check())

    cluster.nomad("node", "drain", "-enable", "-yes", task["NodeID"][:8])
    drained, task = task, cluster.await_task(task)
    answers.append(check())
    cluster.nomad("node", "eligibility", "-enable", drained["NodeID"][:8])

    goal = saves() + 3  # of which the second has begun and ended since
    wait_until(lambda: saves() >= goal, PATIENCE_S, "the next saves")
    cluster.kill_node(task)
    task = cluster.await_task(task)
    answers.append(check())
    return answers == [(str(visits), "on disk") for visits in range(1, 5)]


def main() -> int:
    if os.getpid() != 1:
        sys.exit("run this through ./dev cluster")
    subprocess.run("ip link set lo up && umount -l /sys/fs/cgroup", shell=True, check=True)
    with Vmm() as vmm:
        try:
            intact = tour(vmm)
        except AssertionError:
            for log in vmm.folder.glob("*/data/alloc/*/alloc/logs/vmm.stderr.0"):
                print(log.read_text()[-2000:], file=sys.stderr)
            print(*(process.report() for process in vmm.processes), sep="\n", file=sys.stderr)
            raise
        finally:
            os.kill(-1, signal.SIGKILL)  # all others in this PID namespace
            subprocess.run(["umount", "-l", *vmm.folder.glob("*/data/alloc/*/vmm/[sp][er]*")],
                           stderr=subprocess.DEVNULL)
    print("\nThe guest carried on each time, with its memory and disk intact." if intact else
          "\nThe guest has lost data.")
    return not intact


if __name__ == "__main__":
    sys.exit(main())
