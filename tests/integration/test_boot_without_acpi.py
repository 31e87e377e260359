"""A kernel like Firecracker's older ones finds its CPUs, disks, keyboard and clock."""

import time

import pytest

from harness import initramfs
from harness.api import Api
from harness.placement import needs
from lab.source import kernel_without_acpi


@needs(kernel_without_acpi)
@pytest.mark.soak
@pytest.mark.linux
@pytest.mark.x86
@pytest.mark.parametrize("options", ["", "i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd"])
def test_the_mp_table_and_the_command_line_describe_the_machine(vmm, tmp_path, options):
    disks = []
    for number in range(8):
        (disk := tmp_path / f"{number}.img").write_bytes(str(number).encode() * 4096)
        disks += ["--disk", disk]
    script = """
        echo cpus=$(nproc) disks=$(for disk in /dev/vd?; do head -c 1 $disk; done)
        echo rtc=$(cat /sys/class/rtc/rtc0/since_epoch)
        until [ -e /sys/class/input/input0 ]; do sleep 0.1; done
        echo ready; sleep 1000
        """
    vm = vmm.run("--kernel", kernel_without_acpi(), "--initrd", initramfs(script),
                 "--cpus", 2, *disks,
                 "--cmdline", f"console=ttyS0 quiet reboot=k panic=-1 noxsave {options}")
    vm.expect("cpus=2 disks=01234567")
    assert abs(int(vm.expect(r"rtc=(\d+)\s")[1]) - time.time()) < 30
    vm.expect("ready")
    Api(vm.api_sock).put("/actions", action_type="SendCtrlAltDel")
    assert vm.wait() == 0
    assert "Restarting system" in vm.stdout
