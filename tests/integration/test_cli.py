"""The vmm command as a person or a script meets it."""

import contextlib
import fcntl
import json
import os
import re
import select
import signal
import socket
import termios
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

from harness import TIMEOUT_S, wait_until
from harness.api import Api
from harness.default_guest import default_guest

MIB = 1 << 20
IDLE = ("--builtin", "idle", "--memory", "16M")


def named(vmm, name, *args, **popen):
    process = vmm.spawn("run", "--name", name, *(args or IDLE), **popen)
    process.expect(r"ready .*\n")
    return process


def one_line(done, status, words):
    assert done.returncode == status, done
    [line] = done.stderr.splitlines()
    assert line.startswith("vmm: ") and words in line, line
    assert not done.stdout


def sockets_in(folder):
    return [path for path in folder.rglob("*") if path.is_socket()]


@pytest.mark.no_kvm
def test_usage_errors(vmm):
    for line, words in [
        ("migrat", "did you mean migrate?"),
        ("start", "did you mean run?"),
        ("--api-sock x run", "a command comes before"),
        ("--disk x", "vmm run --disk"),
        ("run --memroy 1G", "did you mean --memory?"),
        ("run --memory", "needs a value"),
        ("run --memory 1X", "1X"),
        ("run --memory 1.5", "whole number of MiB"),
        ("run --cpus 0", "from 1 to 255"),
        ("run --paused=yes", "takes no value"),
        ("run uname", "put -- before a command"),
        ("run --disk a,readonly", "unknown setting 'readonly'"),
        ("run --net mac=02:00:00:00:00:01", "name the tap"),
        ("run --name a --no-api", "only one of"),
        ("run --name ../a", "cannot name a VM"),
        ("run --reclaim-after 30", "30"),
        ("run --pin 3-1", "list of CPUs"),
        ("run --builtin hello --kernel x", "--builtin goes without"),
        ("receive tcp:127.0.0.1:0", "--key"),
        ("migrate a b", "not an address"),
        ("migrate a", "give one of"),
        ("restore a --load fast", "lazy|map|eager"),
        ("snapshot a", "too few arguments"),
        ("reclaim a 100", "100"),
        ("heat a --cells 99999", "at most"),
        ("exec a", "after --"),
        ("--api-socket x", "did you mean --api-sock?"),
        ("--kernel x", "vmm run"),
        ("--no-api", "needs --config-file"),
    ]:
        one_line(vmm(*line.split(), check=False), 2, words)
    assert vmm(check=False).returncode == 2
    assert not sockets_in(vmm.folder)


@pytest.mark.arm64
def test_named_vms_are_listed_paused_and_stopped(vmm):
    assert vmm.json("list") == {"vms": []}
    first, second = named(vmm, "web 10"), named(vmm, "web 9")
    vmm("pause", "web 9")
    assert [(vm["name"], vm["state"], vm["pid"]) for vm in vmm.json("list")["vms"]] == [
        ("web 9", "paused", second.pid), ("web 10", "running", first.pid)]
    assert re.search(r"^web 9 +paused +\d+ +1 +16 MiB", vmm("list").stdout, re.M)

    vmm("resume", "web 9")
    stats = vmm.json("stats", "web 9")
    assert (stats["state"], stats["memory_bytes"]) == ("running", 16 * MIB)
    assert stats["working_set_bytes"] is None and stats["vcpus"][0]["exits"] > 0
    assert re.search(r"^memory +16 MiB", vmm("stats", "web 9").stdout, re.M)

    vmm("stop", "web 9")
    named(vmm, "web 9")  # the name is free as soon as stop returns
    assert second.wait() == 0 and second.stderr == ""
    one_line(vmm("stats", "web", check=False), 1, "no VM named 'web'")


def test_sizes_as_people_write_them(vmm):
    for size in ("24", "24m", "24MiB", "24MB", "0.0234375G"):
        vm = vmm.run("--builtin", "idle", f"--memory={size}")
        vm.expect("ready")
        assert vm.stats()["memory_bytes"] == 24 * MIB


