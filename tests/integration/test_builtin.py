"""The bare-metal guest, on which most other tests rely to notice damaged memory."""

import os
import re
from pathlib import Path

import pytest

from harness import ARCH, build_dir
from harness.qemu import Qemu

PAGE = 4096
RAM_START = 0x8000_0000 if ARCH == "arm64" else 0


def values(vm, name):
    line = vm.expect(rf"^{name} (.*)\n")[1]
    return {key: int(value, 0) for key, value in re.findall(r"(\w+)=(\w+)", line)}


def ask(vm, key, name):
    vm.send(key)
    return values(vm, name)


@pytest.mark.arm64
@pytest.mark.parametrize("options, touches", [
    ("pattern=sequential", 2 * 1024),
    ("pattern=random,touch=line", 2 * 1024),
    ("pattern=random,overlap=1", 2 * 3 * 1024),
    ("pattern=random,hot=1M,readonly=256K", 2 * 256),
    ("access=read,stride=64K,overlap=1", 2 * 3 * 64),
    ("page=16K,rest=1ms", 2 * 256),
])
def test_passes_end_with_every_page_right(vmm, options, touches):
    output = vmm("run", "--cpus", 3, "--memory", "32M", "--builtin",
                 f"memory,size=4M,passes=2,{options}").stdout
    assert re.search(r"^verify pages=\d+ bad=0 ", output, re.M)
    assert f"done pages={touches} bad=0 passes=2 " in output


def test_commands_interrupt_a_pass_and_it_goes_on(vmm):
    vm = vmm.run("--cpus", 2, "--memory", "32M", "--builtin", "memory,pattern=random,progress=20ms")
    pages = values(vm, "ready")["pages"]
    while values(vm, "progress")["passes"] < 2:
        pass
    assert ask(vm, "v", "verify") | {"us": 0} == {"pages": pages, "bad": 0, "us": 0}

    held = ask(vm, "h", "held")["pages"]
    stats = ask(vm, "s", "stats")
    assert stats["pages"] == stats["stalls"] == held
    assert 0 < stats["p50_ns"] <= stats["p99_ns"] <= stats["p999_ns"] <= stats["max_ns"]
    assert ask(vm, "s", "stats")["pages"] == 0
    ask(vm, "p", "pass")
    assert ask(vm, "p", "pass")["pages"] == pages

    count = ask(vm, "c", "count")["pages"]
    vm.send("g")
    while values(vm, "progress")["pages"] == count:
        pass
    assert ask(vm, "q", "done")["bad"] == 0
    assert vm.wait() == 0


def test_every_kind_of_damage_is_noticed(vmm):
    vm = vmm.run("--memory", "32M", "--memory-backend", "memfd", "--builtin", "memory,wait=1")
    base = values(vm, "ready")["base"] - RAM_START
    ram = next(fd for fd in Path(f"/proc/{vm.pid}/fd").iterdir()
               if "memfd:" in os.readlink(fd) and fd.stat().st_size >= 32 << 20)
    with open(ram, "r+b", buffering=0) as file:
        def read(page):
            return os.pread(file.fileno(), PAGE, base + page * PAGE)

        old = read(0)
        assert ask(vm, "p", "pass")["bad"] == 0
        torn = read(3)[:-1] + bytes([read(3)[-1] ^ 1])
        for page, data in enumerate([old, bytes(PAGE), read(9), torn]):
            os.pwrite(file.fileno(), data, base + page * PAGE)
    assert ask(vm, "v", "verify")["bad"] == 4
    assert re.findall(r"kind=(\w+)", vm.stdout) == ["stale", "zero", "wrong", "torn"]
    assert ask(vm, "p", "pass")["bad"] == 8


@pytest.mark.x86
def test_memory_goes_on_above_the_hole(vmm):
    output = vmm("run", "--memory", "3100M", "--builtin", "memory,base=3060M,passes=1").stdout
    assert f"verify pages={40 * 256} bad=0 " in output


def test_too_little_memory_is_reported(vmm):
    output = vmm("run", "--memory", "32M", "--builtin", "memory,size=32M").stdout
    assert output.startswith("error only 30M of RAM is free")


def test_a_mistyped_key_is_refused_before_boot(vmm):
    done = vmm("run", "--builtin", "memory,sise=1M", check=False)
    assert done.returncode and not done.stdout
    assert "'sise'" in done.stderr and " size " in done.stderr


@pytest.mark.x86
def test_qemu_boots_the_same_guest():
    with Qemu(kernel=build_dir() / "guest/workload.elf", cpus=2, memory_mib=32,
              cmdline="memory,size=4M,wait=1 cpus=2") as qemu:
        assert values(qemu, "ready")["cpus"] == 2
        assert ask(qemu, "p", "pass")["pages"] == 1024
        assert ask(qemu, "v", "verify")["bad"] == 0
        qemu.send("q")
        assert qemu.wait() == 0
