"""The adapter for fastai's `DataLoader` and `DataLoaders`.

Each loader has a `fake_l`, called `feeder` here, which torch sees as a loader of an iterable dataset of whole batches.
"""

import copy
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from parallel_magics.errors import hide_our_frames
from parallel_magics.loaders.adapters import torch_
from parallel_magics.loaders.leaves import Fingerprint, fingerprint_of, reseed
from parallel_magics.loaders.plan import COLLATING, Cursor, EpochPlan
from parallel_magics.patches import Patches
from parallel_magics.transfer.kinds import loaded

KIND = "fastai"
MODULE = "fastai.data.load"
_KEYS = "_DataLoader__idxs"  # the private attribute that holds the indices of an epoch's samples


def owns(loader: object) -> bool:
    """Return whether the object is a fastai `DataLoader`, which this adapter handles."""
    return isinstance(loader, loaded(MODULE, "DataLoader"))


def is_feeder(obj: object) -> bool:
    """Return whether the object is a fastai loader's `fake_l`."""
    return isinstance(obj, loaded(MODULE, "_FakeLoader"))


def loader_of(feeder: Any) -> Any:
    """Return the user's loader behind a feeder, so that an epoch which torch starts is measured under it."""
    return feeder.d


def members(group: object) -> list[Any] | None:
    """Return the loaders of a `DataLoaders`, for `pm.loader` and `pm.diagnose`, or None for any other object."""
    return list(vars(group)["loaders"]) if issubclass(type(group), loaded("fastai.data.core", "DataLoaders")) else None


def regroup(group: Any, loaders: list[Any]) -> Any:
    """Return a copy of a `DataLoaders` that holds these marked loaders instead, as the result of `pm.loader`."""
    made = _shallow_copy(group)
    made.loaders = loaders
    return made


def _shallow_copy(obj: Any) -> Any:
    """Return a shallow copy, with any methods stored on the instance rebound to the copy."""
    made = object.__new__(type(obj))
    for name, value in vars(obj).items():
        vars(made)[name] = (
            MethodType(value.__func__, made) if type(value) is MethodType and value.__self__ is obj else value
        )
    return made


def check(loader: Any) -> None:
    """Raise `TypeError` if the loader does not run its workers in fastai's usual way."""
    if not is_feeder(vars(loader).get("fake_l")):
        raise TypeError(f"{type(loader).__name__} runs workers in a way of its own. Pass the loaders that it holds.")


def workers_of(loader: Any) -> int:
    return int(loader.fake_l.num_workers)


def is_ours(loader: Any) -> bool:
    """Return whether the loader is marked to use our workers, as by `pm.loader`."""
    return torch_.is_ours(loader.fake_l)


def is_iterable(loader: Any) -> bool:
    """Return whether samples come as a stream and not by index, so that workers might repeat each other's."""
    return not loader.indexed


def batch_size_of(loader: Any) -> int | None:
    """Return the samples in a batch, by which counts of batches are turned into counts of samples."""
    return loader.bs or 1


def clone(loader: Any, ours: bool) -> Any:
    """Return a copy of the loader, marked as ours or not. Unlike `loader.new()`, this draws no random number."""
    made = _shallow_copy(loader)
    made.rng = copy.copy(loader.rng)
    made.fake_l = feeder = _shallow_copy(loader.fake_l)
    vars(feeder).update({"d": made, "default": made, "dataset": feeder, torch_.MARK: ours})
    return made


def _unchanged(batch: Any, *_: object) -> Any:
    """Do nothing to a batch. This replaces `after_batch` in a loader from `variant`."""
    return batch


def variant(loader: Any, workers: int, ours: bool, timeout: float) -> Any:
    """Return a copy of the loader with other settings, for `pm.diagnose` to try.

    The copy leaves out `after_batch`, which keeps state and does not depend on the workers.
    """
    made = clone(loader, ours)
    vars(made).update(after_batch=_unchanged, _device=None)
    vars(made).pop("it", None)
    vars(made).pop(_KEYS, None)
    vars(made.fake_l).update(num_workers=workers, timeout=timeout if workers else 0, pin_memory=False)
    return made


def after_batch_of(loader: Any) -> Callable[[Any], None]:
    """Return a function that moves a batch to the device, runs a copy of `after_batch`, and waits for the GPU.

    `pm.diagnose` times it apart from the loading, since no worker runs that part.
    """
    transform, device = copy.deepcopy(loader.after_batch), loader.device

    def run(batch: Any) -> None:
        transform(batch if device is None else sys.modules["fastai.torch_core"].to_device(batch, device))
        if (cuda := sys.modules["torch"].cuda).is_initialized():
            cuda.synchronize()

    return run


def keys_to_check(made: Any) -> None:
    """Return None: `pm.diagnose` needs no keys to compare samples, since each fingerprint includes its index."""


