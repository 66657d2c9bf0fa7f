"""What the kernel, the launcher and the workers say to each other."""

import enum
import time
from typing import Any, NamedTuple

from parallel_magics.telemetry.lanes import Stage
from parallel_magics.transfer.pickling import Parcel, pack_flat
from parallel_magics.transfer.tokens import Token

SEVERAL_ITEMS = "an object that several items hold"  # the label of such objects in the shared data
GIVES_UP = "give up"  # the words of an `Action`, for an item that is not worth sending
NEEDS_HASH = "call `hash` on what only the kernel can give the hash of"  # words of an `Action`
VARIES = "give another result each time, as with a generator inside a library"  # words of an `Action`
LATER = "later"  # the kind of an event that is no output, but an action that a thread has put off until its turn
TEMPORARIES = "temporaries"  # the kind of an event that is no output, but tells a store of an iteration's variables


class Gpu(NamedTuple):
    """The GPU that a worker is pinned to."""

    number: int  # as the kernel counts
    name: str  # for CUDA_VISIBLE_DEVICES


class Launch(NamedTuple):
    """Asks the launcher for a worker. With three descriptors: the worker's socket, lifeline and page."""

    serial: int
    start_method: str
    preload: tuple[str, ...]
    number: int  # the worker's index
    gpu: Gpu | None


class Exited(NamedTuple):
    """The launcher tells of a worker's end."""

    serial: int
    code: int  # negative for a signal


class Hello(NamedTuple):
    """A worker's first message."""

    pid: int


class Preloaded(NamedTuple):
    """A worker has tried to import these modules ahead of a job."""

    modules: list[str]


class Entropy(NamedTuple):
    """What the random numbers of a job's items follow from."""

    modules: dict[str, int]  # a number for the global generator of each
    seed: int | None = None  # without one, a generator that the code names goes by its own state
    salt: int = 0  # tells apart jobs that find such a generator in the same state


class Permission(enum.IntEnum):
    """What a job's items may do outside their process. A worker stops an item just before it would do more."""

    NOTHING = 0
    REPEATABLE = 1  # what does no harm if it is done again, such as to write a whole file or to fetch a page
    ANYTHING = 2


class Trace(enum.StrEnum):
    """The kinds of event that are no output, but tell the kernel what a try has used."""

    PATH = "path"  # with its use, and its stamp if that is a read
    VARIABLE = "variable"  # of the environment, with its value, and whether the user's own code has read it
    SETS_VARIABLE = "sets variable"  # with its value
    ENTRIES = "entries"  # of a table, as `recorders.Journal` has read them
    DRAWS = "draws"  # a `draws.Drawn`, as a tuple


TRACES = frozenset(Trace)


class SerialDraws(NamedTuple):
    """How a worker is to find the state in which plain Python would begin each block of items."""

    first: int  # the item before which the generators have their `origins`
    origins: dict[str | int, Any]  # of the seeded ones, by module or by reference
    patterns: dict[str | int, Any]  # what each item is expected to draw
    learns: bool  # whether to record the draws of its first block


class Repeat(NamedTuple):
    """Asks a worker to run this item twice and compare, if it only computes and takes no more than so many seconds."""

    item: int
    seconds: float


class Checks(NamedTuple):
    """What a worker must record and observe, so that the kernel can check its tries."""

    folder: str | None = None  # for the log of changes to files, unless the worker is on another machine
    shared_paths: frozenset[str] = frozenset()  # an item waits for its turn before it uses one of these
    is_kept: bool = False
    draws: SerialDraws | None = None
    hash_of_a_string: int | None = None  # the kernel's, of "hash", if it can run an item that needs its hashes
    repeats: Repeat | None = None


class JobSpec(NamedTuple):
    """A job's particulars, sent with a worker's first chunk of it."""

    task: Any  # a `session.Task`
    context: bytes  # a pickled `context.Context`
    workers: int
    threads: int
    entropy: Entropy
    private: tuple[str, ...]
    output_limit: float
    factories: tuple[frozenset[Token], int]  # those of `per_worker` that live, and what stands for the kernel
    trees: frozenset[int] = frozenset()  # those that the kernel holds
    tolerant: bool = False  # a failure does not end its chunk
    eager: bool = False  # results leave after each block, so that a death takes none with it
    holds_failures: bool = False  # for `%debug`
    checks_changes: bool = True  # look for lost changes; without that, no copy can stand for its original
    permission: Permission = Permission.ANYTHING
    checks: Checks = Checks()


class Initialize(NamedTuple):
    """Run a pool's initializer. With the segment of the shared data if `mapped`, and then passed descriptors."""

    spec: JobSpec
    shares: list[Parcel]
    mapped: bool


