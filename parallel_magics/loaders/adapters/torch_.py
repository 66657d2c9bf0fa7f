"""The adapter for torch's `DataLoader`: its iterators in the kernel, and its worker setup in our workers."""

import copy
import functools
import itertools
import math
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from parallel_magics.errors import hide_our_frames
from parallel_magics.loaders.leaves import fingerprints_of, fingerprints_then_reseed, reseed
from parallel_magics.loaders.plan import BatchSource, EpochPlan, Queue, Seeds
from parallel_magics.patches import Patches
from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.segment import LARGE
from parallel_magics.worker.environment import rng

KIND = "torch"
MODULE = "torch.utils.data.dataloader"
MARK = "_parallel_magics"  # a plain attribute, so that a saved loader opens without this package
_MOST_KEYS = 200_000  # the most samples that `pm.diagnose` compares

_asked: set[str] = set()  # the attributes of this worker's `WorkerInfo` that have been read


def _internals() -> Any:
    """Return torch's `dataloader` module, which must already be imported."""
    return sys.modules[MODULE]


def owns(loader: object) -> bool:
    """Return whether the object is a torch `DataLoader`, which this adapter handles."""
    return isinstance(loader, loaded(MODULE, "DataLoader"))


def check(loader: Any) -> None:
    """Raise `TypeError` if the loader does not run its workers in torch's usual way."""
    if type(loader)._get_iterator is not _internals().DataLoader._get_iterator or "dataset" not in vars(loader):
        raise TypeError(f"{type(loader).__name__} runs workers in a way of its own. Pass a plain DataLoader.")


def workers_of(loader: Any) -> int:
    return int(loader.num_workers)


def is_ours(loader: Any) -> bool:
    """Return whether the loader is marked to use our workers, as by `pm.loader`."""
    return bool(vars(loader).get(MARK))


def is_iterable(loader: Any) -> bool:
    return bool(loader._dataset_kind == _internals()._DatasetKind.Iterable)


def batch_size_of(loader: Any) -> int | None:
    """Return the loader's batch size, or None if a custom batch sampler decides it."""
    return loader.batch_size or (None if loader._auto_collation else 1)


def clone(loader: Any, ours: bool) -> Any:
    """Return a shallow copy of the loader, marked as ours or not, without its persistent workers."""
    made = copy.copy(loader)
    vars(made).update({MARK: ours, "_iterator": None})
    return made


def variant(loader: Any, workers: int, ours: bool, timeout: float) -> Any:
    """Return a copy of the loader with other settings, for `pm.diagnose` to try.

    The copy shares no sampler or generator with the original.
    """
    made, names = clone(loader, ours), ("sampler", "batch_sampler", "generator")
    dataset = getattr(loader.dataset, "_datapipe", loader.dataset)
    vars(made).update(copy.deepcopy({name: vars(loader)[name] for name in names}, {id(dataset): dataset}))
    vars(made).update(num_workers=workers, timeout=timeout if workers else 0, pin_memory=False)
    vars(made).update(prefetch_factor=loader.prefetch_factor or 2)
    return made


def keys_to_check(made: Any) -> list[Any] | None:
    """Return the keys of the samples to compare, in a fixed order, or None for an iterable dataset."""
    data = sys.modules["torch.utils.data"]
    if is_iterable(made):
        return None
    whole = type(made.batch_sampler) in (data.BatchSampler, type(None))
    if whole and type(made.sampler) in (data.RandomSampler, data.SequentialSampler):
        return list(range(min(len(made.dataset), _MOST_KEYS)))
    drawn = itertools.chain.from_iterable(made.batch_sampler) if made._auto_collation else made.sampler
    keys = list(itertools.islice(drawn, _MOST_KEYS))
    return sorted(set(keys)) if all(type(key) is int for key in keys) else keys


class _SeedingKeys(list[Any]):
    """A sampler that seeds the generators before the first batch of a loader with no workers."""

    def __iter__(self) -> Iterator[Any]:
        reseed()
        yield from super().__iter__()


def _start_then_reseed(users: Callable[[int], object] | None, worker: int) -> None:
    """Run the user's `worker_init_fn`, if any, and then give the global generators a fixed state."""
    if users:
        users(worker)
    reseed()


