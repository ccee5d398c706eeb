"""QEMU on KVM, for hosts where neither Firecracker nor Cloud Hypervisor runs."""
