"""From a container image to a working sandbox: commands, files, the network and templates."""

import fcntl
import os
import pty
import random
import signal
import struct
import subprocess
import termios
import urllib.request
from pathlib import Path

import pytest

from harness import CHECKOUT, TIMEOUT_S, Process, build_dir, linux_args, wait_until
from harness.default_guest import default_guest, released_guest
from harness.images import LAB_FLAGS, free_port, use_image, web_image
from harness.installs import install, installed

pytestmark = [pytest.mark.linux, pytest.mark.needs.with_args(web_image)]


def shell(vmm, name, script, *flags, **options):
    return vmm("exec", name, *flags, "--", "sh", "-c", script, **options).stdout


def page(port):
    def fetch():
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/", timeout=TIMEOUT_S) as reply:
                return reply.read()
        except OSError:
            return None

    return wait_until(fetch, what="the web server")


def templates(vmm):
    return list(vmm.folder.glob("cache/vmm/*/images/*/*.template"))


def check_terminal(vmm, name):
    master, slave = pty.openpty()
    fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", 30, 100, 0, 0))
    before = termios.tcgetattr(slave)
    script = "trap 'stty size' WINCH; trap 'exit 9' INT; stty size; while :; do sleep 0.1; done"
    client = vmm.spawn("exec", "-it", name, "--", "sh", "-c", script, stdin=slave)
    client.expect("30 100")
    fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
    client.expect("40 120")
    os.write(master, b"\x03")
    assert client.wait() == 9 and termios.tcgetattr(slave) == before
    os.close(master)
    os.close(slave)


def check_copies(vmm, name, folder):
    data = random.Random(1).randbytes(200_000)
    (folder / "a dir/sub").mkdir(parents=True)
    (folder / "a dir/sub/-x").write_bytes(data)
    (folder / "a dir/link").symlink_to("sub/-x")
    vmm("cp", folder / "a dir", f"{name}:/opt/new")
    vmm("cp", f"{name}:/opt/new", folder / "back")
    assert (folder / "back/link").read_bytes() == data and (folder / "back/link").is_symlink()
    missing = vmm("cp", f"{name}:/no/such", folder, check=False)
    assert missing.returncode and "no such file" in missing.stderr


def test_a_service_is_worked_in_forked_rolled_back_and_moved(vmm, tmp_path):
    port, fork_port = free_port(), free_port()
    (tmp_path / "note").write_text("copied\n")
    image = use_image(vmm, web_image())
    assert vmm("run", "--image", image, *LAB_FLAGS, "--name", "web", "-p", f"{port}:8080",
               "--copy", f"{tmp_path}/note:/etc/note", "--detach").stdout == "web\n"
    vmm.adopt_detached("web")
    assert page(port) == b"hello\n" and "entered red" in vmm("logs", "web").stdout
    assert shell(vmm, "web", "id; pwd; echo $COLOUR $HOME; hostname; cat /etc/note") == (
        "uid=70(web) gid=71(web) groups=50(staff)\n/srv\nred /srv\nweb\ncopied\n")
    assert shell(vmm, "web", "id -u; pwd; echo $COLOUR", "-u", "0", "-w", "/etc", "-e",
                 "COLOUR=a b") == "0\n/etc\na b\n"
    assert vmm("exec", "web", "--timeout", "1s", "--", "sleep", "999",
               check=False).returncode == 124
    check_terminal(vmm, "web")
    check_copies(vmm, "web", tmp_path)

    shell(vmm, "web", "echo parent >index.html; ! pidof sleep")
    vmm("fork", "web", "--name", "trial", "-p", f"{fork_port}:8080")
    vmm.adopt_detached("trial")
    assert page(fork_port) == b"parent\n"
    shell(vmm, "trial", "hostname >index.html")
    assert (page(fork_port), page(port)) == (b"trial\n", b"parent\n")
    shell(vmm, "trial", "killall httpd", check=False)
    assert vmm.json("wait", "trial")["reason"] == "poweroff"
    assert "main command has ended with status 143" in vmm("logs", "trial").stdout

    vmm("checkpoint", "web")
    shell(vmm, "web", "rm index.html")
    vmm("rollback", "web")
    assert page(port) == b"parent\n"

    # The other host has no cache.
    vmm("image", "rm", image)
    unplugged = vmm.receive()
    assert "give --net user" in vmm("migrate", "web", unplugged.address, check=False).stderr
    target = vmm.receive("-p", f"{(port := free_port())}:8080")
    vmm("migrate", "web", target.address)
    assert page(port) == b"parent\n"
    target.control("upgrade")
    vmm.adopt_detached(target.api_sock)
    assert page(port) == b"parent\n"


