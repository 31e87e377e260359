"""The lab: an emulated host with hardware-style KVM, built from Debian packages."""
