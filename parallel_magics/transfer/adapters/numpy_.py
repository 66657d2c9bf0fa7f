"""Sends NumPy arrays and memory-mapped files, and detects changes to them."""

import ctypes
import functools
import mmap
import operator
import os
import pickle
import struct
import sys
from collections.abc import Callable, Container
from operator import attrgetter
from pickle import PickleBuffer
from typing import Any

from parallel_magics import system
from parallel_magics.transfer.adapters.self_tests import self_test
from parallel_magics.transfer.checksum import checksum, digest
from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.recipes import Recipe, Refused
from parallel_magics.transfer.segment import LARGE


def _raw(array: Any) -> Any:
    """Return the elements as flat bytes, to send or to checksum, in memory order if they are contiguous."""
    import numpy as np

    return np.asarray(array).ravel("A").view("u1")


def reduce_array(array: Any) -> Recipe | None:
    """Send an array's data as a pickle buffer. NumPy's recipe would copy strided arrays and dates several times."""
    if array.dtype == object and array.size >= 1000:
        return _reduce_strings(array)
    if array.dtype.hasobject or not array.nbytes or array.dtype.kind not in "biufcmMSUV":
        return None
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    simple = array.dtype.isbuiltin == 1
    dtype = array.dtype.char if simple else array.dtype
    return _array, (PickleBuffer(_raw(array)), dtype, array.shape, order, array.flags.writeable, array.flags.forc)


def reduce_record(record: Any) -> Recipe | None:
    """Send a row with named fields as a view of an array. NumPy's own copy silently ignores assignments."""
    return (operator.getitem, (record[...], ())) if record.dtype.names else None


def _reduce_strings(array: Any) -> Recipe | None:
    """Send an array of strings and missing values with plain `pickle`, which is several times faster than ours."""
    nan, order = sys.modules["numpy"].nan, "F" if array.flags.f_contiguous else "C"
    cells = array.ravel(order).tolist()
    if not (types := set(map(type, cells))) <= {str, float, type(None)}:
        return None
    missing = bytes([cell is nan for cell in cells]) if float in types else b""
    return _strings, (pickle.dumps(cells, 5), missing, array.shape, order)


def _strings(cells: bytes, missing: bytes, shape: tuple[int, ...], order: Any) -> Any:
    """Rebuild an array that `_reduce_strings` sent. `missing` marks the cells that were `np.nan` itself."""
    import numpy as np

    flat = np.fromiter(pickle.loads(cells), object)
    flat[np.frombuffer(missing, bool).nonzero()] = np.array(np.nan, object)
    return np.array(flat.reshape(shape, order=order), order=order)


def _array(buffer: Any, dtype: Any, shape: tuple[int, ...], order: str, writeable: bool, same_layout: bool) -> Any:
    """Rebuild an array that `reduce_array` sent, on top of the received buffer."""
    import numpy as np

    array = np.ndarray(shape, dtype, buffer, order=order)
    if not writeable:
        array.flags.writeable = False
    # If the layout has changed, return a view, so that `reduce_view` does not find this copy as the `base` of others.
    return array if same_layout else array.view()


def reduce_view(array: Any, known: Container[int]) -> Recipe | None:
    """Send a view of an array in `known` as a view of the receiver's array, and any other array as a copy."""
    base = array.base
    if isinstance(base, sys.modules["numpy"].void):  # `array` is a row from `reduce_record`
        base = base.base
    if id(base) not in known or type(base) is not type(array) or not array.size:
        return reduce_array(array)
    if not base.flags.forc or base.dtype.hasobject:
        return reduce_array(array)
    start = array.__array_interface__["data"][0] - base.__array_interface__["data"][0]
    return _view, (base, array.shape, array.dtype, start, array.strides, array.flags.writeable)


def _view(base: Any, shape: tuple[int, ...], dtype: Any, start: int, strides: tuple[int, ...], writeable: bool) -> Any:
    """Rebuild a view that `reduce_view` sent, `start` bytes into the receiver's `base`."""
    view = type(base)(shape, dtype, _raw(base), start, strides)
    view.flags.writeable = writeable and view.flags.writeable
    return view


def bounds(array: Any) -> tuple[int, int]:
    """Return the address and size of the memory that the elements span, to look for overlaps and for writes."""
    low = high = array.__array_interface__["data"][0]
    for length, stride in zip(array.shape, array.strides, strict=True):
        low, high = low + min(0, (length - 1) * stride), high + max(0, (length - 1) * stride)
    return low, high - low + array.itemsize if array.size else 0


def holdings(array: Any) -> tuple[tuple[int, int, int] | None, list[Any]]:
    """Return the memory that an array keeps alive, and the objects that it holds, without running a subclass's code.

    The memory is given as its address, its size, and the size of this view of it. It is None for a mapped file.
    `%memory` uses it to count each block once, however many views it has.
    """
    ndarray = sys.modules["numpy"].ndarray
    root = array
    while issubclass(type(held := ndarray.base.__get__(root)), ndarray):
        root = held
    if issubclass(type(root), sys.modules["numpy"].memmap):
        return None, []
    root, plain = (each if type(each) is ndarray else ndarray.view(each, ndarray) for each in (root, array))
    cells = plain.ravel().tolist() if plain.dtype == object else []
    return (root.__array_interface__["data"][0], root.nbytes, plain.nbytes), [held, *cells]


