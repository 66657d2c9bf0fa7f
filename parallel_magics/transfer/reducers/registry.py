"""Gives `worker/changes.py` the type of a cached function."""

from parallel_magics.transfer.adapters.cpython import CACHED_FUNCTION

__all__ = ["CACHED_FUNCTION"]
