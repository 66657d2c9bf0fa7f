"""Has the launcher or an idle worker import libraries while the user types."""

import os
import sys
from typing import NamedTuple

from parallel_magics.worker.commands import Services
from parallel_magics.worker.environment import dormant
from parallel_magics.worker.messages import Preloaded


class Preload(NamedTuple):
    """A command to import modules ahead of a job, with the kernel's path and environment."""

    modules: list[str]
    path: list[str]
    environment: dict[str, str]
    jobs: tuple[int, ...] = ()  # the last job in each lane of the idle worker, to detect a new one

    def prepare(self) -> None:
        """Apply the kernel's path and environment to this process."""
        sys.path[:] = self.path
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment)

    def run(self, services: Services, _: object) -> None:
        """Import the modules in a worker, skipping the rest as soon as a new job is assigned to it."""
        services.rest()
        self.prepare()
        for name in self.modules:
            if tuple(lane.job for lane in services.page.lanes) == self.jobs:
                dormant.load(name)
        services.channel.send(Preloaded(self.modules))
