"""What the drivers on KVM share: the probe, an HTTP API on a socket, and the link over vsock."""