def test_later_runs_restore_a_template_and_are_themselves(vmm):
    def run(*flags):
        done = vmm("run", "--image", image, *LAB_FLAGS, *flags, "--", "sh", "-c", script,
                   input="input\n", check=False)
        assert done.returncode == 3, done
        lines = done.stdout.splitlines()
        assert lines[:2] == ["entered blue", "input"]
        return lines[2:]

    image = use_image(vmm, web_image())
    script = ("cat; hostname; cat /etc/machine-id; head -c 16 /dev/urandom | md5sum; "
              "mkdir /tmp/once && test ! -e /sys/class/net/eth0 && exit 3")
    first = run("-e", "COLOUR=blue")
    [template] = templates(vmm)
    made = template.stat().st_ctime_ns
    second = run("-e", "COLOUR=blue")
    assert template.stat().st_ctime_ns == made
    assert len(first) == 3 and not set(first) & set(second)

    with open(template, "r+b") as damaged:
        damaged.seek(2 << 20)
        damaged.write(bytes(16 << 20))
    run("-e", "COLOUR=blue")
    vmm("inspect", template)


@pytest.mark.slow
def test_what_changes_the_machine_has_a_template_of_its_own(vmm):
    image = use_image(vmm, web_image())
    for flags, cpus, count in ((["--no-template"], 1, 0), ([], 1, 1), (["--cpus", "2"], 2, 2)):
        done = vmm("run", "--image", image, *LAB_FLAGS, *flags, "--entrypoint", "nproc")
        assert (done.stdout, len(templates(vmm))) == (f"{cpus}\n", count)


@pytest.mark.slow
def test_a_service_is_told_of_a_shutdown(vmm):
    script = "trap 'echo saved; exit 0' TERM; echo up; sleep 999 & wait"
    vm = vmm.run("--image", use_image(vmm, web_image()), *LAB_FLAGS, "--on-term", "shutdown", "--",
                 "sh", "-c", script)
    vm.expect("up\n")
    vm.kill(signal.SIGTERM)
    vm.expect("saved\n")
    assert vm.wait() == 0


@pytest.mark.lab
def test_the_guest_reaches_the_world_but_not_the_hosts_own_addresses(vmm, tmp_path):
    """The lab has only loopback, so the world is one more address there."""
    world, link_local = "192.0.2.7", "169.254.7.7"
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.53\n")
    setup = (f"ip link set lo up; ip address add {world}/32 dev lo; "
             f"ip address add {link_local}/32 dev lo; "
             f"mount --bind {tmp_path}/resolv.conf /etc/resolv.conf; "
             f"echo served >{tmp_path}/index.html; "
             f"busybox httpd -fvvp 80 -h {tmp_path} & "
             f"/usr/bin/python3 -S {Path(__file__).parent}/name_server.py {world} & "
             "read end; kill $(jobs -p)")
    network = Process(["unshare", "-nm", "bash", "-c", setup])
    vmm.adopt(network)
    network.expect("listening")
    vmm.env["VMM_GUEST_DIR"] = str(default_guest())
    # Root in the guest can put any address on the wire.
    script = f"""
        ip link set lo down; ip address flush lo
        echo 1 >/proc/sys/net/ipv4/conf/eth0/route_localnet
        for host in 127.0.0.1 127.0.0.9 10.0.2.2 {link_local}; do
            timeout 2 wget -qO- http://$host/ &
        done; wait; echo tried
        wget -qO- http://example.test/
        (dd if=/dev/zero bs=1M count=4 | nc {world} 53 &) | head -n 1"""
    done = vmm("run", *LAB_FLAGS, "--net", "user", "--", "sh", "-c", script,
               prefix=["nsenter", "-n", "-m", f"--target={network.pid}"])
    assert done.stdout == f"tried\nserved\n{4 << 20}\n", done
    assert network.stderr.count("url:/") == 1
    network.send("\n")
    network.wait()


@pytest.mark.slow
@pytest.mark.needs.with_args(released_guest)
def test_a_released_guest_keeps_working(vmm, tmp_path):
    vmm.env["VMM_GUEST_DIR"] = str(released_guest())
    (tmp_path / "file").write_text("text")
    vm = vmm.run(*LAB_FLAGS, "--copy", f"{tmp_path}/file:/file")
    assert shell(vmm, vm.api_sock, "cat /file") == "text"
    vmm("cp", f"{vm.api_sock}:/file", tmp_path / "back")
    assert (tmp_path / "back").read_text() == "text"
    assert vm.control("exec", "--timeout", "1s", "--", "sleep", "99", check=False).returncode == 124
    assert "vmm-make-guest" in vm.control("exec", "-t", "--", "true", check=False).stderr
    assert vmm("run", *LAB_FLAGS, "--", "echo", "hi").stdout == "hi\n"


