"""Machines: running VMs, from the choice of a VMM to their snapshots."""
