"""x86 CPUs as KVM and as a snapshot describe them, read without any help from vmm."""

import contextlib
import fcntl
import gzip
import os
import struct
from dataclasses import dataclass
from pathlib import Path

from .snapshots import sections

EAX, EBX, ECX, EDX = range(4)
_CREATE_VM, _CHECK_EXTENSION, _CREATE_VCPU, _GET_TSC_KHZ = 0xae01, 0xae03, 0xae41, 0xaea3
_GET_SUPPORTED_CPUID, _GET_MSRS = 0xc008ae05, 0xc008ae88
_CAP_TSC_CONTROL = 60
_ARCH_CAPABILITIES = 0x10a
_FLAWS, _FOR_NESTING = 0x80004, 0x8
_XSAVE_OFFSET = 2068  # in a vCPU's section

# The leaf, subleaf and register of each word of features, and its bits that are not features.
_WORDS = {(1, 0, ECX): 0, (1, 0, EDX): 0, (6, 0, EAX): 0, (7, 2, EDX): 0, (0xd, 0, EAX): 0,
          (0xd, 0, EDX): 0, (0xd, 1, EAX): 0, (0x40000001, 0, EAX): 0, (0x80000001, 0, ECX): 0,
          (0x80000001, 0, EDX): 0x183f3ff, (0x80000007, 0, EDX): 0, (0x80000008, 0, EBX): 0,
          (0x80000021, 0, EAX): 0, (0x80000021, 0, ECX): 0,
          **{(7, 0, register): 0 for register in (EBX, ECX, EDX)},
          **{(7, 1, register): 0 for register in range(4)}}


@dataclass
class Cpu:
    cpuid: dict[tuple[int, int], list[int]]
    capabilities: int
    tsc_khz: int
    scales_tsc: bool = False

    def word(self, leaf: int, subleaf: int, register: int) -> int:
        return self.cpuid.get((leaf, subleaf), [0] * 4)[register]

    @property
    def vendor(self) -> str:
        return struct.pack("<3I", *(self.word(0, 0, part) for part in (EBX, EDX, ECX))).decode()

    @property
    def address_bits(self) -> int:
        sizes = self.word(0x80000008, 0, EAX)
        return sizes >> 16 & 0xff or sizes & 0xff

    def cpuid_shortfall(self, host: "Cpu") -> int:
        """How many of this guest's features the host lacks, counting its address width as one."""
        return (self.address_bits > host.address_bits) + sum(
            (self.word(*place) & ~host.word(*place) & ~others).bit_count()
            for place, others in _WORDS.items())

    def capability_shortfall(self, host: "Cpu") -> int:
        if not self.word(7, 0, EDX) >> 29 & 1:
            return 0
        lacking = (self.capabilities ^ _FLAWS) & ~(host.capabilities ^ _FLAWS)
        return (lacking & ~_FOR_NESTING).bit_count()

    def tsc_fits(self, host: "Cpu") -> bool:
        return host.scales_tsc or abs(self.tsc_khz - host.tsc_khz) * 4000 <= host.tsc_khz


def _cpuid(entries: bytes, layout: str) -> dict[tuple[int, int], list[int]]:
    return {(leaf, subleaf): words
            for leaf, subleaf, _, *words in struct.iter_unpack(layout, entries)}


def host_cpu() -> Cpu:
    with contextlib.ExitStack() as stack:
        def keep(fd: int) -> int:
            stack.callback(os.close, fd)
            return fd

        kvm = keep(os.open("/dev/kvm", os.O_RDWR))
        vcpu = keep(fcntl.ioctl(keep(fcntl.ioctl(kvm, _CREATE_VM)), _CREATE_VCPU))
        table = bytearray(struct.pack("<Q", 256) + bytes(256 * 40))
        fcntl.ioctl(kvm, _GET_SUPPORTED_CPUID, table)
        msr = bytearray(struct.pack("<3Q", 1, _ARCH_CAPABILITIES, 0))
        fcntl.ioctl(kvm, _GET_MSRS, msr)
        cpu = Cpu(_cpuid(table[8:8 + 40 * struct.unpack_from("<I", table)[0]], "<7I12x"),
                  struct.unpack("<3Q", msr)[2], fcntl.ioctl(vcpu, _GET_TSC_KHZ),
                  bool(fcntl.ioctl(kvm, _CHECK_EXTENSION, _CAP_TSC_CONTROL)))
    cpu.cpuid[1, 0][ECX] |= 1 << 24 | 1 << 31  # the TSC deadline and the hypervisor bit
    return cpu


def saved_cpu(path: Path) -> Cpu:
    """Of a snapshot, gzipped or not."""
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    offset, length = struct.unpack_from("<QQ", data, 16)
    metadata = dict(sections(data[offset:offset + length]))
    shape, state = (dict(sections(part[part.index(b"VMMSTATE"):]))
                    for part in (metadata["SHAP"], metadata["STAT"]))
    if "CPUX" in shape:
        capabilities = struct.unpack_from("<Q", shape["CPUX"])[0]
    else:
        vcpu = state["VCPU"]
        msrs = vcpu[_XSAVE_OFFSET + 4 + struct.unpack_from("<I", vcpu, _XSAVE_OFFSET)[0] + 12:]
        capabilities = next((value for index, value in struct.iter_unpack("<IQ", msrs)
                             if index == _ARCH_CAPABILITIES), 0)
    return Cpu(_cpuid(shape["CPUM"][8:], "<7I"), capabilities,
               struct.unpack_from("<I", shape["CPUM"])[0])
