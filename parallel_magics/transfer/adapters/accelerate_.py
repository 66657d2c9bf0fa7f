"""What accelerate keeps of the processes that it has found."""

import sys


def counted_processes() -> int | None:
    """None until accelerate has looked, which to ask it in the public way would make it do."""
    state = sys.modules.get("accelerate.state")
    return state.PartialState._shared_state.get("num_processes") if state else None
