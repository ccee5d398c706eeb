"""Jupyter kernels and sandboxes in microVMs, with snapshot, restore and fork.

The relay imports this package at every kernel start, so the SDK is imported only when it is asked for.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from zeish_kernel.sdk.public import *  # noqa: F403
else:

    def __getattr__(name):
        # `from zeish_kernel import settings` asks here first, and submodules' names are lower-case.
        if name[:1].isupper() or name == "__all__":
            from zeish_kernel.sdk import public

            if name == "__all__" or name in public.__all__:
                return getattr(public, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return [*globals(), *__getattr__("__all__")]
