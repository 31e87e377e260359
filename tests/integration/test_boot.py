"""Booting: kernel formats, CPUs, memory, power-off, and kernels that cannot boot."""

import gzip
import platform
import re
import struct
import time

import pytest

from harness import build_dir, initramfs, linux_args, stock_kernel
from harness.linux import CMDLINE, tiny_kernel

X86 = platform.machine() == "x86_64"


def workload():
    return (build_dir() / "guest/workload.elf").read_bytes()


def facts(vm):
    """The guest's KEY=VALUE lines, once it has ended."""
    assert vm.wait() == 0, vm.report()
    return dict(re.findall(r"^(\w+)=(.*?)\r?$", vm.stdout, re.MULTILINE))


@pytest.mark.linux
@pytest.mark.arm64
def test_debian_sees_the_whole_machine(vmm):
    started = time.time()
    vm = vmm.run(*linux_args("""
        cd /sys/devices/system/cpu
        echo online=$(cat online)
        echo siblings=$(cat cpu2/topology/thread_siblings_list)
        echo socket=$(cat cpu3/topology/package_cpus_list)
        echo ram_end=$(grep 'System RAM' /proc/iomem | tail -n 1 | sed 's/.*-//; s/ .*//')
        echo generation=$(ls /sys/bus/platform/drivers/vmgenid | grep -ci 'vmgenctr\\|vmgenid')
        echo date=$(date +%s)
        echo complaints=$(dmesg | grep -i 'firmware bug\\|acpi.*error\\|acpi.*warn\\|call trace')
        echo ready; read word; echo word=$word
        """), "--cpus", 4, "--smt", "--memory", "3200M")
    vm.expect("ready")
    vm.send("typed\n")
    seen = facts(vm)
    assert started - 2 <= int(seen.pop("date")) <= time.time() + 2
    assert int(seen.pop("ram_end"), 16) + 1 == ((1024 if X86 else 2048) + 3200) << 20
    assert seen == {"online": "0-3", "siblings": "2-3", "socket": "0-3", "generation": "1",
                    "complaints": "", "word": "typed"}
    assert vm.stderr == ""


@pytest.mark.linux
@pytest.mark.arm64
@pytest.mark.slow("lab")
def test_the_packaged_kernel_boots_and_reboots(vmm, tmp_path):
    kernel = tmp_path / "a kernel.gz"
    kernel.write_bytes(gzip.compress(stock_kernel().image.read_bytes(), 1))
    vm = vmm.run("--kernel", kernel, "--initrd", initramfs("echo up=yes; reboot -f"),
                 "--cmdline", CMDLINE)
    assert facts(vm) == {"up": "yes"}
    assert "Restarting system" in vm.stdout
    assert vm.stderr == ""


@pytest.mark.linux
@pytest.mark.x86
def test_an_elf_without_a_pvh_note_gets_the_64_bit_protocol(vmm, tmp_path):
    elf = stock_kernel().uncompressed.read_bytes()
    note = struct.pack("<I", 18) + b"Xen\0"
    assert elf.count(note) == 1
    kernel = tmp_path / "vmlinux"
    kernel.write_bytes(elf.replace(note, bytes(4) + b"Xen\0"))
    script = "echo loader=$(cat /proc/sys/kernel/bootloader_type)"
    vm = vmm.run("--kernel", kernel, "--initrd", initramfs(script), "--cmdline", CMDLINE)
    assert facts(vm) == {"loader": "255"}


@pytest.mark.arm64
def test_a_bare_metal_elf_boots_with_64_cpus(vmm):
    done = vmm("run", "--kernel", build_dir() / "guest/workload.elf", "--cpus", 64,
               "--cmdline", "hello cpus=64")
    assert done.stdout.strip() == "hello cpus=64"


def foreign_elf():
    elf = bytearray(workload())
    struct.pack_into("<H", elf, 18, 183 if X86 else 62)
    return elf


def foreign_image():
    image = bytearray(8192)
    offset, magic = (0x38, b"ARMd") if X86 else (0x202, b"HdrS")
    image[offset:offset + 4] = magic
    return image


@pytest.mark.arm64
@pytest.mark.parametrize("contents, message", [
    (None, "No such file"),
    (bytes, "is empty"),
    (lambda: b"just some text\n" * 100, "not a kernel"),
    (lambda: workload()[:40], "truncated"),
    (lambda: workload()[:5000], "truncated"),
    (lambda: gzip.compress(workload())[:2000], "truncated"),
    (lambda: stock_kernel().image.read_bytes()[:1 << 20], "truncated"),
    (foreign_elf, "is for (arm64|x86-64), and this host is"),
    (foreign_image, "is for (arm64|x86-64), and this host is"),
], ids=["missing", "empty", "text", "header", "elf", "gzip", "image", "foreign-elf",
        "foreign-image"])
def test_a_bad_kernel_gets_one_clear_line(vmm, tmp_path, contents, message):
    kernel = tmp_path / "kernel"
    if contents:
        kernel.write_bytes(contents())
    done = vmm("run", "--kernel", kernel, check=False)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert str(kernel) in line and re.search(message, line)


@pytest.mark.arm64
def test_too_little_memory_says_how_much_is_needed(vmm):
    done = vmm("run", "--kernel", stock_kernel().image, "--memory", "16M", check=False)
    assert done.returncode == 1
    assert re.fullmatch(r".*too little memory.* takes \d+ MiB, and the VM has 16.*\n", done.stderr)


@pytest.mark.x86
def test_an_internal_error_shows_the_place_and_the_bytes(vmm, tmp_path):
    # In 32-bit mode: fldl 0xd1000000. KVM must emulate it, as that is no RAM, and cannot.
    code = bytes.fromhex("dd05000000d1")
    kernel = tmp_path / "kernel"
    kernel.write_bytes(tiny_kernel(code))
    done = vmm("run", "--kernel", kernel, check=False)
    assert done.returncode == 1
    assert "at 0x100000 (bytes dd 05 00 00 00 d1" in done.stderr
    assert "cannot emulate" in done.stderr