def test_a_socket_in_use_is_left_alone_and_a_stale_one_is_no_obstacle(vmm, tmp_path):
    first = named(vmm, "a")
    one_line(vmm("run", "--name", "a", *IDLE, check=False), 1, "in use")
    assert vmm.json("stats", "a")["pid"] == first.pid

    first.kill()
    first.wait()
    assert sockets_in(vmm.folder)
    assert named(vmm, "a").pid == vmm.json("stats", "a")["pid"]

    (file := tmp_path / "notes").write_text("mine")
    one_line(vmm("run", "--api-sock", file, *IDLE, check=False), 1, "is not a socket")
    assert file.read_text() == "mine"


def test_a_socket_path_may_be_long(vmm, tmp_path):
    (folder := tmp_path / ("long name " * 15)).mkdir()
    vm = vmm.spawn("run", "--api-sock", folder / "api", *IDLE)
    vm.expect("ready")
    vmm("stop", folder / "api")
    assert vm.wait() == 0 and not sockets_in(folder)


@contextlib.contextmanager
def impostor(path, greeting):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()

        def serve():
            with contextlib.suppress(OSError):
                while True:
                    with listener.accept()[0] as client:
                        client.recv(4096)
                        client.sendall(greeting)

        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield path
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()


@pytest.mark.no_kvm
def test_a_control_socket_that_is_not_a_vmm(vmm):
    for greeting, words in [(b"SSH-2.0-other\r\n", "not HTTP"), (b"", "ended before"),
                            (b"HTTP/1.1 404 Not Found\r\n\r\n<html>", "not a vmm's")]:
        with impostor(vmm.socket_path(), greeting) as path:
            one_line(vmm("stats", path, check=False), 1, words)


def test_a_migration_to_a_peer_that_is_not_a_vmm_leaves_the_source_running(vmm):
    vm = named(vmm, "a")
    with impostor(vmm.socket_path(), b"HTTP/1.1 400 Bad Request\r\n\r\n".ljust(4096)) as path:
        one_line(vmm("migrate", "a", f"unix:{path}", check=False), 1, "does not speak vmm")
    report = vmm.json("migrate", "a", f"unix:{vmm.socket_path()}", check=False)
    assert report["status"] == "failed" and report["error"] and report["reconnects"] == 0
    vm.send("c")
    vm.expect("count ticks")


@pytest.mark.lab
def test_a_host_without_kvm(vmm):
    hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /dev && exec "$@"', "sh"]
    one_line(vmm("run", *IDLE, prefix=hide, check=False), 1, "/dev/kvm")
    assert not sockets_in(vmm.folder)
    doctor = vmm("doctor", prefix=hide, check=False)
    assert doctor.returncode == 1 and "/dev/kvm" in doctor.stdout


@pytest.mark.linux
@pytest.mark.x86
def test_a_graceful_stop_lets_the_guest_shut_down(vmm):
    vmm.env["VMM_GUEST_DIR"] = str(default_guest())
    vm = vmm.run("--append", "quiet mitigations=off cryptomgr.notests")
    vm.control("exec", "--wait", "200s", "--", "true")
    vm.control("stop", "--graceful")
    assert vm.wait() == 0 and re.search("reboot: (Power down|Restarting)", vm.stdout)


class Terminal:
    """A pseudo-terminal that controls one process."""

    def __init__(self, vmm, *args):
        self.keyboard, self.line = os.openpty()
        self.mode = termios.tcgetattr(self.line), fcntl.fcntl(self.line, fcntl.F_GETFL)
        self.screen = b""
        self.process = vmm.spawn(*args, prefix=["setsid", "--ctty"], stdin=self.line,
                                 stdout=self.line, stderr=self.line, cwd=vmm.folder,
                                 env=vmm.env | {"TERM": "xterm", "NO_COLOR": ""})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self.keyboard)
        os.close(self.line)

    def expect(self, text):
        while text not in self.screen:
            assert select.select([self.keyboard], [], [], TIMEOUT_S)[0], self.screen
            self.screen += os.read(self.keyboard, 4096)
        self.screen = self.screen.partition(text)[2]

    def type(self, keys):
        os.write(self.keyboard, keys)

    def is_raw(self):
        return not termios.tcgetattr(self.line)[3] & termios.ICANON

    def is_as_found(self):
        return (termios.tcgetattr(self.line), fcntl.fcntl(self.line, fcntl.F_GETFL)) == self.mode