def make_checker(made: Any, keys: None) -> None:
    """Make a loader from `variant` yield fingerprints instead of samples, in a fixed order.

    `pm.diagnose` compares them to find out whether workers give the right samples.
    """
    vars(made).update(
        shuffle=False, drop_last=False, do_batch=_listed, do_item=functools.partial(_fingerprint_item, made)
    )


def _listed(fingerprints: Any) -> list[Fingerprint]:
    """Return a batch of fingerprints as a list. This replaces the loader's `do_batch`."""
    return [fingerprints] if isinstance(fingerprints, Fingerprint) else list(fingerprints)


def _fingerprint_item(loader: Any, key: Any) -> Fingerprint | None:
    """Load one sample and return its fingerprint, or None if it is skipped. This replaces the loader's `do_item`."""
    if key is not None:
        reseed()
    sample = type(loader).do_item(loader, key)
    return None if sample is None else fingerprint_of(sample, key)


class _Endless:
    """Picklable endless keys for a loader with no length, since Python 3.14 cannot pickle `itertools` objects."""

    def __init__(self, indexed: bool) -> None:
        self._indexed = indexed

    def __iter__(self) -> Iterator[int | None]:
        return itertools.count() if self._indexed else itertools.repeat(None)


@contextmanager
def _as_workers_need_it(loader: Any) -> Iterator[None]:
    """Temporarily remove from the loader what must not be sent to workers.

    That is `after_batch`, whose tensors would start CUDA there, and the iterator of an abandoned epoch. Endless keys
    are replaced by a picklable equivalent.
    """
    own = vars(loader)
    kept = {name: own.pop(name) for name in ("after_batch", "it") if name in own}
    if type(own.get(_KEYS)) in (itertools.count, itertools.cycle):
        kept[_KEYS], own[_KEYS] = own[_KEYS], _Endless(loader.indexed)
    try:
        yield
    finally:
        own.update(kept)


def imports() -> tuple[str, ...]:
    """Return the modules that a worker must import: all of fastai's that are loaded, since they patch each other."""
    return (*torch_.imports(), *(name for name in list(sys.modules) if name.startswith("fastai.")))


def plan(feeder: Any) -> EpochPlan:
    """Return the settings and the data source for the next epoch of the feeder's loader."""
    loader = feeder.d
    return torch_.plan_of(
        feeder, type(loader.dataset).__name__, is_iterable(loader), imports(), _as_workers_need_it(loader)
    )


def divert(patches: Patches, choose: Callable[[Any], Any]) -> None:
    """Wherever fastai would fork workers for a loader of ours, use the iterator `choose(feeder)`."""
    module = sys.modules[MODULE]
    forking, single = module._loaders

    def make_iterator(feeder: Any) -> Any:
        try:
            return choose(feeder) if torch_.is_ours(feeder) else forking(feeder)
        except BaseException as error:
            hide_our_frames(error)
            raise

    patches.set(module, "_loaders", (make_iterator, single))
    patches.wrap(module.DataLoader, "new", _passing_on_mark)


def _passing_on_mark(usual: Any) -> Any:
    """Wrap `DataLoader.new` so that loaders derived from ours, as by `get_preds` or `test_dl`, are ours too."""

    def new(self: Any, *arguments: Any, **keywords: Any) -> Any:
        made = usual(self, *arguments, **keywords)
        if is_ours(self):
            vars(made.fake_l)[torch_.MARK] = True
        return made

    return new


def hook(patches: Patches, iterating: Callable[[Any], Any]) -> None:
    """Replace `DataLoader.__iter__` with `iterating(method)`, so that epochs can be measured."""
    patches.wrap(sys.modules[MODULE].DataLoader, "__iter__", iterating)


def follow_samples(feeder: Any, cursor: Cursor) -> Any:
    """Make the loader report its progress to `cursor`, and return its dataset. This runs in a worker."""
    loader = feeder.d
    do_item, do_batch = loader.do_item, loader.do_batch

    def item(key: Any) -> Any:
        cursor.at_sample(key) if loader.indexed else cursor.at_next_sample()
        try:
            return do_item(key)
        except StopIteration as error:
            if loader.indexed and loader.n is not None:  # It would silently end this worker's share of the epoch.
                hide_our_frames(error)
                raise RuntimeError("the dataset raised StopIteration") from error
            raise

    def batch(samples: Any) -> Any:
        cursor.at(COLLATING)
        return do_batch(samples)

    vars(loader).update(do_item=item, do_batch=batch)
    return loader.dataset


def pipelines(feeder: object) -> dict[str, Any]:
    """Return the transforms that a fastai loader runs in a worker, by class name.

    The worker searches them for random generators of their own, to warn if every worker draws the same numbers.
    """
    steps = [vars(feeder.d).get(name) for name in ("after_item", "before_batch")] if is_feeder(feeder) else []  # type: ignore[attr-defined]
    return {type(each).__name__: each for step in steps for each in getattr(step, "fs", [step])}