def make_checker(made: Any, keys: list[Any] | None) -> None:
    """Make a loader from `variant` yield fingerprints instead of samples.

    With `keys`, every batch starts from the same random state.
    """
    sampler = made.sampler if keys is None else _SeedingKeys(keys)
    vars(made).update(
        batch_size=8, drop_last=False, in_order=True, collate_fn=fingerprints_of, persistent_workers=False
    )
    if keys is not None:
        start = functools.partial(_start_then_reseed, made.worker_init_fn)
        vars(made).update(collate_fn=fingerprints_then_reseed, worker_init_fn=start)
    vars(made).update(sampler=sampler, batch_sampler=sys.modules["torch.utils.data"].BatchSampler(sampler, 8, False))


def imports() -> tuple[str, ...]:
    """Return the modules that a worker must import before it loads the dataset."""
    return ("torchvision",) if "torchvision" in sys.modules else ()


def plan_of(
    loader: Any, name: str, iterable: bool, needs: tuple[str, ...], guard: AbstractContextManager[Any]
) -> EpochPlan:
    """Build an `EpochPlan` from the object that torch's iterator takes: a torch loader, or fastai's `fake_l`."""
    source = BatchSource(
        dataset=loader.dataset,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        iterable=is_iterable(loader),
        batched=loader._auto_collation,
        drop_last=loader.drop_last,
    )
    return EpochPlan(
        workers=loader.num_workers,
        prefetch=loader.prefetch_factor,
        in_order=getattr(loader, "in_order", True),
        timeout=loader.timeout,
        persistent=loader.persistent_workers and owns(loader),
        name=name,
        is_iterable=iterable,
        imports=needs,
        source=source,
        guard=guard,
    )


def plan(loader: Any) -> EpochPlan:
    """Return the settings and the data source for the loader's next epoch."""
    return plan_of(loader, type(loader.dataset).__name__, is_iterable(loader), imports(), nullcontext())


def first_length(batch: Any) -> int | None:
    """Guess a batch's size from the length of its first tensor, array or list. Return None if it has none.

    The monitor counts samples by this when a batch's keys are not known.
    """
    torch = sys.modules["torch"]
    while True:
        if isinstance(batch, torch.Tensor):
            with torch._C.DisableTorchFunctionSubclass():  # fastai's override would take 10 µs
                return batch.shape[0] if batch.ndim else None
        if isinstance(batch, Mapping) and batch:
            batch = next(iter(batch.values()))
        elif isinstance(batch, list | tuple) and batch:
            if not isinstance(batch[0], (torch.Tensor, Mapping, list, tuple, *loaded("numpy", "ndarray"))):
                return len(batch)
            batch = batch[0]
        else:
            return batch.shape[0] if isinstance(batch, loaded("numpy", "ndarray")) and batch.ndim else None


# In the kernel


@functools.cache
def own_iterator() -> Any:
    """Return our iterator class, which draws seeds and keys by torch's own code and gets batches from `Epochs`."""

    class Iterator(_internals()._BaseDataLoaderIter):  # type: ignore[misc]
        """Takes the place of torch's forking iterator, with torch's own seeds and keys."""

        def __init__(self, loader: Any, epochs: Any, plan: Callable[[Any], EpochPlan]) -> None:
            super().__init__(loader)
            self.epochs, self._plan = epochs, plan
            self._reset(loader, first_iter=True)

        def _reset(self, loader: Any, first_iter: bool = False) -> None:
            """Begin an epoch. torch calls this too, when it reuses the iterator of a loader with persistent workers."""
            earlier = self._shared_seed  # New workers must get the seed from before the reset, which draws another.
            super()._reset(loader, first_iter)
            seeds = Seeds(
                base=self._base_seed,
                shared=earlier if first_iter else self._shared_seed,
                rank=self._rank,
                world=self._world_size,
            )
            self.epochs.begin(self._plan(loader), seeds, self._next_index)

        def _next_data(self) -> Any:
            """Return the next batch to torch's `__next__`, pinned if the loader asks for that."""
            batch = self.epochs.next(self._next_index)
            pin = _internals()._utils.pin_memory.pin_memory
            return pin(batch, self._pin_memory_device) if self._pin_memory else batch

        def __next__(self) -> Any:
            try:
                return super().__next__()
            except BaseException as error:
                hide_our_frames(error)
                if error.__traceback__:  # torch's frame would keep the iterator, and so its workers, alive
                    error.__traceback__ = error.__traceback__.tb_next
                raise

    return Iterator


