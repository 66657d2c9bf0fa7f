"""The entry point of `pm.loader`, and the patches that send marked loaders to our workers."""

import weakref
from typing import Any, TypeVar

from parallel_magics.errors import ParallelWarning, hide_our_frames, warn
from parallel_magics.loaders.adapters import adapter_of, fastai_, torch_
from parallel_magics.loaders.running.epochs import Epochs, LoaderState
from parallel_magics.loaders.watching import posting
from parallel_magics.patches import Patches
from parallel_magics.worker.environment.imports import importer

T = TypeVar("T")

_loader_states: dict[int, LoaderState] = {}  # by the id of the loader, which may not be hashable
_patches = Patches()


def loader(dl: T) -> T:
    """A loader of the same class, whose batches come from workers that are not forks of the kernel.

    It takes a torch `DataLoader`, or a fastai `DataLoader` or `DataLoaders`. Under the same seed and `num_workers`
    its batches equal the original's::

        dl = pm.loader(DataLoader(dataset, batch_size=64, shuffle=True, num_workers=4))
    """
    try:
        members = fastai_.members(dl)
        loaders = [dl] if members is None else members
        adapters = [checked_adapter("loader", each) for each in loaders]
        install(_patches)
        if not any(adapter.workers_of(each) for adapter, each in zip(adapters, loaders, strict=True)):
            warn(
                ParallelWarning(
                    "This loader has num_workers=0, so it stays in the kernel, and pm.loader changes nothing. "
                    "Make it with num_workers=2 or more."
                )
            )
        made = [adapter.clone(each, ours=True) for adapter, each in zip(adapters, loaders, strict=True)]
        result: T = made[0] if members is None else fastai_.regroup(dl, made)
        return result
    except BaseException as error:
        hide_our_frames(error)
        raise


def checked_adapter(function: str, dl: object) -> Any:
    """Return the loader's adapter, or raise `TypeError` if the loader is not supported."""
    if (adapter := adapter_of(dl)) is None:
        wanted = "a torch DataLoader, or a fastai DataLoader or DataLoaders"
        raise TypeError(f"pm.{function} takes {wanted}, not a {type(dl).__name__}")
    adapter.check(dl)
    return adapter


def install(patches: Patches) -> None:
    """Make torch and fastai use our workers for the loaders that are marked as ours."""
    if not patches.are_applied:
        posting.start()
        torch_.divert(patches, _make_iterator)
        importer.patch_when_imported(fastai_.MODULE, lambda _: fastai_.divert(patches, _make_iterator), patches)


def _make_iterator(source: Any) -> Any:
    """Return an iterator that uses our workers, for a torch loader or a fastai loader's `fake_l`."""
    if id(source) not in _loader_states:
        _loader_states[id(source)] = LoaderState()
        weakref.finalize(source, _loader_states.pop, id(source))
    epochs = Epochs(_loader_states[id(source)])
    iterator = torch_.own_iterator()(source, epochs, fastai_.plan if fastai_.is_feeder(source) else torch_.plan)
    weakref.finalize(iterator, epochs.close).atexit = False
    return iterator
