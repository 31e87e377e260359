"""Migration of the same bare-metal guest under vmm and under QEMU, alternating."""

import argparse
import contextlib
import ctypes
import os
import re
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from harness import Process, Vm, Vmm, build_dir, wait_until
from harness.api import Api, spec
from harness.bench import Table, alternate, any_vmm, medians, warm_free_memory
from harness.host import has_kvm
from harness.plot import add_plot_option, save_plot
from harness.qemu import Qemu

TITLE = "Postcopy of a guest that writes every page in random order, 1 vCPU"
MEMORY_MIB = 512
SHAPED_MIB = 256
# Touches shorter than the floor found their page there, and are no stalls.
WORKLOAD = "memory,pattern=random,floor=50us"
SETTLE_S = 5
CLONE_NEWNET = 0x40000000

Figures = dict[str, float]
Runs = Mapping[str, list[Figures]]
Place = Callable[[], contextlib.AbstractContextManager[None]]


@dataclass
class Route:
    """The way from source to target. Each is started inside its `Place`."""

    host: str = ""  # none for a Unix socket
    tls: bool = False
    source: Place = contextlib.nullcontext
    target: Place = contextlib.nullcontext


def _libc(name: str, *args: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args):
        raise OSError(ctypes.get_errno(), f"{name}: network namespaces need root")


def _current_namespace() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextlib.contextmanager
def _inside(namespace: int | None) -> Iterator[None]:
    """Puts this thread into a network namespace, or with None into a new one."""
    home = _current_namespace()
    try:
        if namespace is None:
            _libc("unshare", CLONE_NEWNET)
        else:
            _libc("setns", namespace, CLONE_NEWNET)
        yield
    finally:
        _libc("setns", home, CLONE_NEWNET)
        os.close(home)


def gigabit_route() -> Route:
    """Two nameless namespaces, which end with this process, and a shaped link between them."""
    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    with _inside(None):
        near = _current_namespace()
    with _inside(None):
        far = _current_namespace()
        run(f"ip link add link2 type veth peer name link1 netns /proc/{os.getpid()}/fd/{near}")
    for number, namespace in ((1, near), (2, far)):
        with _inside(namespace):
            run(f"ip address add 192.0.2.{number}/24 dev link{number}")
            run(f"ip link set link{number} up")
            run(f"tc qdisc add dev link{number} root tbf rate 1gbit burst 128kb latency 20ms")
    return Route("192.0.2.2", source=lambda: _inside(near), target=lambda: _inside(far))


def guest_figures(guest: Process) -> Figures:
    """The guest's statistics since they were last asked for."""
    guest.send("s")
    line = guest.expect(r"stats (.*)\n")[1]
    figures = {key: float(value) for key, value in re.findall(r"(\w+)=(\d+)", line)}
    assert not figures["bad"], guest.report()
    return {"stall_p99_ms": figures["p99_ns"] / 1e6}


class Ours:
    def __init__(self, vmm: Vmm, route: Route = Route()) -> None:
        self.vmm, self.route = vmm, route
        self.key = vmm.folder / "key"
        if not self.key.exists():
            vmm("keygen", self.key)

    def boot(self, memory_mib: int, *args: object, workload: str = WORKLOAD) -> Vm:
        with self.route.source():
            vm = self.vmm.run("--memory", memory_mib, "--builtin", workload, *args)
        vm.expect("ready", timeout=300)
        vm.wait_ready()
        return vm

    def receive(self) -> Vm:
        security = ["--key", self.key] if self.route.tls else ["--insecure"]
        address = self.route.host and f"tcp:{self.route.host}:0"
        with self.route.target():
            return self.vmm.receive(*security, address=address)

    def move(self, source: Vm, target: Vm, **options: object) -> Figures:
        options = {"wait": True, "insecure": not self.route.tls, **options}
        if self.route.tls:
            options["key_file"] = self.key
        start = time.perf_counter()
        report = Api(source.api_sock).put("/migration", address=target.address, mode="postcopy",
                                          **options)
        total_ms = (time.perf_counter() - start) * 1000
        assert report["status"] != "failed", report
        return {"total_ms": total_ms, "downtime_ms": report["downtime_ms"],
                "faults": report["faults"]}

    def measure(self, memory_mib: int) -> Figures:
        with self.boot(memory_mib) as source, self.receive() as target:
            warm_free_memory(memory_mib)
            guest_figures(source)
            return self.move(source, target) | guest_figures(target)


