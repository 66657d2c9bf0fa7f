"""Stacks a list of uniform samples into a few tensors, which are much faster to send to a worker."""

import sys
from operator import attrgetter, itemgetter
from typing import Any

from parallel_magics.loaders.plan import BatchSource
from parallel_magics.transfer.segment import LARGE

_LEAST = 1024  # samples
_TRAITS = attrgetter("shape", "dtype", "layout", "is_cpu", "requires_grad", "is_quantized")


class Columns:
    """A dataset stored as one tensor per field, which gives the same batches as the list it was made from."""

    def __init__(self, tensors: list[Any], names: tuple[Any, ...] | None) -> None:
        self.tensors, self._names = tensors, names

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, key: Any) -> Any:
        return self.arrange([tensor[range(len(self))[key]] for tensor in self.tensors])

    def arrange(self, parts: list[Any]) -> Any:
        """Give one value per field the shape of a sample: a dict if the fields have names, or else a list.

        A batch that is indexed straight from the tensors gets its shape here too.
        """
        return parts if self._names is None else dict(zip(self._names, parts, strict=True))


def stacked(source: BatchSource) -> BatchSource:
    """Return the source with a `Columns` dataset, if its samples are uniform and no user code sees them."""
    is_plain = source.batched and source.collate_fn is sys.modules["torch"].utils.data.default_collate
    found = _of(source.dataset) if is_plain and source.worker_init_fn is None else None
    return source if found is None else source._replace(dataset=found)


def _of(samples: Any) -> Any:
    """Convert a long list of uniform samples, or a `Subset` of one, to use `Columns`. Return None if it cannot be."""
    if type(samples) is sys.modules["torch"].utils.data.Subset:
        whole = _of(samples.dataset)
        return whole and type(samples)(whole, samples.indices)
    if type(samples) is not list or len(samples) < _LEAST or len(kinds := set(map(type, samples))) > 1:
        return None
    names = tuple(samples[0]) if kinds == {dict} else None
    if not (kinds <= {dict, tuple, list} and len(set(map(len if names is None else tuple, samples))) == 1):
        return None
    tensors = []
    for key in names or range(len(samples[0])):
        if (tensor := _column(list(map(itemgetter(key), samples)))) is None:
            return None
        tensors.append(tensor)
    return Columns(tensors, names) if tensors else None


def _column(values: list[Any]) -> Any:
    """Stack one field's values into a tensor. Return None unless they are uniform numbers or small CPU tensors."""
    torch, types = sys.modules["torch"], set(map(type, values))
    try:
        if types in ({int}, {float}):
            return torch.tensor(values, dtype=torch.int64 if types == {int} else torch.float64, device="cpu")
        if types != {torch.Tensor} or values[0].nbytes >= LARGE or len(traits := set(map(_TRAITS, values))) > 1:
            return None
        return torch.stack(values).contiguous() if traits.pop()[2:] == (torch.strided, True, False, False) else None
    except (RuntimeError, ValueError, OverflowError):  # the worker meets the same error, and names the samples
        return None
