"""What the kernel and a dedicated process say to each other."""

from typing import Any, NamedTuple

from parallel_magics.transfer.pickling import Parcel
from parallel_magics.worker.messages import Event, FailureId, JobSpec

FAILURE: FailureId = (-1, 0)  # by which the debugger asks for the frames of the process's one failure


class Setting(NamedTuple):
    """What a process needs to stand in for the notebook. The segment of the parcels travels with it."""

    spec: JobSpec
    parcels: list[Parcel]
    cells: dict[str, tuple[str | None, str]]  # the name and the source of each, by its file
    generators: dict[str, Any]  # the state of each seeded global one, by its module


class Printed(NamedTuple):
    """Output of the user's code."""

    events: list[Event]


class Started(NamedTuple):
    """The user's code begins."""


class Ending(NamedTuple):
    """The user's code has ended. The outcome may take long to pack."""


class Outcome(NamedTuple):
    """What the code has done, with a segment. One that is not final is a background cell's progress so far."""

    results: Parcel | None  # a `Results`
    error: Parcel | None
    traceback: str = ""
    is_final: bool = True


class Results(NamedTuple):
    """The changes to make to the notebook. Its own objects stand in them by reference."""

    bindings: dict[str, Any]
    deleted: list[str]
    deltas: list[Any]
    of_modules: dict[tuple[str, str], Any]  # the variables that have been assigned in the user's own modules
    environment: dict[str, str | None]  # None for one that has been removed
    folder: str | None  # if the code has gone to another
    generators: dict[str, Any]  # the state of each seeded global one that has changed
    extras: dict[str, Any]  # what is no variable, such as a call's value
    left_out: dict[str, str]  # the variables and extras that could not be sent, with the reason
    unchanged: dict[str, str]  # the variables whose changes could not be sent
    copied: list[str]  # those that come back as new objects, since the notebook's own cannot be changed


class Described(NamedTuple):
    """A background cell's jobs and workers, for the monitor."""

    state: dict[str, Any]


class Peek(NamedTuple):
    """Asks a background cell for a copy of a variable."""

    number: int
    name: str


class Peeked(NamedTuple):
    """The answer to `Peek`, with a segment."""

    number: int
    value: Parcel | None
    trouble: str = ""


class Cancel(NamedTuple):
    """Asks a background cell to stop."""


class Earlier(NamedTuple):
    """The results of an earlier background cell that this one needs, with a segment."""

    cell: int
    results: Parcel