def owner_of(obj: Any) -> Any:
    """Return the array that a view is ultimately a view of. Return any other object itself.

    The kernel caches a large buffer for the next job only as long as this owner lives.
    """
    arrays = loaded("numpy", "ndarray")
    while isinstance(obj, arrays) and isinstance(obj.base, arrays):
        obj = obj.base
    return obj


def mapped_root(array: Any) -> Any:
    """Return the `np.memmap` that maps the file behind an array, or None if there is none.

    Such an array is sent and digested by its file, without being read.
    """
    while hasattr(array.base, "base"):
        array = array.base
    return array if isinstance(array.base, mmap.mmap) and getattr(array, "filename", None) else None


def file_stamp(root: Any) -> object:
    """Return a mapped file's name, size and modification time, which stand for its contents in a digest."""
    facts = os.stat(root.filename)
    return os.path.basename(root.filename), facts.st_size, facts.st_mtime_ns


def reduce_memmap(array: Any, writes_through: bool = False) -> Recipe | None:
    """Send a memory-mapped array by its path. Without `writes_through`, the receiver's writes do not reach the file."""
    root = mapped_root(array)
    if root is None or root.mode == "c" or not array.size:  # the file does not hold these values
        return reduce_array(array)
    try:
        open(root.filename, "rb").close()
    except OSError:
        raise Refused(f"a map of a file that is gone ({str(root.filename)!r})") from None
    start = array.__array_interface__["data"][0] - root.__array_interface__["data"][0]
    layout = array.shape, array.dtype, start, array.strides
    mode = ("r+" if writes_through else "c") if array.flags.writeable else "r"
    return _reopen_memmap, (str(root.filename), root.offset, root.nbytes, layout, mode)


def _reopen_memmap(path: str, offset: int, size: int, layout: tuple[Any, ...], mode: Any) -> Any:
    """Rebuild an array that `reduce_memmap` sent, by mapping the same part of its file."""
    import numpy as np

    root = np.memmap(path, "u1", mode, offset, (size,))
    if mode == "c":
        system.machine.note_private_map(root, *bounds(root))
    shape, dtype, start, strides = layout
    array = np.ndarray.__new__(np.memmap, shape, dtype, root, start, strides)
    array.__array_finalize__(root)
    return array


def mark(array: Any) -> object:
    """Return a value that changes when the array does. The array must not hold Python objects.

    For a map that shares its file's memory, only the shape counts: a write to it is never lost.
    """
    root = mapped_root(array)
    if root is not None and root.mode != "c":  # every process sees the file itself
        return array.shape
    if array.dtype.kind == "T":
        return array.shape, hash(tuple(array.ravel().tolist()))
    content = checksum(*bounds(array), lambda: _raw(array)) if array.nbytes else 0
    return array.shape, array.dtype.str, content


def mark_of_small(arrays: list[Any]) -> object:
    """Return a value that changes when any of the arrays does, or None if one is large or holds objects.

    It checks all the arrays of a large container at once, which is quicker than a `mark` for each.
    """
    dtypes = list(map(attrgetter("dtype"), arrays))
    if max(map(attrgetter("nbytes"), arrays)) >= LARGE or any(each.kind not in "biufcmMSU" for each in set(dtypes)):
        return None
    layouts = map(attrgetter("shape", "strides", "flags.writeable"), arrays)
    return hash((*dtypes, *layouts)), digest(map(type(arrays[0]).tobytes, arrays))


def overwrite(array: Any, new: Any) -> None:
    """Give `array` the shape and contents of `new` in place, so that every reference to it sees them.

    This repeats on the notebook's array a change that was made to a copy of it.
    """
    if array.shape != new.shape:
        array.resize(new.shape, refcheck=False)
    array[...] = new


def overlap(first: Any, second: Any) -> bool:
    """Return whether two arrays share memory. Return True if that is too costly to work out.

    If they do, a write through one of them may change what the other holds.
    """
    import numpy as np

    try:
        return bool(np.shares_memory(first, second, max_work=10_000))
    except RuntimeError:  # too hard to tell
        return True


def _twister_in_place(bits: Any) -> Callable[[], bytes]:
    """Return a function that reads a Mersenne Twister's state straight from its memory."""
    return functools.partial(ctypes.string_at, bits.ctypes.state_address, 624 * 4 + 4)  # the key, and the position


def _twister_copied(bits: Any) -> bytes:
    """Return the same bytes as `_twister_in_place` reads, by the slower public API."""
    state = bits.state["state"]
    return struct.pack("625I", *state["key"].tolist(), state["pos"])


@self_test
def _can_read_twister() -> bool:
    """Return whether this NumPy lays out the generator's state as `_twister_in_place` assumes."""
    (bits := sys.modules["numpy.random"].MT19937(1)).random_raw()
    return _twister_in_place(bits)() == _twister_copied(bits)


def bit_generator(source: Any) -> Any:
    """Return the bit generator of a `Generator` or a `RandomState`, to read its state or draw its raw words."""
    return source._bit_generator


def random_state(source: Any) -> Callable[[], object]:
    """Return a function that reads a `RandomState`'s state, in place if possible: `get_state` takes 65 µs.

    Both ways give the same bytes, since the seeds of items are derived from them.
    """
    bits = bit_generator(source)
    if type(bits).__name__ != "MT19937":
        return lambda: repr(bits.state)
    return _twister_in_place(bits) if _can_read_twister() else functools.partial(_twister_copied, bits)