class RunChunk(NamedTuple):
    """Run these items. With the segments of the shared data and of the items, each if it has something to add."""

    job: int
    lane: int
    start: int
    stop: int
    origin: int  # the index of the first item in `items`
    block: int  # generators are seeded at `origin`, and at every `block` items from there
    attempt: int  # each draws other numbers
    items: list[Parcel]
    items_mapped: bool
    first_object: int  # where the items' objects stand among their packet's
    shares: list[Parcel]
    spec: JobSpec | None
    closed: list[int]  # earlier jobs that were too small to be worth a `Finish` of their own


class OutputEvent(NamedTuple):
    """A piece of output."""

    item: int
    offset: int  # how many values the item had produced by then
    kind: str
    content: Any


class Change(NamedTuple):
    """A change that stayed in a worker."""

    variable: str | None  # None for an object that items hold
    type_name: str
    item: int | None = None
    # Each changed object, by its reference or its module's name, with the attribute. None for a notebook's variable.
    parts: tuple[tuple[int | str | None, str | None], ...] = ()
    is_use: bool = False  # nothing has changed, but an item has needed a value that a recorder does not have


class Unfollowed(NamedTuple):
    """A setting of the kernel's that a worker could not take on."""

    library: str
    name: str
    why: str


class Action(NamedTuple):
    """An item has done something outside its process, or was about to."""

    item: int
    words: str  # they follow "it would", as in "remove 'old.csv'"


class Findings(NamedTuple):
    """What a worker has noticed while it ran a job's items."""

    changes: tuple[Change, ...] = ()
    drawn: tuple[str | int, ...] = ()  # generators, by module or by reference
    unsettled: bool = False  # the kernel should wait for `Finished`
    resident: bool = False  # the worker holds `per_worker` state
    unfollowed: tuple[Unfollowed, ...] = ()
    lasting: Action | None = None  # the action of the highest item that must not be done twice
    forbidden: Action | None = None  # that of the lowest item that was stopped for lack of permission
    may_have_acted: bool = False  # its first block has made a wrapped call, has waited, or has `per_worker` state
    has_acted_unseen: bool = False  # compiled code has made a write call, which nothing could undo
    bookkeeping: float = 0.0  # the seconds that have gone to copying items and watching them, in the whole job


class Initialized(NamedTuple):
    """The answer to `Initialize`."""

    events: list[OutputEvent]
    failure: Parcel | None


class Report(NamedTuple):
    """Items `start` to `start + done` have finished. With a failure, the next one has failed."""

    job: int
    lane: int
    start: int
    done: int
    values: Parcel | None
    events: list[OutputEvent]
    seconds: float
    cpu_seconds: float  # with those of the subprocesses that have ended
    time: float  # when it was sent, by `perf_counter`
    last_began: float  # when the latest item did, or about then
    ended: bool
    failure: Parcel | None
    unloaded: Stage | None  # set if the failure came before any item ran, and so may be any item's
    halted: bool  # the last of these items asked that no later one should run
    findings: Findings
    is_checked: bool = True  # the worker has looked for lost changes since these items, and its earlier ones, ended


# A report that only brings flat results, as a bare tuple: the job, the lane, the first item, the values, the seconds.
Brief = tuple[int, int, int, list[Any], float]


def report_of(briefs: list[Brief]) -> Report:
    """Successive ones of one chunk."""
    values, now = [value for each in briefs for value in each[3]], time.perf_counter()
    (job, lane, start, _, _), seconds = briefs[0], sum(each[4] for each in briefs)
    return Report(
        job=job,
        lane=lane,
        start=start,
        done=len(values),
        values=Parcel(pack_flat(values).data),
        events=[],
        seconds=seconds,
        cpu_seconds=seconds,
        time=now,
        last_began=now,
        ended=False,
        failure=None,
        unloaded=None,
        halted=False,
        findings=Findings(),
    )


class Finish(NamedTuple):
    """A job has ended, or has a question for its task."""

    job: int
    reply: bool
    final: bool = True  # else the job stays open for another question
    question: Any = None  # for the task


class Finished(NamedTuple):
    """The answer to `Finish`."""

    job: int
    findings: Findings
    answer: Any


class Leave(NamedTuple):
    """Exit as a process of `multiprocessing` does, with queues flushed."""


FailureId = tuple[int, int]  # a run or an epoch, and its item or batch


class Prompt(NamedTuple):
    """What the debugger has written. With a `prompt` it waits for `Typed`, and without one it is done."""

    text: str
    prompt: str | None = None
    paused: tuple[int, int] | None = None  # at the first prompt of a breakpoint: the job, and the item
    is_gone: bool = False  # it no longer has the frames that were asked for
    has_quit: bool = False  # the user wants the job to stop


class Typed(NamedTuple):
    """The user's line for the debugger. None quits."""

    line: str | None
    refused: bool = False  # nobody can be asked


class Reply(NamedTuple):
    """The answer to a command."""

    content: Any


BULK_ITEM_CHANGED = Change(None, "plain items")  # one that came in bulk has changed, or a temporary holds a part of it
