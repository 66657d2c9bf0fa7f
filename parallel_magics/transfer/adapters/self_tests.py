"""Checks, at first use, that a shortcut through private memory works in this process."""

import functools
from collections.abc import Callable


def self_test(check: Callable[[], bool]) -> Callable[[], bool]:
    """Make a check run only once, and count any error in it as a failure."""

    @functools.cache
    @functools.wraps(check)
    def passes() -> bool:
        try:
            return check()
        except Exception:
            return False

    return passes
