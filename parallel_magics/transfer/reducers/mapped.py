"""Reducers that keep the user's shared memory shared with workers, as it would be in a forked pool.

`Pool`, `Executor` and joblib use them for arrays, tensors and ctypes values. A map or a loop uses only `for_files`.
"""

import ctypes
import functools
import mmap
import os
from typing import Any, NamedTuple

from parallel_magics import system
from parallel_magics.transfer.adapters import multiprocessing_, numpy_
from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.recipes import Recipe, Refused, call


class _Range(NamedTuple):
    """A part of a file that is mapped for sharing."""

    path: str
    inode: int
    offset: int
    size: int


def _open(where: _Range) -> memoryview:
    """Map this part of a file for shared writing. Raise `OSError` if the path now names another file."""
    with open(where.path, "r+b") as file:
        if os.fstat(file.fileno()).st_ino != where.inode:
            raise OSError(f"the shared memory at {where.path} has been freed")
        skipped = where.offset % mmap.ALLOCATIONGRANULARITY
        return system.files.map_shared(file.fileno(), skipped + where.size, where.offset - skipped)[skipped:]


def _locate(address: int, size: int) -> object:
    """Return an object that unpickles to this same memory in a worker, or None if the memory is not shared."""
    if not size or not (found := system.machine.shared_mapping(address)):
        return None
    if found[0] is None:
        raise Refused("shared memory that has no file behind it", "Use multiprocessing.shared_memory for it.")
    return call(_open, _Range(path=found[0], inode=found[1], offset=found[2], size=size))


def _locate_in_file(array: Any, address: int, size: int) -> object:
    """Like `_locate`, but ask a `np.memmap` for its file, since only Linux lists a process's mappings."""
    if (root := numpy_.mapped_root(array)) is None or root.mode == "c":
        return None
    with open(root.filename, "rb") as file:
        inode = os.fstat(file.fileno()).st_ino
    return call(
        _open, _Range(path=str(root.filename), inode=inode, offset=root.offset + address - root.ctypes.data, size=size)
    )


def _array(array: Any) -> Recipe | None:
    """Send a writable array in shared memory as a view of that same memory. Return None for any other array."""
    base = array
    while isinstance(base, loaded("numpy", "ndarray")):
        base = base.base
    unshared = base is None or (isinstance(base, loaded("torch", "Tensor")) and not base.is_shared())
    if unshared or not array.flags.writeable or not array.size:
        return None
    reaches = [stride * (length - 1) for stride, length in zip(array.strides, array.shape, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    address, size = array.ctypes.data - before, sum(map(abs, reaches)) + array.itemsize
    memory = _locate(address, size) or _locate_in_file(array, address, size)
    kind = loaded("numpy", "memmap")[0] if isinstance(array, loaded("numpy", "memmap")) else None
    return (_make_array, (memory, array.shape, array.dtype, before, array.strides, kind)) if memory else None


def _make_array(memory: memoryview, shape: Any, dtype: Any, offset: int, strides: Any, kind: Any) -> Any:
    import numpy

    array = numpy.ndarray(shape, dtype, memory, offset, strides)
    return array.view(kind) if kind else array


def _is_shared(tensor: Any) -> bool:
    """Return whether a tensor is in shared memory. `tensor.is_shared()` is too slow for a dataset of millions."""
    return str(tensor.layout) == "torch.strided" and bool(tensor.untyped_storage().is_shared())


def _tensor(tensor: Any) -> Recipe | None:
    """Send a CPU tensor in shared memory as a view of that same memory. Return None for any other tensor."""
    if not (tensor.is_cpu and _is_shared(tensor)) or tensor.grad_fn is not None or not tensor.numel():
        return None
    length = 1 + sum(stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
    memory = _locate(tensor.data_ptr(), length * tensor.element_size())
    role = type(tensor).__name__ == "Parameter", tensor.requires_grad
    return (_make_tensor, (memory, tensor.dtype, tuple(tensor.shape), tensor.stride(), *role)) if memory else None


def _make_tensor(memory: memoryview, dtype: Any, shape: Any, strides: Any, parameter: bool, requires_grad: bool) -> Any:
    import torch

    tensor = torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides).detach()
    return torch.nn.Parameter(tensor, requires_grad) if parameter else tensor.requires_grad_(requires_grad)


def _c_value(value: Any) -> Recipe | None:
    """Send a `multiprocessing` shared value or array as that same memory. Return None for other ctypes objects."""
    if not multiprocessing_.is_shared_value(value):
        return None
    kind = (value._type_, len(value)) if isinstance(value, ctypes.Array) else (type(value), None)
    if not (memory := _locate(ctypes.addressof(value), ctypes.sizeof(value))) and ctypes.sizeof(value):
        raise Refused("a shared value of multiprocessing", "Pass it in the initargs of the pool.")
    return _make_c_value, (memory, *kind)


def _make_c_value(memory: memoryview | None, kind: Any, length: int | None) -> Any:
    return (kind if length is None else kind * length).from_buffer(memory or bytearray())


def for_files(cls: type) -> Any:
    """Return the reducer that keeps a `np.memmap` writing to its file, or None for any other class.

    This is the only memory that a map or a loop shares, since a write to it is a write to a file.
    """
    return functools.partial(numpy_.reduce_memmap, writes_through=True) if cls in loaded("numpy", "memmap") else None


def for_arguments(cls: type) -> Any:
    """Return the reducer for an argument of this class, or None. As in `multiprocessing`, only tensors stay shared."""
    return _tensor if cls in loaded("torch", "Tensor") + loaded("torch.nn", "Parameter") else None


def for_variables(cls: type) -> Any:
    """Return the reducer that keeps an inherited array, tensor or ctypes value shared, or None for other classes."""
    if cls in loaded("numpy", "ndarray", "memmap"):
        return _array
    return _c_value if issubclass(cls, multiprocessing_.C_VALUE) else for_arguments(cls)


def has_file_backed_array(objects: list[Any]) -> bool:
    """Return whether any object is a memory-mapped array, whose writes reach other processes with no system call.

    An item that has one is not run a second time to compare results, since it may write to the file unseen.
    """
    reducers = {cls: reduce for cls in set(map(type, objects)) if (reduce := for_files(cls))}
    return any(reducers[type(obj)](obj) for obj in objects if type(obj) in reducers) if reducers else False
