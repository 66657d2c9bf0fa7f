"""What the kernel and a dedicated process say to each other."""

import enum
from typing import Any, NamedTuple

from parallel_magics.transfer.pickling import Parcel
from parallel_magics.worker.messages import FailureId, JobSpec, OutputEvent

FAILURE: FailureId = (-1, 0)  # by which the debugger asks for the frames of the process's one failure


class NotebookState(NamedTuple):
    """What a process needs to stand in for the notebook. The segment of the parcels travels with it."""

    spec: JobSpec
    parcels: list[Parcel]
    cells: dict[str, tuple[str | None, str]]  # the name and the source of each, by its file
    generators: dict[str, Any]  # the state of each seeded global one, by its module
    own_modules: list[str]  # the user's, whose variables may change
    imports: list[str]  # the modules that the cell itself imports
    has_log_handlers: bool  # the kernel's root logger has


class Printed(NamedTuple):
    """Output of the user's code."""

    events: list[OutputEvent]


class Started(NamedTuple):
    """The user's code begins."""


class CodeEnded(NamedTuple):
    """The user's code has ended. The outcome may take long to pack."""


class Outcome(NamedTuple):
    """What the code has done, with a segment. One that is not final is a background cell's progress so far."""

    results: "Sent | None"
    error: Parcel | None
    traceback: str = ""
    is_final: bool = True


class _Removed(enum.Enum):
    """Stands for the value of an attribute that has been removed."""

    DELETED = enum.auto()


DELETED = _Removed.DELETED


class Results(NamedTuple):
    """The edits to make to the notebook. Its own objects stand in them by reference."""

    bindings: dict[str, Any]
    deleted: list[str]
    deltas: list[Any]
    assignments: list[tuple[Any, str, Any]]  # to the attributes of classes, functions and closures
    replaced: list[tuple[int, Any]]  # an object that cannot be changed from outside, by reference, with its new copy
    of_modules: dict[tuple[str, str], tuple[Any, bool]]  # variables of the user's modules, and if changed in place
    environment: dict[str, tuple[str | None, str | None]]  # each variable that has changed, before and after
    generators: dict[str, Any]  # the state of each seeded global one that has changed
    extras: dict[str, Any]  # what is no variable, such as a call's value
    left_out: dict[str, str]  # the variables and extras that could not be sent, with the reason
    unchanged: dict[str, str]  # the variables whose changes could not be sent
    folders: tuple[str | None, str | None] = None, None  # the working folder, before and after

    @classmethod
    def of(cls, extras: dict[str, Any]) -> "Results":
        """Results with no edit yet."""
        return cls({}, [], [], [], [], {}, {}, {}, dict(extras), {}, {})


class Sent(NamedTuple):
    """Packed `Results`, with the folders that the code has added to `sys.path`, without which they may not open."""

    parcel: Parcel
    path: list[str]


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
    results: Sent
