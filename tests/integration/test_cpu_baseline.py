"""`vmm doctor --cpu` and `--cpu-baseline` on one host, and a host that cannot run Linux."""

import codecs
import json
import re
import struct
import time

import pytest

from harness import ARCH, CHECKOUT, build_dir, migrate
from harness.cpus import EBX, ECX, host_cpu, saved_cpu
from harness.default_guest import default_guest
from harness.host import boots_linux
from harness.migration import busy_guest, verify
from harness.placement import needs
from harness.snapshots import SnapshotFile, sections

FIXTURES = CHECKOUT / "tests/fixtures/cpus"
HELLO = ("run", "--builtin", "hello", "--memory", "4M")


@pytest.fixture
def own(vmm):
    return json.loads(vmm("doctor", "--cpu").stdout)


def write(path, description):
    path.write_text(json.dumps(description, indent=2))
    return path


def flags(*baselines):
    return [word for baseline in baselines for word in ("--cpu-baseline", baseline)]


def refusal(vmm, *baselines):
    done = vmm(*HELLO, *flags(*baselines), check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done
    return done.stderr


def moved_and_saved(vmm, tmp_path, *baselines):
    vm, _ = migrate(busy_guest(vmm, "--cpus", 2, *flags(*baselines), memory="8M"))
    verify(vm)
    vm.control("snapshot", tmp_path / "snapshot")
    return tmp_path / "snapshot"


@pytest.mark.x86
def test_files_give_what_they_have_in_common(vmm, tmp_path, own):
    def swap(name, reserved, **changes):
        features = [*(feature for feature in own["features"] if feature != name), reserved]
        return write(tmp_path / name, own | {"features": features, **changes})

    host = host_cpu()
    assert (own["vendor"], own["physical_address_bits"]) == (host.vendor, host.address_bits)
    first = swap("x2apic", "cpuid.0x7.0.ebx.22", physical_address_bits=36)
    assert "this host lacks: cpuid.0x7.0.ebx.22;" in refusal(vmm, first)
    second = swap("tsc_adjust", "cpuid.0x7.0.ecx.15")
    guest = saved_cpu(moved_and_saved(vmm, tmp_path, first, second))
    assert host.word(1, 0, ECX) >> 21 & 1 and not guest.word(1, 0, ECX) >> 21 & 1
    assert host.word(7, 0, EBX) >> 1 & 1 and not guest.word(7, 0, EBX) >> 1 & 1
    assert guest.address_bits == 36 and not guest.cpuid_shortfall(host)


@pytest.mark.x86
@pytest.mark.parametrize("level, bits", [
    ("x86-64-v2", {"pni": 0, "ssse3": 9, "cx16": 13, "sse4_1": 19, "sse4_2": 20, "popcnt": 23}),
    ("x86-64-v3", {"pni": 0, "ssse3": 9, "cx16": 13, "sse4_1": 19, "sse4_2": 20, "popcnt": 23,
                   "fma": 12, "movbe": 22, "xsave": 26, "avx": 28, "f16c": 29})])
def test_a_level_is_given_whole_or_refused(vmm, tmp_path, own, level, bits):
    offered = host_cpu().word(1, 0, ECX)
    baselines = [level]
    if lacking := {name for name, bit in bits.items() if not offered >> bit & 1}:
        named = re.search("this host lacks: (.*);", refusal(vmm, level))[1].split(", ")
        assert bits.keys() & named == lacking
        baselines.append(write(tmp_path / "own", own))
    guest = saved_cpu(moved_and_saved(vmm, tmp_path, *baselines))
    from_kvm = 1 << 21 | 1 << 24 | 1 << 31
    assert guest.word(1, 0, ECX) == offered & sum(1 << bit for bit in bits.values()) | from_kvm


@pytest.mark.lab
@pytest.mark.arm64
def test_an_arm64_file_lowers_id_registers_and_is_refused_elsewhere(vmm, tmp_path, own):
    if ARCH != "arm64":
        assert "architecture is arm64" in refusal(vmm, FIXTURES / "1-neoverse-n1.json")
        return
    assert "architecture is x86_64" in refusal(vmm, FIXTURES / "1-genoa.json")
    assert "arm64 has no levels" in refusal(vmm, "x86-64-v2")

    def with_isar0(value):
        registers = own["registers"] | {"ID_AA64ISAR0_EL1": hex(value)}
        return write(tmp_path / hex(value), own | {"registers": registers})

    isar0, aes, sha3_sm3 = int(own["registers"]["ID_AA64ISAR0_EL1"], 16), 0xf0, 0x11 << 32
    assert isar0 & aes
    assert ("ID_AA64ISAR0_EL1.SHA3=1 (it has 0), ID_AA64ISAR0_EL1.SM3=1 (it has 0);"
            in refusal(vmm, with_isar0(isar0 | sha3_sm3)))
    saved = SnapshotFile(moved_and_saved(vmm, tmp_path, with_isar0(isar0 & ~aes | sha3_sm3),
                                         FIXTURES / "1-neoverse-n1.json")).metadata["STAT"]
    for kind, registers in sections(saved[saved.index(b"VMMSTATE"):]):
        assert kind != "VCPU" or struct.pack("<QQ", 0x603000000013c030, isar0 & ~aes) in registers


def test_a_file_as_people_save_it(vmm, tmp_path, own):
    text = json.dumps({"comment": "Zürich, rack 3", **own}, indent=2, ensure_ascii=False) + "\n"
    windows = text.replace("\n", " \t\r\n") + "\r\n"
    forms = [text.encode("utf-8-sig"), windows.encode(), windows.encode("utf-16"),
             codecs.BOM_UTF16_BE + text.encode("utf-16-be")]
    for index, form in enumerate(forms):
        (tmp_path / f"a b {index}").write_bytes(form)
    done = vmm(*HELLO, *flags(*tmp_path.glob("a b *"), "/dev/stdin"), "--console", "/dev/stdout",
               input=text)
    assert "hello" in done.stdout


def test_a_bad_file_is_refused_with_the_cause(vmm, tmp_path, own):
    text = json.dumps(own, indent=2)
    cases = {
        "is empty": b"",
        "line 3 is not valid JSON": text.replace('"arch"', "arch").encode(),
        "duplicate object key": text.replace("{", '{"arch": "",', 1).encode(),
        "nor UTF-16 with a byte order mark": text.encode("utf-16-le"),
        "cannot be read as UTF-16": text.encode("utf-16")[:-1],
        'no "vmm_cpu_baseline" number': vmm("doctor", "--json", check=False).stdout.encode(),
        "format version 2": json.dumps(own | {"vmm_cpu_baseline": 2}).encode(),
    }
    changes = {
        'no feature "AVX2"': {"features": ["AVX2"]},
        "feature 1 is not a name": {"features": [3]},
        "every guest needs: sse2;": {"features": list(set(own.get("features", ())) - {"sse2"})},
        "from 32 to 52": {"physical_address_bits": "48"},
        "of 12 characters": {"vendor": "AMD"},
        "CPU vendor is CentaurHauls": {"vendor": "CentaurHauls"},
    } if ARCH == "amd64" else {
        'no ID register "SCTLR_EL1"': {"registers": {"SCTLR_EL1": "0x1"}},
        "64-bit number in quotes": {"registers": {"CTR_EL0": 1}},
        "counter frequency is 1 Hz": {"counter_hz": 1},
    }
    cases |= {words: json.dumps(own | change).encode() for words, change in changes.items()}
    for words, content in cases.items():
        (tmp_path / "file").write_bytes(content)
        assert words in refusal(vmm, tmp_path / "file")
    for words, path in {"limit of 64 KiB": "/dev/zero", "Is a directory": tmp_path,
                        "no such file or level": "x86-64-v9"}.items():
        assert re.search(f"^vmm: CPU baseline {path}: .*{words}", refusal(vmm, path))


@pytest.mark.x86
@needs(default_guest)
def test_a_silent_guest_is_blamed_on_the_host_only_if_that_cannot_run_linux(vmm):
    vmm.env["VMM_GUEST_DIR"] = str(default_guest())
    if boots_linux():
        # The built-in guest, booted as a kernel, has no agent either.
        image = build_dir() / "guest/workload.elf"
        vm = vmm.spawn("run", "--kernel", image, "--cmdline", "idle,tick=100ms", "--verbose",
                       "--", "true")
        vm.expect_stderr("tick n=20 ")
        assert "cannot run Linux" not in vm.stderr
        return
    # The two seconds are the monitor's, so they start once the guest's files have been loaded.
    vm = vmm.run("--paused", "--", "true")
    vm.stats()
    start = time.monotonic()
    vm.control("resume")
    vm.expect_stderr("^vmm: this host cannot run Linux guests: .*hardware virtualization")
    assert time.monotonic() - start < 2
    assert vm.wait() == 125
