"""Shared support for the integration tests and the benchmarks."""

from lab.kernel import stock_kernel
from lab.paths import ARCH, CHECKOUT, IN_LAB, build_dir

from .linux import initramfs, linux_args
from .process import TIMEOUT_S, Process, wait_until
from .vm import Vm, Vmm, migrate

__all__ = ["ARCH", "CHECKOUT", "IN_LAB", "TIMEOUT_S", "Process", "Vm", "Vmm", "build_dir",
           "initramfs", "linux_args", "migrate", "stock_kernel", "wait_until"]
