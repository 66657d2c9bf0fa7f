"""Takes data apart into the values that `--keep` digests, leaving out its layout in memory.

These parts belong to the stored format: a change to any of them, or to a tag, needs a new format.
"""

import hashlib
import sys
from collections.abc import Collection
from types import CellType
from typing import Any, NamedTuple

from parallel_magics.transfer.adapters import numpy_, pandas_, sklearn_, torch_
from parallel_magics.transfer.attributes import attributes_of, without_caches
from parallel_magics.transfer.kinds import loaded


class Parts(NamedTuple):
    """The values from which an object's digest is computed, with a tag for the kind of object."""

    tag: str
    values: Collection[Any] = ()
    unordered: bool = False  # the order of the values does not affect the digest


def stable_state(cls: type, state: Any) -> Any:
    """Return an object's state without the caches and timings that differ from run to run."""
    is_attributes = type(state) is dict and all(type(name) is str for name in state)
    return sorted(sklearn_.without_timings(without_caches(cls, state, prefix="")).items()) if is_attributes else state


def of_cell(cell: CellType) -> Parts:
    try:
        return Parts("cell", [cell.cell_contents])
    except ValueError:
        return Parts("cell")


def of_set_subclass(members: Any) -> Parts:
    return Parts("set of", [type(members), set(members), stable_state(type(members), attributes_of(members))])


def of_search_tree(tree: Any) -> Parts:
    """Return the parts of a scikit-learn nearest-neighbour tree, such as a `KDTree`."""
    return Parts("tree", [type(tree), *sklearn_.tree_content(tree)])


def _cells(array: Any) -> Any:
    """Return a digest of an array's elements, or a list of them if they are objects or strings."""
    if array.dtype.names:  # the padding between fields may hold arbitrary bytes
        return [_cells(array[name]) for name in array.dtype.names]
    if array.dtype.kind in "OTU":
        return array.ravel().tolist()
    return hashlib.sha256(array.ravel().view("u1") if array.nbytes else b"").digest()


def _array(array: Any) -> list[Any]:
    """Return the values that identify an array. A memory-mapped one is identified by its file, and is not read."""
    plain = sys.modules["numpy"].asarray(array)
    layout = [type(array), str(plain.dtype), plain.shape]
    if (root := numpy_.mapped_root(array)) is not None and root.mode != "c":  # the file may be larger than memory
        start = numpy_.bounds(plain)[0] - numpy_.bounds(root)[0] + root.offset
        return [*layout, plain.strides, start, numpy_.file_stamp(root)]
    if isinstance(array, loaded("numpy.ma", "MaskedArray")):
        return [*layout, _cells(plain), _cells(sys.modules["numpy.ma"].getmaskarray(array)), array.fill_value]
    extra = {} if isinstance(array, loaded("numpy", "memmap")) else attributes_of(array)
    return [*layout, _cells(plain), *sorted(extra.items())]


def of_array(array: Any) -> Parts:
    return Parts("bulk", _array(array))


def of_scalar(scalar: Any) -> Parts:
    return Parts("bulk", _array(sys.modules["numpy"].asarray(scalar))[1:])


def _column(values: Any) -> list[Any]:
    """Return the values that identify a pandas series or index."""
    dtype = values.dtype
    if isinstance(dtype, sys.modules["numpy"].dtype):
        return [str(dtype), _cells(values.to_numpy())]
    if hasattr(dtype, "categories"):
        return [dtype.ordered, _index(dtype.categories), _cells(values.array.codes)]
    return [str(dtype), _cells(values.array.asi8) if hasattr(values.array, "asi8") else values.tolist()]


def _index(index: Any) -> list[Any]:
    levels = map(index.get_level_values, range(index.nlevels)) if index.nlevels > 1 else [index]
    return [list(index.names), getattr(index, "freqstr", None), *map(_column, levels)]


def of_index(index: Any) -> Parts:
    return Parts("bulk", _index(index))


def of_dataframe(frame: Any) -> Parts:
    columns = [frame] if frame.ndim == 1 else [column for _, column in frame.items()]
    name = frame.name if frame.ndim == 1 else vars(frame).get("name")
    own = pandas_.own_attributes(frame)
    return Parts("bulk", [type(frame), name, frame.attrs, own, *map(_index, frame.axes), *map(_column, columns)])


def of_tensor(tensor: Any) -> Parts:
    role = [type(tensor), str(tensor.dtype), tuple(tensor.shape), tensor.device.type, tensor.requires_grad]
    return Parts("bulk", [*role, *(hashlib.sha256(part).digest() for part in torch_.contents(tensor))])


def of_sparse(matrix: Any) -> Parts:
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    places = entries.coords if hasattr(entries, "coords") else (entries.row, entries.col)
    return Parts("bulk", [type(matrix), matrix.shape, *places, entries.data])
