"""Guests migrate between two labs whose CPUs or kernels differ, over a cable."""

import contextlib
import json
import os
import re
import shlex
import socket
import sys
from pathlib import Path

import pytest

from harness import CHECKOUT, Process, build_dir, stock_kernel
from harness.linux import CMDLINE
from harness.placement import needs
from lab import cpio
from lab.debian import foreign_root
from lab.host import Lab
from lab.paths import ARCH
from lab.slots import lab_slots
from runner.build import build_for_labs

LIMIT_S = 1500
pytestmark = [pytest.mark.outside, pytest.mark.slow, pytest.mark.timeout(2 * LIMIT_S)]

SERVE = """
import socket, sys
from lab.host import Lab
sys.exit({lab!r}.run(["sh"], stdin=0, cable=socket.socket(fileno={cable})))
"""

# For each line of input: a checksum of its data, what went wrong, and the features that it uses.
INIT = """#!/bin/busybox sh
/bin/busybox mount -t proc proc /proc
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
dd if=/dev/urandom of=/data bs=64k count=16 2>/dev/null
while read -r word; do
    sleep 0.01
    echo "$word:" $(md5sum </data) $(dmesg | grep -cE 'BUG|Oops|Call [Tt]race|unchecked MSR') \\
        $(grep -m1 -E '^(flags|Features)' /proc/cpuinfo) end
done
"""


class Host:
    """A shell in a lab. Each VM has a name, and a console in the files NAME.in and NAME.out."""

    def __init__(self, stack, lab, cable, number):
        self.address = f"10.0.0.{number}"
        self.shell = stack.enter_context(Process(
            [sys.executable, "-c", SERVE.format(lab=lab, cable=cable.fileno())],
            pass_fds=[cable.fileno()], env=os.environ | {"PYTHONPATH": str(CHECKOUT / "tests")}))
        # An instruction clock skips idle time, which would outrun the other lab and end the link.
        self.shell.send(f"PATH={shlex.quote(str(build_dir(lab.arch) / 'vmm'))}:$PATH; cd /run/tmp\n"
                        + "chrt --idle 0 sh -c 'while :; do :; done' &\n" * lab.icount)

    def __call__(self, command, status=0):
        self.shell.send(f"{{ {command}\n}} 2>&1 </dev/null; echo \"<status $?>\"\n")
        output, actual = self.shell.expect(r"(?s)(.*?)<status (\d+)>\n", LIMIT_S).groups()
        assert int(actual) == status, f"{command}\n{output}"
        return output

    def connect(self):
        self(f"modprobe virtio_net && ip addr add {self.address}/24 dev eth0 && "
             "ip link set eth0 up")

    def start(self, name, verb, *args):
        self(f"rm -f {name}.*; mkfifo {name}.in; : >{name}.out; "
             f"vmm {verb} --name {name} {shlex.join(map(str, args))} <>{name}.in >>{name}.out 2>&1 "
             f"& echo $! >{name}.pid")

    def expect(self, name, pattern):
        return self(f"until grep -E '{pattern}' {name}.out; do kill -0 $(cat {name}.pid) || "
                    f"{{ cat {name}.out; break; }}; sleep 0.05; done; grep -q -E '{pattern}' "
                    f"{name}.out")

    def ask(self, name, text, pattern):
        self(f"printf '{text}' 1<>{name}.in")
        return self.expect(name, pattern)

    def send(self, name, target, status=0):
        target.start(name, "receive", f"tcp:{target.address}:0", "--insecure")
        address = target.expect(name, "^listening on .*:[0-9]+").split()[-1]
        return self(f"vmm migrate {name} {address} --insecure --mode postcopy --link-timeout 10m "
                    "--json", status)


@contextlib.contextmanager
def two_hosts(labs, tmp_path):
    """Yields them, their CPUs, and the flags for a baseline of both."""
    with lab_slots(2), contextlib.ExitStack() as stack:
        cables = [stack.enter_context(end) for end in socket.socketpair()]
        hosts = [Host(stack, lab, cables[index], index + 1) for index, lab in enumerate(labs)]
        cpus, baseline = [], []
        for host in hosts:
            host.connect()
            (path := tmp_path / host.address).write_text(host("vmm doctor --cpu"))
            cpus.append(json.loads(path.read_text()))
            baseline += ["--cpu-baseline", path]
        yield hosts, cpus, baseline


