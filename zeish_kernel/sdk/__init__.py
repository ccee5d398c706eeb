"""The SDK. Its public names are exported by `zeish_kernel`."""
