"""The records with which an adapter describes a loader, so that other code need not know the loader's library."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

COLLATING = "the collating of a batch"  # the activity that a `Cursor` is given while `collate_fn` runs


class BatchSource(NamedTuple):
    """The dataset, functions and settings from which a worker makes batches."""

    dataset: Any
    collate_fn: Any
    worker_init_fn: Any
    iterable: bool  # as torch sees the dataset, so always true for fastai
    batched: bool  # torch collates the samples into batches
    drop_last: bool


class Seeds(NamedTuple):
    """The seeds that torch has drawn for an epoch, from which each worker derives its own."""

    base: int
    shared: int | None  # the seed that all workers share, if the dataset is a DataPipe
    rank: int
    world: int


class EpochPlan(NamedTuple):
    """The settings and the data source of one epoch."""

    workers: int
    prefetch: int  # batches for each worker
    in_order: bool
    timeout: float
    persistent: bool
    name: str  # of the dataset's class
    is_iterable: bool  # the user's dataset is a stream, with no index
    imports: tuple[str, ...]  # modules that change others when they are imported
    source: BatchSource
    guard: AbstractContextManager[Any]  # entered while the source is pickled


class Queue(NamedTuple):
    """The state of an epoch's prefetch queue and workers at one moment."""

    ready: int | None  # the batches that are waiting to be taken, if known
    capacity: int
    blocker: int | None  # the worker whose batch comes next
    pids: list[int | None]
    owing: set[int]  # the workers that still have batches to make


class Cursor(Protocol):
    """Records what a worker is working on, for error messages and for the monitor."""

    def at_sample(self, key: object) -> None:
        """Record that the sample with this key is about to be loaded."""

    def at_next_sample(self) -> None:
        """Record that an iterable dataset's next sample is about to be loaded."""

    def at(self, words: str) -> None:
        """Record any other activity, such as `COLLATING`."""