def refusal(source, target):
    """Of a guest without a baseline, which is not paused for it."""
    source.start("plain", "run", "--builtin", "memory,wait=1", "--memory", "8M")
    source.expect("plain", "^ready")
    output = source.send("plain", target, status=1)
    assert json.loads(re.search(r"(?s)\{.*\}", output)[0])["downtime_ms"] == 0
    assert " bad=0 " in source.ask("plain", "v", "^verify .* bad=[0-9]+ ")
    source("vmm stop plain")
    named, more = re.search(r"host lacks: (.*?)(?: and (\d+) more in its log)?;", output).groups()
    log = target.expect("plain", "also lacks: .*") if more else ""
    logged = [name for line in re.findall("also lacks: (.*)", log) for name in line.split(", ")]
    assert len(logged) == int(more or 0)
    return named.split(", ") + logged


def there_and_back(first, second, arch, tmp_path, baseline):
    """Linux starts on the first and the built-in guest on the second. Returns Linux's features."""
    root = Path("/") if arch == ARCH else foreign_root(arch)
    (initrd := tmp_path / "initrd").write_bytes(cpio.archive({
        "init": INIT, "bin/busybox": root / "bin/busybox"}))
    first.start("linux", "run", "--kernel", stock_kernel("stable", arch).uncompressed, "--initrd",
                initrd, "--cmdline", f"{CMDLINE} noxsave", "--memory", "128M", *baseline)
    second.start("bare", "run", "--builtin", "memory,wait=1", "--cpus", 2, "--memory", "8M",
                 *baseline)
    before = first.ask("linux", r"here\n", "^here: .* end").split()[1:]
    assert before[2] == "0"
    second.expect("bare", "^ready")
    for source, target in ((first, second), (second, first)):
        source.send("linux", target)
        assert target.ask("linux", r"there\n", "^there: .* end").split()[1:] == before
        target.send("bare", source)
        assert " bad=0 " in source.ask("bare", "v", "^verify .* bad=[0-9]+ ")
    return set(before)


def x86(**fields):
    """On an instruction clock, as QEMU cannot scale the TSC."""
    return Lab("amd64", icount=True, memory_mib=1024, **fields)


def arm64(**fields):
    return Lab("arm64", memory_mib=1024, **fields)


@needs(build_for_labs)
def test_two_x86_models(tmp_path):
    """The older one has 3DNow!, and no XSAVE."""
    with two_hosts([x86(cpu="EPYC"), x86(cpu="phenom")], tmp_path) as (hosts, cpus, baseline):
        new, old = (set(cpu["features"]) for cpu in cpus)
        assert {"aes", "xsave"} <= new - old and "3dnow" in old - new
        assert set(refusal(*hosts)) == new - old
        assert set(refusal(*reversed(hosts))) == old - new
        seen = there_and_back(*hosts, "amd64", tmp_path, baseline)
        # Linux's init_amd() lists these two by the CPU's family, whatever CPUID says of them.
        assert "popcnt" in seen and seen & (new ^ old) <= {"3dnowprefetch", "arat"}


@needs(build_for_labs)
def test_two_arm64_models(tmp_path):
    """Only the latest kernel lets a guest keep its MIDR."""
    labs = [arm64(kernel="latest", cpu=cpu) for cpu in ("neoverse-n1", "cortex-a76")]
    with two_hosts(labs, tmp_path) as (hosts, cpus, baseline):
        one, other = (cpu["registers"]["MIDR_EL1"] for cpu in cpus)
        assert f"MIDR_EL1={one} (it has {other})" in refusal(*hosts)
        assert "asimd" in there_and_back(*hosts, "arm64", tmp_path, baseline)


@needs(build_for_labs)
@pytest.mark.parametrize("lab", [x86, arm64])
def test_from_the_stable_kernel_to_the_latest_and_back(tmp_path, lab):
    with two_hosts([lab(), lab(kernel="latest")], tmp_path) as (hosts, _, baseline):
        assert hosts[0]("uname -r") != hosts[1]("uname -r")
        there_and_back(*hosts, lab().arch, tmp_path, baseline)