def divert(patches: Patches, choose: Callable[[Any], Any]) -> None:
    """Wherever torch would fork workers for a loader of ours, use the iterator `choose(loader)`.

    Patching the `__new__` of torch's iterator would cover fastai too, but CPython cannot undo a patch of `__new__`.
    """

    def diverting(usual: Any) -> Any:
        def get_iterator(loader: Any) -> Any:
            try:
                if not (loader.num_workers and is_ours(loader)):
                    return usual(loader)
                loader.check_worker_number_rationality()
                return choose(loader)
            except BaseException as error:
                hide_our_frames(error)
                raise

        return get_iterator

    patches.wrap(_internals().DataLoader, "_get_iterator", diverting)


def hook(patches: Patches, starting: Any, resetting: Any, stepping: Any, drawing: Any) -> None:
    """Wrap the methods of torch's iterators, so that epochs can be measured.

    The four functions are for `__init__`, `_reset`, `__next__` and `_next_index`. Each takes that method, and returns
    the one to put in its place.
    """
    parts, ours = _internals(), own_iterator()
    base, stock = parts._BaseDataLoaderIter, parts._MultiProcessingDataLoaderIter
    places = [(cls, "__init__", starting) for cls in (parts._SingleProcessDataLoaderIter, stock, ours)]
    places += [(stock, "_reset", resetting), (ours, "_reset", resetting)]
    places += [(base, "__next__", stepping), (base, "_next_index", drawing)]
    for cls, name, make_wrapper in places:
        patches.wrap(cls, name, make_wrapper)


def has_keyed_batches(loader: Any) -> bool:
    """Return whether each draw from the sampler lists the keys of one batch.

    If so, the monitor can count a batch's samples by its keys, and need not guess.
    """
    return bool(loader._auto_collation) and not is_iterable(loader)


def _stock_tasks(iterator: Any) -> list[tuple[Any, ...]] | None:
    """Return the outstanding tasks of torch's own multiprocess iterator, or None if it is not one that is running."""
    if not isinstance(iterator, _internals()._MultiProcessingDataLoaderIter) or "_num_yielded" not in vars(iterator):
        return None
    return None if vars(iterator).get("_shutdown", True) else list(vars(iterator).get("_task_info", {}).values())


def ready_batches(iterator: Any) -> int | None:
    """Return how many batches torch's iterator has ready, queued or received early, or None if unknown."""
    with suppress(NotImplementedError):  # macOS cannot tell a queue's size
        if not iterator._shutdown:
            return int(
                iterator._data_queue.qsize() + sum(len(task) == 2 for task in iterator._task_info.copy().values())
            )
    return None


def stock_queue(iterator: Any) -> Queue | None:
    """Return the prefetch queue's state for torch's own multiprocess iterator, or None if it is not running.

    The monitor shows from it how full the queue is, and which worker holds up the next batch.
    """
    if (tasks := _stock_tasks(iterator)) is None or "_workers_status" not in vars(iterator):
        return None
    owing = [task[0] for task in tasks if len(task) == 1 and iterator._workers_status[task[0]]]
    capacity, ready = iterator._prefetch_factor * iterator._num_workers, ready_batches(iterator)
    pids = [worker.pid if on else None for worker, on in zip(iterator._workers, iterator._workers_status, strict=True)]
    return Queue(
        ready=ready and min(ready, capacity),
        capacity=capacity,
        blocker=next(iter(owing), None),
        pids=pids,
        owing=set(owing),
    )


def stop_stock_workers(iterator: Any, grace: float) -> None:
    """Stop the workers of torch's own iterator, and kill any that are still alive after `grace` seconds.

    torch would wait five seconds for each stuck worker. Killing is the last resort: a killed worker leaves its socket's
    folder behind and never releases its locks, such as the one in torch's shutdown event.
    """
    if _stock_tasks(iterator) is None:
        return
    if iterator._worker_pids_set:  # otherwise torch's signal handler would raise when a worker is killed
        _internals()._utils.signal_handling._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False
    deadline, done = time.perf_counter() + grace, iterator._workers_done_event
    iterator._workers_done_event = threading.Event()
    try:
        (telling := threading.Thread(target=done.set, daemon=True)).start()
        telling.join(grace)
        for queue in iterator._index_queues:
            queue.put(None)
        for worker in iterator._workers:
            worker.join(max(0, deadline - time.perf_counter()))
    finally:
        for worker in iterator._workers:
            worker.kill()
        iterator._shutdown_workers()