def measure_qemu(vmm: Vmm, route: Route, memory_mib: int, preempt: bool) -> Figures:
    def start(endpoint: str, *args: str) -> Qemu:
        credentials = f"tls-creds-psk,id=tls,endpoint={endpoint},dir={vmm.folder}"
        qemu = Qemu(*args, *(["-object", credentials] if route.tls else []), memory_mib=memory_mib,
                    kernel=build_dir() / "guest/workload.elf", cmdline=f"{WORKLOAD} cpus=1")
        vmm.adopt(qemu)
        names = ["events", "postcopy-ram", *(["postcopy-preempt"] if preempt else [])]
        qemu.qmp("migrate-set-capabilities",
                 {"capabilities": [{"capability": name, "state": True} for name in names]})
        qemu.qmp("migrate-set-parameters",
                 {"max-bandwidth": 1 << 40, "tls-creds": "tls" if route.tls else ""})
        return qemu

    def event_ms(qemu: Qemu, name: str, **data: object) -> float:
        stamp = qemu.event(name, **data)["timestamp"]
        return float(stamp["seconds"] * 1000 + stamp["microseconds"] / 1000)

    (vmm.folder / "keys.psk").write_text(f"qemu:{secrets.token_hex(32)}\n")
    with route.source():
        source = start("client")
    with route.target():
        target = start("server", "-incoming", "defer")
    with source, target:
        uri = f"tcp:{route.host}:0" if route.host else f"unix:{vmm.socket_path()}"
        target.qmp("migrate-incoming", {"uri": uri})
        if route.host:
            uri = uri[:-1] + target.qmp("query-migrate")["socket-address"][0]["port"]
        source.expect("ready")
        warm_free_memory(memory_mib)
        guest_figures(source)
        start_ms = time.time() * 1000
        source.qmp("migrate", {"uri": uri})
        source.qmp("migrate-start-postcopy")
        return {"total_ms": event_ms(target, "MIGRATION", status="completed") - start_ms,
                "downtime_ms": event_ms(target, "RESUME") - event_ms(source, "STOP"),
                **guest_figures(target)}


class Report(Table):
    """The table, and the samples of those rows that are plotted."""

    def __init__(self) -> None:
        super().__init__(TITLE)
        self.panels: dict[str, dict[str, list[float]]] = {}

    def add_runs(self, case: str, runs: Runs, figure: str, at_most: float | None = None) -> None:
        """Compares us with whichever of QEMU's two modes is better at this figure."""
        ours, *theirs = ([run[figure] for run in results] for results in runs.values())
        if not theirs:
            self.add(case, "ms", statistics.median(ours))
            return
        peer = min(theirs, key=statistics.median)
        self.add(case, "ms", statistics.median(ours), statistics.median(peer), at_most=at_most)
        if at_most:
            self.panels[f"{case}, ms"] = {"vmm": ours, "QEMU": peer}


def compare(vmm: Vmm, route: Route, memory_mib: int, rounds: int) -> Runs:
    """QEMU needs KVM."""
    peers = {"plain": lambda: measure_qemu(vmm, route, memory_mib, False),
             "preempt": lambda: measure_qemu(vmm, route, memory_mib, True)} if has_kvm() else {}
    return alternate({"vmm": lambda: Ours(vmm, route).measure(memory_mib), **peers}, rounds)


def row_unix(vmm: Vmm, table: Report, rounds: int) -> None:
    runs = compare(vmm, Route(), MEMORY_MIB, rounds)
    table.add_runs("512 MiB, Unix socket", runs, "total_ms", at_most=1 / 3)
    table.add_runs("Its downtime", runs, "downtime_ms", at_most=1)


def row_tcp(vmm: Vmm, table: Report, rounds: int) -> None:
    runs = compare(vmm, Route("127.0.0.1"), MEMORY_MIB, rounds)
    table.add_runs("512 MiB, loopback TCP", runs, "total_ms", at_most=1 / 2)


def row_tls(vmm: Vmm, table: Report, rounds: int) -> None:
    runs = compare(vmm, Route("127.0.0.1", tls=True), MEMORY_MIB, rounds)
    table.add_runs("512 MiB, loopback TLS", runs, "total_ms", at_most=2 / 3)
    ms = medians({"tls": lambda: Ours(vmm, Route("127.0.0.1", tls=True)).measure(MEMORY_MIB),
                  "tcp": lambda: Ours(vmm, Route("127.0.0.1")).measure(MEMORY_MIB)}, rounds)
    table.add("Ours with TLS, over ours without", "x",
              ms["tls"]["total_ms"] / ms["tcp"]["total_ms"], at_most=2)