@pytest.mark.parametrize("ending", ["guest", "escape", "stop", "SIGTERM", "SIGINT", "SIGHUP",
                                    "SIGQUIT", "SIGSEGV", "SIGABRT", "SIGUSR1"])
def test_any_end_leaves_the_terminal_and_the_sockets_as_found(vmm, ending):
    with Terminal(vmm, "run", "--name", "a", "--vsock", "v.sock", *IDLE) as terminal:
        terminal.expect(b"ready")
        wait_until(terminal.is_raw)
        vmm("stats", "a")
        number = getattr(signal, ending, 0)
        if number:
            terminal.process.kill(number)
        elif ending == "stop":
            vmm("stop", "a")
        else:
            terminal.type(b"q" if ending == "guest" else b"\x01x")
        assert terminal.process.wait() == -number
        assert terminal.is_as_found()
    assert not sockets_in(vmm.folder)


def test_control_keys_go_to_the_guest(vmm):
    with Terminal(vmm, "run", "--builtin", "echo") as terminal:
        terminal.expect(b"ready")
        wait_until(terminal.is_raw)
        terminal.type(b"<\x03\x1a\x01\x01\x01b>")
        terminal.expect(b"<\x03\x1a\x01\x01b>")


def test_a_waiting_receiver_ends_on_ctrl_c(vmm):
    with Terminal(vmm, "receive", f"unix:{vmm.socket_path()}") as terminal:
        terminal.expect(b"listening on")
        terminal.type(b"\x03")
        assert terminal.process.wait() == -signal.SIGINT and terminal.is_as_found()
    assert not sockets_in(vmm.folder)


def test_a_migration_shows_progress_and_outlives_its_command(vmm):
    source = named(vmm, "a", "--builtin", "memory,size=8M,rest=10ms", "--memory", "16M")
    with Terminal(vmm, "migrate", "a", vmm.receive().address, "--mode", "precopy",
                  "--bandwidth", "64K") as terminal:
        terminal.expect(b"% of ")
        terminal.type(b"\x03")
        assert terminal.process.wait() == -signal.SIGINT
    assert Api(vmm.folder / "vmm/a.sock").get("/stats")["migration"]["status"] == "running"
    assert vmm.json("migrate", "a", "--cancel")["status"] == "cancelled"
    assert "migrated in" in vmm("migrate", "a", vmm.receive().address).stdout
    assert source.wait() == 0


@pytest.mark.lab
def test_a_monitor_that_has_dropped_root_still_removes_its_socket(vmm):
    vm = named(vmm, "a", "--user", 65534, *IDLE)
    assert re.search(r"^Uid:(\t65534){4}$", Path(f"/proc/{vm.pid}/status").read_text(), re.M)
    vmm("stop", "a")
    assert vm.wait() == 0 and not sockets_in(vmm.folder)


def wakeups(pid):
    return sum(int(count) for status in Path(f"/proc/{pid}/task").glob("*/status")
               for count in re.findall(r"ctxt_switches:\s+(\d+)", status.read_text()))


def cpu_ticks(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))


def test_a_closed_stdin_causes_no_busy_loop(vmm):
    vm = named(vmm, "a")
    vm.close_stdin()

    def at_rest():
        before = wakeups(vm.pid), cpu_ticks(vm.pid)
        time.sleep(0.3)
        return (wakeups(vm.pid), cpu_ticks(vm.pid)) == before

    wait_until(at_rest)
    assert vmm.json("stats", "a")["state"] == "running"


def test_an_unread_stdout_blocks_no_command(vmm, tmp_path):
    (text := tmp_path / "text").write_bytes(b"x" * MIB)
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    with open(reader), open(writer, "w") as stdout, text.open() as stdin:
        vm = vmm.run("--builtin", "echo", stdin=stdin, stdout=stdout)
        wait_until(lambda: not select.select([], [writer], [], 0)[1])
        for verb in ("pause", "stats", "resume", "stop"):
            vm.control(verb)
        assert vm.wait() == 0


