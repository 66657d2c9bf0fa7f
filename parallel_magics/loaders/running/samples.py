"""Fetches a batch in a worker, and tracks which sample is being loaded."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from parallel_magics.loaders.adapters import torch_
from parallel_magics.loaders.plan import COLLATING, BatchSource, Cursor
from parallel_magics.loaders.running.columns import Columns
from parallel_magics.transfer.kinds import loaded


def _whole_of(dataset: Any, keys: Any) -> tuple[Any, Any]:
    """Return the dataset underneath any plain `Subset` wrappers, and the keys translated for it."""
    while type(dataset) in loaded("torch.utils.data", "Subset"):
        dataset, keys = dataset.dataset, [dataset.indices[key] for key in keys]
    return dataset, keys


def place_in_whole(dataset: Any, key: object) -> str:
    """Return a phrase giving a `Subset` key's index in the underlying dataset, or an empty string.

    It goes in the note of an error that a sample has raised, so that the user can find that sample.
    """
    with suppress(Exception):  # the key may be what is wrong
        whole, keys = _whole_of(dataset, [key])
        if whole is not dataset:
            return f" (index {keys[0]} of the whole {type(whole).__name__})"
    return ""


class _Followed:
    """A dataset wrapper that reports each sample to a cursor before loading it."""

    def __init__(self, dataset: Any, cursor: Cursor) -> None:
        self._dataset, self._cursor = dataset, cursor
        self.__getitems__ = self._several if getattr(_whole_of(dataset, [])[0], "__getitems__", None) else None

    def __getitem__(self, key: object) -> Any:
        self._cursor.at_sample(key)
        return self._dataset[key]

    def _several(self, keys: Any) -> Any:
        """Call the dataset's `__getitems__`. If it fails, try each key alone to find the sample to blame."""
        words = f"one of the samples {str(list(keys)[:64])[1:-1]}"
        self._cursor.at(words)
        try:
            return self._dataset.__getitems__(keys)
        except Exception as error:
            for key in keys:
                self._cursor.at_sample(key)
                try:
                    self._dataset.__getitems__([key])
                except Exception as alone:
                    if type(alone) is type(error):
                        break
            else:
                self._cursor.at(words)
            raise

    def __iter__(self) -> Iterator[Any]:
        self._iterator = iter(self._dataset)
        return self

    def __next__(self) -> Any:
        self._cursor.at_next_sample()
        return next(self._iterator)


def make_fetcher(source: BatchSource, cursor: Cursor | None) -> Callable[[Any], Any]:
    """Return a function that makes a batch from its keys, reporting its progress to `cursor` if there is one."""
    fetch = torch_.stock_fetcher(_followed(source, cursor) if cursor else source)
    return functools.partial(_gather, source.dataset, fetch) if _can_gather(source) else fetch


def _followed(source: BatchSource, cursor: Cursor) -> BatchSource:
    """Return a copy of the source that tells `cursor` when it loads a sample or collates a batch."""

    def collate(samples: Any) -> Any:
        cursor.at(COLLATING)
        return source.collate_fn(samples)

    return source._replace(dataset=_Followed(source.dataset, cursor), collate_fn=collate)


def _can_gather(source: BatchSource) -> bool:
    """Return whether indexing the dataset's tensors directly gives the same batch as collating its samples."""
    torch, whole = sys.modules["torch"], _whole_of(source.dataset, [])[0]
    return (
        type(whole) in (torch.utils.data.TensorDataset, Columns)
        and source.batched
        and source.collate_fn is torch.utils.data.default_collate
        and all(type(each) is torch.Tensor and each.layout is torch.strided for each in whole.tensors)
        and not any(each.requires_grad for each in whole.tensors)
    )


def _gather(dataset: Any, fetch: Callable[[Any], Any], keys: Any) -> Any:
    """Make a batch by indexing each of the dataset's tensors once. Anything unusual falls back to `fetch`."""
    with suppress(Exception):
        whole, rows = _whole_of(dataset, keys)
        if rows and all(type(row) is int for row in rows):
            index = sys.modules["torch"].tensor(rows, device="cpu")
            parts = [tensor.index_select(0, index).contiguous() for tensor in whole.tensors]
            return whole.arrange(parts) if type(whole) is Columns else parts
    return fetch(keys)
