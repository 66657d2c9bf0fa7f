"""What an adapter says of a loader, so that the rest need not know its library."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

COLLATING = "the collating of a batch"  # what a cursor may be at


class BatchSource(NamedTuple):
    """What a worker makes batches from."""

    dataset: Any
    collate_fn: Any
    worker_init_fn: Any
    iterable: bool
    batched: bool
    drop_last: bool


class Seeds(NamedTuple):
    """What torch has drawn for an epoch, from which each worker's seeds follow."""

    base: int
    shared: int | None  # of a DataPipe
    rank: int
    world: int


class EpochPlan(NamedTuple):
    """How an epoch runs."""

    workers: int
    prefetch: int  # batches for each worker
    in_order: bool
    timeout: float
    persistent: bool
    name: str  # of the dataset's class
    is_iterable: bool
    imports: tuple[str, ...]  # modules that change others when they are imported
    source: BatchSource
    guard: AbstractContextManager[Any]  # the source is packed inside it


class Queue(NamedTuple):
    """An epoch's workers, at one moment."""

    ready: int | None
    capacity: int
    blocker: int | None  # the worker whose batch comes next
    pids: list[int | None]
    owing: set[int]  # the workers that have batches to make


class Cursor(Protocol):
    """Follows what a worker is at, for errors and for the monitor."""

    def at_sample(self, key: object) -> None: ...

    def at_next_sample(self) -> None: ...

    def at(self, words: str) -> None: ...
