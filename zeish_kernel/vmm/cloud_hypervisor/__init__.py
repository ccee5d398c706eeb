"""Cloud Hypervisor, from PATH."""
