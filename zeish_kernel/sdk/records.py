"""The SDK's records, at the path that released programs and their pickles hold."""

from zeish_kernel.api.records import *  # noqa: F403
