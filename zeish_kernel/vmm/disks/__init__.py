"""The ways in which a VMM is given a chain of qcow2 layers as its disk."""