def test_the_python_example_keeps_the_best_fix(vmm):
    image = use_image(vmm, web_image())
    env = dict(vmm.env, VMM=str(vmm), PYTHONPATH=str(CHECKOUT / "vmm/python"))
    done = subprocess.run(["/usr/bin/python3", CHECKOUT / "examples/best_fix.py", image,
                           f"append={LAB_FLAGS[1]}"], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *results, kept = done.stdout.splitlines()
    vmm.adopt_detached(name := kept.removeprefix("kept "))
    assert results == ["the program fails", "fix 1 fails", "fix 2 passes", "fix 3 fails"]
    assert {path.name.partition(".")[0] for path in vmm.folder.glob("vmm/*")} == {name}


@pytest.mark.slow
def test_the_python_package(vmm, tmp_path, monkeypatch):
    image = use_image(vmm, web_image())
    for name, value in dict(vmm.env, VMM=str(vmm)).items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(CHECKOUT / "vmm/python")
    from libvmm import Error, Sandbox

    with Sandbox.start(image, append=LAB_FLAGS[1], env={"COLOUR": "green"}) as box:
        assert box.exec("echo $A; cat", input="-in", env={"A": "--x"}).stdout == "--x\n-in"
        with pytest.raises(subprocess.TimeoutExpired):
            box.exec(["sleep", "99"], timeout=0.5)
        with box.popen(["cat"]) as stream:
            stream.stdin.write(b"line\n")
            stream.stdin.flush()
            assert stream.stdout.readline() == b"line\n"
        box.write("/a/b", b"\0\xff")
        box.checkpoint("-tag")
        box.write("/a/b", "lost")
        box.rollback("-tag")
        box.download("/a", tmp_path / "x:y")
        box.upload(tmp_path / "x:y", "/c")
        with pytest.raises(Error, match="/none"):
            box.read("/none")
        box.snapshot(tmp_path / "snapshot")
        assert box.fork().read("/c/b") == b"\0\xff" and "entered green" in box.logs()
    with Sandbox.restore(tmp_path / "snapshot") as box:
        target = vmm.receive()
        assert box.migrate(target.address)["status"] == "completed"
    assert shell(vmm, target.api_sock, "wc -c </a/b") == "2\n"
    assert not list(vmm.folder.glob("vmm/*"))


@pytest.mark.slow
def test_the_agent_runs_alone_in_ones_own_guest(vmm):
    vm = vmm.run("--agent", *linux_args(
        "vmm-init --agent", modules=["virtio_mmio", "vmw_vsock_virtio_transport"],
        files={"usr/bin/vmm-init": build_dir() / "guest/vmm-init"}))
    vm.wait_ready()
    assert shell(vmm, vm.api_sock, "echo $A", "-e", "A=1") == "1\n"


@pytest.mark.slow
@pytest.mark.lab
@pytest.mark.needs.with_args(install)
def test_an_ordinary_user_needs_only_kvm(vmm):
    home, port = vmm.folder, free_port()
    subprocess.run(["cp", "-r", installed("vmm-make-guest").parents[1], home / "prefix"],
                   check=True)
    subprocess.run(["cp", "-r", default_guest(), home / "guest"], check=True)
    (home / "files/bin").mkdir(parents=True)
    subprocess.run(["cp", "/bin/busybox", home / "files/bin"], check=True)
    (home / "files/index.html").write_text("mine")
    subprocess.run(["chown", "-R", "1234:1234", home], check=True)
    vmm.path = home / "prefix/bin/vmm"
    vmm.env["VMM_GUEST_DIR"] = str(home / "guest")
    # Its own /dev/kvm, and no /dev/userfaultfd.
    user = ["unshare", "-m", "sh", "-ec", 'cp -a /dev/kvm /dev/kvm$$; chmod 666 /dev/kvm$$; '
            'mount --bind /dev/kvm$$ /dev/kvm; cd /; exec setpriv --reuid=1234 --regid=1234 '
            '--clear-groups "$@"', "sh"]

    vmm("run", "--image", home / "files", *LAB_FLAGS, "--name", "web", "-p", f"{port}:80", "-d",
        "--", "busybox", "httpd", "-f", prefix=user)
    vmm.adopt_detached("web", prefix=user)
    assert page(port) == b"mine"
    vmm("fork", "web", "--name", "trial", prefix=user)
    assert vmm("exec", "trial", "--", "busybox", "stat", "-c", "%u", "/index.html",
               prefix=user).stdout == "0\n"
    vmm("stop", "trial", prefix=user)
    taken = vmm("run", "--builtin", "idle", "-p", f"{port}:80", prefix=user, check=False)
    assert f"cannot publish port {port}" in taken.stderr
