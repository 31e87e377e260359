"""Guests are saved and moved under kvm_intel, in one boot of the Intel lab."""

import json
import re
import subprocess
import time
from pathlib import Path

import pytest

from harness import initramfs, stock_kernel
from harness.linux import CMDLINE, with_libraries
from lab import bochs

pytestmark = [pytest.mark.slow, pytest.mark.outside, pytest.mark.x86]

# It answers as the bare-metal guest does. The sleep needs a timer that survived the move.
LINUX = """
    dd if=/dev/urandom of=/data bs=64k count=16 2>/dev/null
    md5sum /data >/sum
    echo ready
    while read -r line; do
        sleep 0.01
        bad=$(dmesg | grep -cE 'BUG|Oops|segfault|Call [Tt]race|detected stall')
        md5sum -cs /sum || bad=data
        echo "verify pages=256 bad=$bad us=0"
    done
"""


@pytest.mark.timeout(3 * 3600)
def test_guests_are_restored_and_moved_on_intel(vmm, capsys):
    http = next(Path("/usr/lib").glob("*/libmicrohttpd.so.12"))  # vmm loads it on demand
    needed = re.findall(r"\s(/.*) \(0x", subprocess.check_output(["ldd", http], text=True))
    files = with_libraries([vmm.path]) | {str(name): Path(name) for name in (http, *needed)} | {
        "guest/kernel": stock_kernel().uncompressed,
        "guest/initrd": initramfs(LINUX),
        "guest/cmdline": f"{CMDLINE} clearcpuid=xsaves,xsavec",
    }
    lines, started = [], time.monotonic()

    def on_line(line):
        lines.append(line)
        with capsys.disabled():
            print(f"intel lab, {time.monotonic() - started:4.0f} s: {line[:100]}", flush=True)

    status = bochs.run(Path(__file__).with_name("intel_lab.sh").read_text(), files, on_line)
    console = "\n".join(lines)
    assert status == 0, console
    assert "host GenuineIntel ept=Y" in lines
    answers = re.findall(r"^answer (\S+) verify pages=[1-9]\d* bad=(\w+) ", console, re.M)
    stats = {name: json.loads(text) for name, text in re.findall(r"stats (\S+) ({.*})", console)}
    for guest in ("bare", "linux"):
        for step in ("restored", "moved"):
            for faults in ("per-vcpu", "exit"):
                name = f"{guest}-{step}-{faults}"
                exits = sum(vcpu["memory_fault_exits"] for vcpu in stats[name]["vcpus"])
                assert {bad for who, bad in answers if who == name} == {"0"}, name
                assert stats[name]["faults"] > 0, name
                assert (exits > 0) == (faults == "exit"), name
