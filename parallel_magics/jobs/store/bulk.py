"""The content of arrays, tensors and dataframes, whatever their layout in memory."""

import hashlib
import sys
from collections.abc import Callable
from typing import Any

from parallel_magics.transfer.adapters import numpy_, pandas_, torch_
from parallel_magics.transfer.kinds import dataframe_types, loaded
from parallel_magics.transfer.tracking.state import attributes_of


def _cells(array: Any) -> Any:
    """A digest of the numbers, or the objects in a list."""
    if array.dtype.names:  # the gaps between its fields hold anything
        return [_cells(array[name]) for name in array.dtype.names]
    if array.dtype.kind in "OTU":
        return array.ravel().tolist()
    return hashlib.sha256(array.ravel().view("u1") if array.nbytes else b"").digest()


def _array(array: Any) -> list[Any]:
    plain = sys.modules["numpy"].asarray(array)
    layout = [type(array), str(plain.dtype), plain.shape]
    if (root := numpy_.mapped_root(array)) is not None and root.mode != "c":  # which may be larger than memory
        start = numpy_.bounds(plain)[0] - numpy_.bounds(root)[0] + root.offset
        return [*layout, plain.strides, start, numpy_.file_stamp(root)]
    if isinstance(array, loaded("numpy.ma", "MaskedArray")):
        return [*layout, _cells(plain), _cells(sys.modules["numpy.ma"].getmaskarray(array)), array.fill_value]
    extra = {} if isinstance(array, loaded("numpy", "memmap")) else attributes_of(array)
    return [*layout, _cells(plain), *sorted(extra.items())]


def _column(values: Any) -> list[Any]:
    """Of a series or an index."""
    dtype = values.dtype
    if isinstance(dtype, sys.modules["numpy"].dtype):
        return [str(dtype), _cells(values.to_numpy())]
    if hasattr(dtype, "categories"):
        return [dtype.ordered, _index(dtype.categories), _cells(values.array.codes)]
    return [str(dtype), _cells(values.array.asi8) if hasattr(values.array, "asi8") else values.tolist()]


def _index(index: Any) -> list[Any]:
    levels = map(index.get_level_values, range(index.nlevels)) if index.nlevels > 1 else [index]
    return [list(index.names), getattr(index, "freqstr", None), *map(_column, levels)]


def _dataframe(frame: Any) -> list[Any]:
    columns = [frame] if frame.ndim == 1 else [column for _, column in frame.items()]
    name = frame.name if frame.ndim == 1 else vars(frame).get("name")
    own = pandas_.own_attributes(frame)
    return [type(frame), name, frame.attrs, own, *map(_index, frame.axes), *map(_column, columns)]


def _tensor(tensor: Any) -> list[Any]:
    role = [type(tensor), str(tensor.dtype), tuple(tensor.shape), tensor.device.type, tensor.requires_grad]
    return [*role, *(hashlib.sha256(part).digest() for part in torch_.contents(tensor))]


def _sparse(matrix: Any) -> list[Any]:
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    places = entries.coords if hasattr(entries, "coords") else (entries.row, entries.col)
    return [type(matrix), matrix.shape, *places, entries.data]


def describer(cls: type) -> Callable[[Any], list[Any]] | None:
    """What gives the parts that make up such an object's value."""
    families: list[tuple[tuple[type, ...], Callable[[Any], list[Any]]]] = [
        (loaded("numpy", "ndarray"), _array),
        (loaded("numpy", "generic"), lambda scalar: _array(sys.modules["numpy"].asarray(scalar))[1:]),
        (dataframe_types(), _dataframe),
        (loaded("pandas", "Index"), _index),
        (loaded("torch", "Tensor"), _tensor),
        (loaded("scipy.sparse", "spmatrix", "sparray"), _sparse),
    ]
    return next((describe for bases, describe in families if issubclass(cls, bases)), None)
