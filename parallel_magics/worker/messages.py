"""The messages that the kernel, the launcher and the workers send each other."""

import enum
import time
from typing import Any, NamedTuple

from parallel_magics.telemetry.lanes import Stage
from parallel_magics.transfer.pickling import Parcel, pack_flat
from parallel_magics.transfer.tokens import Token

SEVERAL_ITEMS = "an object that several items hold"  # the label of such objects in the shared data
GIVES_UP = "give up"  # `Action.words` for an item that is not worth running in a worker
NEEDS_HASH = "call `hash` on what only the kernel can give the hash of"  # words of an `Action`
VARIES = "give another result each time, as with a generator inside a library"  # words of an `Action`
LATER = "later"  # an `OutputEvent.kind`: an action that a thread has deferred until its item's turn
TEMPORARIES = "temporaries"  # an `OutputEvent.kind`: an iteration's variables, for the store


class Gpu(NamedTuple):
    """The GPU that a worker is pinned to."""

    number: int  # its index among the GPUs that the kernel sees
    name: str  # for CUDA_VISIBLE_DEVICES


class Launch(NamedTuple):
    """Asks the launcher for a worker. Sent with three descriptors: its socket, its keep-alive pipe and its `Page`."""

    serial: int
    start_method: str
    preload: tuple[str, ...]
    number: int  # the worker's index
    gpu: Gpu | None


class Exited(NamedTuple):
    """The launcher's notice that a worker has exited."""

    serial: int
    code: int  # negative for a signal


class Hello(NamedTuple):
    """A worker's first message."""

    pid: int


class Preloaded(NamedTuple):
    """A worker has tried to import these modules ahead of a job."""

    modules: list[str]


class Entropy(NamedTuple):
    """The values from which the random seeds of a job's items are derived."""

    modules: dict[str, int]  # a base seed for each module's global generator
    seed: int | None = None  # if None, a generator held in a variable is seeded from its own state
    salt: int = 0  # distinguishes jobs that find such a generator in the same state


class Permission(enum.IntEnum):
    """What a job's items may do outside their process. A worker stops an item just before it would do more."""

    NOTHING = 0
    REPEATABLE = 1  # actions that are harmless to repeat, such as writing a whole file or fetching a web page
    ANYTHING = 2


class Trace(enum.StrEnum):
    """The kinds of `OutputEvent` that are not output, but report what an item has used in a worker."""

    PATH = "path"  # a path, its `Use`, and for a read or an append its `accesses.stamp`
    VARIABLE = "variable"  # an environment variable, its value, and whether the user's own code read it
    SETS_VARIABLE = "sets variable"  # an environment variable that was set, and its value
    ENTRIES = "entries"  # the entries of shared containers that were read, from `Journal.reads`
    DRAWS = "draws"  # a `draws.Drawn`, as a tuple


TRACES = frozenset(Trace)


class SerialDraws(NamedTuple):
    """Tells a worker how to predict the random generators' states at each block, as a serial run would have them."""

    first: int  # the item at whose start the generators are in the states of `origins`
    origins: dict[str | int, Any]  # the state of each seeded generator, by module name or reference number
    patterns: dict[str | int, Any]  # what each item is expected to draw
    learns: bool  # whether to record the draws of the worker's first block


class Repeat(NamedTuple):
    """Asks a worker to run this item twice and compare, if it has no side effects and takes at most `seconds`."""

    item: int
    seconds: float


class Checks(NamedTuple):
    """What a worker must record, so that the kernel can check each item before it accepts the result."""

    folder: str | None = None  # for the log of changes to files, unless the worker is on another machine
    shared_paths: frozenset[str] = frozenset()  # an item waits for its turn before it uses one of these
    is_kept: bool = False  # the job saves its results in a store
    draws: SerialDraws | None = None
    # The kernel's `hash("hash")`, if the kernel can take over items that call `hash`.
    hash_of_a_string: int | None = None
    repeats: Repeat | None = None


class JobSpec(NamedTuple):
    """The description of a job, sent to each worker with its first chunk of that job."""

    task: Any  # a `session.Task`
    context: bytes  # a pickled `context.Context`
    workers: int
    threads: int
    entropy: Entropy
    private: tuple[str, ...]  # the variables of which each worker may change its own copy
    output_limit: float
    factories: tuple[frozenset[Token], int]  # the live `per_worker` factories, and the kernel's `tokens.origin`
    trees: frozenset[int] = frozenset()  # the numbers of the `Tree` objects that the kernel has cached
    tolerant: bool = False  # a failure does not end its chunk
    eager: bool = False  # send results after each block, so that a crash loses none
    holds_failures: bool = False  # keep the frames of failures for `%debug`
    # Look for lost changes; if off, returned objects cannot resolve to the kernel's originals.
    checks_changes: bool = True
    permission: Permission = Permission.ANYTHING
    checks: Checks = Checks()


