"""The SDK's exceptions, at the path that released programs and their pickles hold."""

from zeish_kernel.api.exceptions import *  # noqa: F403
