"""The QEMU driver, for hosts without working KVM."""
