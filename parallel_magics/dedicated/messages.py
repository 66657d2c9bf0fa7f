"""What the kernel and a dedicated process say to each other."""

import enum
from typing import Any, NamedTuple

from parallel_magics.transfer.pickling import Parcel
from parallel_magics.worker.messages import FailureId, JobSpec, OutputEvent

FAILURE: FailureId = (-1, 0)  # the id by which the debugger asks for this process's failure


class NotebookState(NamedTuple):
    """What a process needs to reproduce the notebook's state. The parcels' shared memory is sent with it."""

    spec: JobSpec
    parcels: list[Parcel]
    cells: dict[str, tuple[str | None, str]]  # the name and the source of each, by its file
    generators: dict[str, Any]  # the state of each seeded global generator, by module
    own_modules: list[str]  # the user's modules, whose variables may change
    imports: list[str]  # the modules that the cell itself imports
    has_log_handlers: bool  # whether the kernel's root logger has handlers


class Printed(NamedTuple):
    """Output of the user's code."""

    events: list[OutputEvent]


class Started(NamedTuple):
    """Reports that the user's code is starting."""


class CodeEnded(NamedTuple):
    """Reports that the user's code has ended. The `Outcome` follows, and may take long to pack."""


class Outcome(NamedTuple):
    """The code's results and error, sent with a segment. If not final, it is a background cell's progress so far."""

    results: "Sent | None"
    error: Parcel | None
    traceback: str = ""
    is_final: bool = True


class _Removed(enum.Enum):
    """Stands for the value of an attribute that has been removed."""

    DELETED = enum.auto()


DELETED = _Removed.DELETED


class Results(NamedTuple):
    """The edits to make to the notebook. Objects that the notebook already holds appear in them by reference."""

    bindings: dict[str, Any]
    deleted: list[str]
    deltas: list[Any]  # changes that were made in place, each as the arguments of `apply_delta`
    assignments: list[tuple[Any, str, Any]]  # to the attributes of classes, functions and closures
    replaced: list[tuple[int, Any]]  # objects that cannot be edited in place: each one's reference and new copy
    # Variables of the user's modules: the value, and whether it was changed in place.
    of_modules: dict[tuple[str, str], tuple[Any, bool]]
    environment: dict[str, tuple[str | None, str | None]]  # each variable that has changed, before and after
    generators: dict[str, Any]  # the state of each seeded global generator that has changed
    extras: dict[str, Any]  # values that are not variables, such as a call's result
    left_out: dict[str, str]  # the variables and extras that could not be sent, with the reason
    unchanged: dict[str, str]  # the variables whose changes could not be sent
    folders: tuple[str | None, str | None] = None, None  # the working folder, before and after

    @classmethod
    def of(cls, extras: dict[str, Any]) -> "Results":
        """Return results that hold these extras and no edits."""
        return cls({}, [], [], [], [], {}, {}, {}, dict(extras), {}, {})


class Sent(NamedTuple):
    """Packed `Results`, with the folders that the code has added to `sys.path`, which unpickling may need."""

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
    """The answer to `Peek`, sent with a segment: the pickled value, or else the reason why there is none."""

    number: int
    value: Parcel | None
    trouble: str = ""


class Cancel(NamedTuple):
    """Asks a background cell to stop."""


class Earlier(NamedTuple):
    """The results of an earlier background cell that this one needs, with a segment."""

    cell: int
    results: Sent