def around_stock_fetches(wrap: Callable[[Any], Any]) -> None:
    """Replace the `fetch` of each new fetcher with `wrap(fetch)`. This runs in a worker that torch has forked.

    The wrapper records the worker's progress for the monitor.
    """
    kinds = _internals()._DatasetKind
    create = kinds.create_fetcher

    def create_wrapped(*arguments: Any, **keywords: Any) -> Any:
        fetcher = create(*arguments, **keywords)
        if fetcher.dataset is getattr(_internals().get_worker_info(), "dataset", None):
            fetcher.fetch = wrap(fetcher.fetch)
        return fetcher

    kinds.create_fetcher = staticmethod(create_wrapped)


# In one of our workers


@functools.cache
def _telling_info() -> Any:
    """Return a subclass of torch's `WorkerInfo` that records which attributes are read."""

    class WorkerInfo(_internals()._utils.worker.WorkerInfo):  # type: ignore[misc]
        """What `get_worker_info` returns in our workers. It notes whether the dataset has looked at it."""

        def __getattribute__(self, name: str) -> Any:
            _asked.add(name)
            return super().__getattribute__(name)

    return WorkerInfo


def has_asked() -> bool:
    """Return whether the user's code has read its worker's `id` or `num_workers`, as it would to shard a dataset."""
    return not _asked.isdisjoint(("id", "num_workers"))


def forget_asking() -> None:
    """Reset `has_asked`, so that only later reads of the worker's info count."""
    _asked.clear()


def init_worker(
    source: BatchSource, worker_id: int, count: int, seeds: Seeds, keep: bool, allocate: Callable[[int], Any]
) -> None:
    """Set up this process as torch's worker number `worker_id`: seed it, and run `worker_init_fn`.

    With `keep`, the global generators are restored to their previous state afterwards. `allocate` supplies the shared
    memory into which large batches are stacked.
    """
    import numpy as np
    import torch

    worker, init = _internals()._utils.worker, source.worker_init_fn
    with rng.restoring_globals() if keep else nullcontext():
        random.seed(seeds.base + worker_id)
        torch.manual_seed(seeds.base + worker_id)
        np.random.seed(worker._generate_state(seeds.base, worker_id))
        reseed_pipes(source.dataset, seeds)
        worker._worker_info = _telling_info()(
            id=worker_id, num_workers=count, seed=seeds.base + worker_id, dataset=source.dataset
        )
        _stack_into(allocate)
        forget_asking()
        if isinstance(source.dataset, _internals().IterDataPipe | _internals().MapDataPipe):
            _internals()._sharding_worker_init_fn(init, seeds.world, seeds.rank, worker_id)
        elif init is not None:
            init(worker_id)


def clear_worker_info() -> None:
    """Make `get_worker_info` return None again, once this worker's epoch is over."""
    if MODULE in sys.modules:
        _internals()._utils.worker._worker_info = None


def reseed_pipes(dataset: object, seeds: Seeds) -> None:
    """Seed a DataPipe with the seed that all workers share. Any other dataset is left alone."""
    if seeds.shared is not None:
        torch = sys.modules["torch"]
        torch.utils.data.graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seeds.shared))


@functools.cache
def _stack_into(allocate: Callable[[int], Any]) -> None:
    """Make torch's default collation stack large batches directly into memory from `allocate`.

    In a worker torch would create new shared memory each time, which is most of the cost of a cheap batch.
    """
    import torch

    functions = _internals()._utils.collate.default_collate_fn_map
    theirs = functions[torch.Tensor]

    def stack(batch: Any, **keywords: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            first = batch[0]
            usual = first.is_cpu and first.layout is torch.strided and not (first.is_nested or first.is_quantized)
            shape, dtype = ((len(batch), *first.shape), first.dtype) if usual else ((), None)
        if dtype is None:
            return theirs(batch, **keywords)
        count = math.prod(shape)
        if count * dtype.itemsize >= LARGE and (memory := allocate(count * dtype.itemsize)) is not None:
            out = torch.frombuffer(memory, dtype=dtype, count=count).view(shape).detach()
        else:
            out = torch.empty(shape, dtype=dtype, device="cpu")
        return torch.stack(batch, 0, out=out)

    functions[torch.Tensor] = stack


def stock_fetcher(source: BatchSource) -> Callable[[Any], Any]:
    """Return torch's own function for making a batch from its keys."""
    kinds = _internals()._DatasetKind
    kind, parts = kinds.Iterable if source.iterable else kinds.Map, (source.dataset, source.batched, source.collate_fn)
    fetch: Callable[[Any], Any] = kinds.create_fetcher(kind, *parts, source.drop_last).fetch
    return fetch
