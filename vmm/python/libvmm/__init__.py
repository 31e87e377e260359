"""Sandboxes in microVMs, through the `vmm` command. docs/python.md is the manual."""

from ._command import Error
from ._sandbox import Sandbox

__all__ = ["Error", "Sandbox"]