class Initialize(NamedTuple):
    """Asks a worker to run a pool's initializer.

    The message is sent with the shared data's segment if `mapped`, followed by any descriptors to pass on.
    """

    spec: JobSpec
    shares: list[Parcel]
    mapped: bool


class RunChunk(NamedTuple):
    """Asks a worker to run a chunk. Sent with the segments of the shared data and the items, each only if needed."""

    job: int
    lane: int
    start: int
    stop: int
    origin: int  # the index of the first item in `items`
    block: int  # generators are seeded at `origin`, and at every `block` items from there
    attempt: int  # each retry draws different random numbers
    items: list[Parcel]
    items_mapped: bool
    first_object: int  # the position of these items' first object among the objects of their `Packet`
    shares: list[Parcel]  # the parts of the shared data that this worker does not have yet
    spec: JobSpec | None  # only with the worker's first chunk of the job
    closed: list[int]  # earlier jobs that were too small to be worth a `Finish` of their own


class OutputEvent(NamedTuple):
    """One piece of output, or another event, tagged with the item that produced it."""

    item: int
    offset: int  # how many values the item had produced by then
    kind: str
    content: Any


class Change(NamedTuple):
    """A change that an item made in a worker, and that has not reached the kernel."""

    variable: str | None  # None for an object that items hold
    type_name: str
    item: int | None = None
    # Each changed object's reference number or module name (None for the notebook), and the attribute or variable.
    parts: tuple[tuple[int | str | None, str | None], ...] = ()
    is_use: bool = False  # nothing changed, but an item needed a value that its `StandIn` does not have


class Unfollowed(NamedTuple):
    """A setting of the kernel's that a worker could not apply."""

    library: str
    name: str
    why: str


class Action(NamedTuple):
    """A side effect outside the worker that an item has had, or was about to have."""

    item: int
    words: str  # completes "it would ...", as in "remove 'old.csv'"


class Findings(NamedTuple):
    """What a worker has noticed while it ran a job's items."""

    changes: tuple[Change, ...] = ()
    drawn: tuple[str | int, ...] = ()  # the random generators that were used, by module name or reference number
    unsettled: bool = False  # a check is still due or a handle is open, so the kernel should wait for `Finished`
    resident: bool = False  # the worker holds `per_worker` state
    unfollowed: tuple[Unfollowed, ...] = ()
    lasting: Action | None = None  # the last item's action among those that must not be repeated
    forbidden: Action | None = None  # the action of the first item that was stopped for lack of permission
    # The first block made a wrapped call or waited, or there is `per_worker` or CUDA state.
    may_have_acted: bool = False
    has_acted_unseen: bool = False  # compiled code has made a write call, which nothing could undo
    bookkeeping: float = 0.0  # seconds spent on copying and checking items, over the whole job
    has_large_temporaries: bool = False  # a loop's variable has had a value of which the worker can keep only a few


class Initialized(NamedTuple):
    """The answer to `Initialize`."""

    events: list[OutputEvent]
    failure: Parcel | None


class Report(NamedTuple):
    """A worker's progress: `done` items from `start` have finished. With a `failure`, the next item has failed."""

    job: int
    lane: int
    start: int
    done: int
    values: Parcel | None
    events: list[OutputEvent]
    seconds: float
    cpu_seconds: float  # includes subprocesses that have ended
    time: float  # when the report was sent, by `perf_counter`
    last_began: float  # roughly when the latest item began
    ended: bool
    failure: Parcel | None
    unloaded: Stage | None  # the loading stage that failed, if no item ran; any item may be the cause
    halted: bool  # the last of these items asked that no later one should run
    findings: Findings
    is_checked: bool = True  # a check for lost changes has covered these items and the worker's earlier ones


# A compact report for results that pass `all_flat`: (job, lane, first item, values, seconds).
Brief = tuple[int, int, int, list[Any], float]


def report_of(briefs: list[Brief]) -> Report:
    """Merge consecutive `Brief` reports of one chunk into a `Report`."""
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
    """Tells a worker that a job has ended, or asks the job's task a question."""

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
    """Asks a worker to exit as a `multiprocessing` process does, with its queues flushed."""


FailureId = tuple[int, int]  # (run, item) or, for a loader, (epoch, batch)


class Prompt(NamedTuple):
    """Output from a worker's debugger. With a `prompt` the debugger waits for `Typed`; without one it has ended."""

    text: str
    prompt: str | None = None
    paused: tuple[int, int] | None = None  # at the first prompt of a breakpoint: the job, and the item
    is_gone: bool = False  # the worker no longer has the frames that were asked for
    has_quit: bool = False  # the user wants the job to stop


class Typed(NamedTuple):
    """A line that the user has typed for the debugger. A `line` of None quits."""

    line: str | None
    refused: bool = False  # there is no front end to take input from


class Reply(NamedTuple):
    """The answer to a command."""

    content: Any


# Reported when an item that was sent in a `Tree` has changed, or a loop's temporary variable holds part of one.
BULK_ITEM_CHANGED = Change(None, "plain items")
