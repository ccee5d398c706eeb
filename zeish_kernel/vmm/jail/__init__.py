"""The confinement that each VMM runs in: namespaces, a few read-only files, and a system call filter."""