def test_the_console_can_go_to_a_file(vmm, tmp_path):
    assert not vmm("run", "--builtin", "hello", "--console", tmp_path / "out").stdout
    assert "hello" in (tmp_path / "out").read_text()


def test_top_shows_rates(vmm):
    named(vmm, "busy", "--builtin", "memory,size=4M,progress=10ms", "--memory", "16M")
    named(vmm, "still")
    vmm("pause", "still")
    tables = vmm("top", "--json", "--count", 2, "--interval", "300ms").stdout.splitlines()
    (busy, still), (later, _) = (json.loads(table)["vms"] for table in tables)
    assert busy["cpu_percent"] + later["cpu_percent"] > 0 and busy["resident_bytes"] >= 4 * MIB
    assert (still["state"], still["exits_per_sec"]) == ("paused", 0)
    assert re.fullmatch(r"NAME .* STEAL%\nbusy +running +16 MiB .*\nstill +paused .*\n",
                        vmm("top", "--interval", "10ms").stdout)

    assert [vm["name"] for vm in vmm.json("top", "still", "--interval", "1ms")["vms"]] == ["still"]

    with Terminal(vmm, "top", "--interval", "10ms") as terminal:
        for _ in range(2):
            terminal.expect(b"\x1b[H\x1b[JNAME")
        terminal.type(b"\x03")
        assert terminal.process.wait() == -signal.SIGINT and terminal.is_as_found()


def test_heat_reclaim_and_prometheus_agree(vmm, tmp_path):
    name = 'a<b>&"c\\'
    vm = named(vmm, name, "--builtin", "memory,size=32M,hot=2M,rest=2ms", "--memory", "64M",
               "--aging", "200ms", "--cold-store", tmp_path)
    wait_until(lambda: vmm.json("heat", name)["cold_bytes"] >= 28 * MIB)
    assert vmm.json("reclaim", name, "8M")["reclaimed_bytes"] == 8 * MIB
    assert re.fullmatch(r"reclaimed [\d.]+ MiB\n", vmm("reclaim", name).stdout)
    vmm("pause", name)

    api = Api(vmm.folder / f"vmm/{name}.sock")
    heat = api.get("/heat?cells=10")
    assert len(heat["cells"]) == 10 and heat["memory_bytes"] == 64 * MIB
    assert heat["evicted_bytes"] == api.get("/stats")["evicted_bytes"] > 8 * MIB

    rows = vmm("heat", name).stdout.splitlines()
    cells = "".join(row.split()[-1] for row in rows[:16])
    assert len(cells) == 1024 and "E" in cells and cells.endswith("." * 400)

    vmm("heat", name, "--svg", tmp_path / "heat.svg", "--cells", 300)
    svg = ElementTree.parse(tmp_path / "heat.svg")
    assert svg.find("{*}text").text == f"{name}: 64 MiB of guest memory"
    assert len(svg.findall("{*}rect[@width='6']")) == 300

    text = api.get("/metrics")
    label = r'\w+="(?:[^"\\]|\\["\\])*"'
    samples = [line for line in text.splitlines() if not line.startswith("# ")]
    assert all(re.fullmatch(rf"vmm_\w+\{{{label}(,{label})*\}} [\d.]+", line) for line in samples)
    assert len({line.rpartition(" ")[0] for line in samples}) == len(samples)
    assert f'vmm_evicted_bytes{{vm={json.dumps(name)}}} {heat["evicted_bytes"]}' in samples

    vmm("resume", name)
    vm.send("v")
    vm.expect(r"verify pages=8192 bad=0 ")


def test_commands_name_the_flag_that_they_need(vmm):
    named(vmm, "a")
    one_line(vmm("exec", "a", "--", "true", check=False), 125, "--agent")
    for verb in ("heat", "reclaim"):
        one_line(vmm(verb, "a", check=False), 1, "--aging")
