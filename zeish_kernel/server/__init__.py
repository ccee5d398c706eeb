"""`zeish serve`: the SDK's operations and remote kernels, over HTTP."""
