"""A way to talk to one worker outside the chunks of a job."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from parallel_magics.pool.members import Member
from parallel_magics.pool.reactor import Reactor

_LOOK = 0.1  # seconds between checks that the worker is alive


@dataclass(kw_only=True)
class Contact:
    """A two-way connection to one worker, which may belong to a pool or to a data loader."""

    worker: Member
    reactor: Reactor
    post: Callable[[object], object]
    is_alive: Callable[[], bool]

    def send(self, message: object) -> None:
        """Send a message to the worker, or do nothing if it has died."""
        with self.reactor.locked():
            if self.is_alive():
                self.post(message)

    def receive(self, seconds: float = math.inf) -> Any:
        """Wait for the worker's next reply. Return None if the worker dies or the time runs out."""
        replies, deadline = self.worker.replies, time.perf_counter() + seconds
        while not replies and self.is_alive() and time.perf_counter() < deadline:
            self.reactor.pump(_LOOK, until=replies.__len__)
        return replies.popleft() if replies else None
