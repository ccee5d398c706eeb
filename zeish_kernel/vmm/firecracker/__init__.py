"""The Firecracker driver, for hosts with working KVM."""
