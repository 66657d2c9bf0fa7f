"""The interface for work other than a job's chunks. Higher layers of the package define the commands."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from parallel_magics.telemetry.page import Page
from parallel_magics.transfer.channel import Channel
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker.mail import Mail
from parallel_magics.worker.reports import ReporterThread
from parallel_magics.worker.session import Session


class Services(NamedTuple):
    """What a worker offers to a command."""

    channel: Channel
    page: Page
    reporter_thread: ReporterThread
    mail: Mail
    prepare: Callable[[Session], object]  # copy the kernel's state, and load the session's shared data
    close: Callable[[Session], None]
    rest: Callable[[], None]  # undo the last job's patches to libraries, and cancel its pending import hooks


class Command(Protocol):
    """A message that brings its own code to run in the worker."""

    def run(self, services: Services, segments: list[Segment]) -> None:
        """Do the command's work in the worker's main thread. `segments` came with the message."""
