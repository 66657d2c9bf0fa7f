"""Reads accelerate's private record of the processes that it has detected."""

import sys


def counted_processes() -> int | None:
    """Return how many processes accelerate has detected, or None if it has not tried yet.

    Its public API would run that detection. A rank compares the count with its group's size, to find out whether it has
    worked alone.
    """
    state = sys.modules.get("accelerate.state")
    return state.PartialState._shared_state.get("num_processes") if state else None
