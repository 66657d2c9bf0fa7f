"""Has the launcher or an idle worker import libraries while the user types."""

import os
import sys
from typing import NamedTuple

from parallel_magics.worker.commands import Services
from parallel_magics.worker.environment import dormant
from parallel_magics.worker.messages import Preloaded


class Preload(NamedTuple):
    """Import these, with the path and the environment that the kernel has."""

    modules: list[str]
    path: list[str]
    environment: dict[str, str]
    jobs: tuple[int, ...] = ()  # the last in each lane of an idle worker

    def prepare(self) -> None:
        sys.path[:] = self.path
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment)

    def run(self, services: Services, _: object) -> None:
        """A worker leaves the rest as soon as a job waits for it."""
        services.rest()
        self.prepare()
        for name in self.modules:
            if tuple(lane.job for lane in services.page.lanes) == self.jobs:
                dormant.load(name)
        services.channel.send(Preloaded(self.modules))