def row_stall(vmm: Vmm, table: Report, rounds: int) -> None:
    runs = compare(vmm, gigabit_route(), SHAPED_MIB, min(rounds, 2))
    table.add_runs("99th-percentile stall at 1 Gbit/s", runs, "stall_p99_ms", at_most=1 / 2)
    table.add_runs(f"Its total time, {SHAPED_MIB} MiB", runs, "total_ms")


def mappings(vm: Vm) -> list[Mapping[str, int]]:
    """Each mapping's figures, in KiB."""
    entries = re.split(r"^(?=Size:)", Path(f"/proc/{vm.pid}/smaps").read_text(), flags=re.M)[1:]
    return [{key: int(value) for key, value in re.findall(r"^(\w+): +(\d+) kB", entry, re.M)}
            for entry in entries]


def row_huge(vmm: Vmm, table: Table, _: int) -> None:
    for name, route in (("Unix socket", Route()), ("1 Gbit/s", gigabit_route())):
        ours = Ours(vmm, route)
        with ours.boot(MEMORY_MIB) as source, ours.receive() as target:
            ours.move(source, target)
            time.sleep(SETTLE_S)
            guest = max(mappings(target), key=lambda mapping: mapping["Rss"])
        table.add(f"Memory in huge pages after {SETTLE_S} s, {name}", "%",
                  100 * guest["AnonHugePages"] / (MEMORY_MIB << 10), at_least=90)


def overhead_mib(vm: Vm) -> float:
    """Private dirty memory outside the guest's, which with one vCPU is one mapping."""
    dirty = sorted(mapping["Private_Dirty"] for mapping in mappings(vm))
    return sum(dirty[:-1]) / 1024


def row_scale(vmm: Vmm, table: Table, rounds: int) -> None:
    ours, sizes = Ours(vmm), {"small": MEMORY_MIB, "large": 10 * MEMORY_MIB}
    result: dict[str, Figures] = {}
    for name, memory_mib in sizes.items():
        vm = ours.boot(memory_mib)

        def hop() -> Figures:
            nonlocal vm
            source, vm = vm, ours.receive()
            warm_free_memory(memory_mib)
            figures = ours.move(source, vm)
            source.wait()
            return figures

        result |= medians({name: hop}, rounds + 4)
        if name == "small":
            vm.close()
    for figure, case, most in (("total_ms", "Total time", 12), ("downtime_ms", "Downtime", 2)):
        table.add(f"{case} at 5 GiB", "ms", result["large"][figure])
        table.add("The same, over that at 512 MiB", "x",
                  result["large"][figure] / result["small"][figure], at_most=most)

    with vm, ours.receive() as target:
        ours.move(vm, target, wait=False, bandwidth_bytes=2 << 30)
        wait_until(lambda: int(Api(vm.api_sock).get("/migration")["done_bytes"]) > 3 << 30)
        peak_mib = max(overhead_mib(vm), overhead_mib(target))
    table.add("A monitor's own memory while moving 5 GiB", "%", 100 * peak_mib / sizes["large"],
              at_most=0.5)


def row_heat(vmm: Vmm, table: Table, rounds: int) -> None:
    ours, hot_mib = Ours(vmm, gigabit_route()), SHAPED_MIB // 10

    def measure(aging: bool) -> float:
        args = ["--aging", "200ms"] if aging else []
        with ours.boot(SHAPED_MIB, *args, workload=f"{WORKLOAD},hot={hot_mib}M") as source, \
                ours.receive() as target:
            if aging:
                wait_until(lambda: hot_mib / 2 < (source.stats()["working_set_bytes"] or 0) / 2**20
                           < hot_mib * 1.2, what="the working set to be known")
            return ours.move(source, target)["faults"]

    samples = alternate({"with": lambda: measure(True), "without": lambda: measure(False)},
                        min(rounds, 3), warmup=0)
    with_heat, without = (statistics.median(values) for values in samples.values())
    table.add("Demand faults at 1 Gbit/s, 10% hot, without heat", "", without)
    table.add("With heat, over that", "x", with_heat / without, at_most=1 / 4)


ROWS = {"unix": row_unix, "tcp": row_tcp, "tls": row_tls, "stall": row_stall, "huge": row_huge,
        "scale": row_scale, "heat": row_heat}


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench migrate", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)}; default: all")
    parser.add_argument("--rounds", type=int, default=3, help="after one to warm up; default 3")
    add_plot_option(parser, "migrate")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")

    spec()  # or the first request would be timed with it
    table = Report()
    for name in options.rows or ROWS:
        with any_vmm() as vmm:
            ROWS[name](vmm, table, options.rounds)
    table.print()
    if table.panels:
        save_plot(options.plot, TITLE, table.panels)
    return 0


if __name__ == "__main__":
    sys.exit(main())
