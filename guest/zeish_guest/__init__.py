"""What runs inside a machine: init, sandboxd, the magics, and the wire format of the link."""
