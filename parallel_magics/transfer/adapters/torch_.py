"""Sends PyTorch tensors and devices, detects changes to tensors, and measures the memory that they keep alive."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from operator import attrgetter
from pickle import PickleBuffer
from typing import Any

from parallel_magics.transfer.checksum import checksum, digest
from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.recipes import Recipe, Refused, same, with_state
from parallel_magics.transfer.segment import LARGE

_WORDS_AT_ONCE = 1 << 21  # a checksum then takes 48 MB of the device's memory
_ODD = 0x2545F4914F6CDD1D  # the multiplier that scrambles the weights in `_checksum_on_device`
_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


class _Pinning:
    """Renames devices as tensors arrive and leave.

    A worker that is pinned to one GPU calls it cuda:0, whatever the kernel calls it.
    """

    # Whether this process is pinned to one GPU.
    on = False
    own = "cuda:0"  # this process's GPU; a rank sees all the GPUs of its group, but uses one
    home = "cuda"  # the kernel's name for the GPU of the last tensor received; plain "cuda" means its current GPU

    def arriving(self, device: str) -> str:
        """Return this process's name for a device that was sent, and remember a GPU's name for the way back."""
        if not (self.on and device.startswith("cuda:")):
            return device
        self.home = device
        return self.own

    def leaving(self, device: str) -> str:
        """Return the name under which to send a device: the kernel's, if this process is pinned to a GPU."""
        return self.home if self.on and device.startswith("cuda:") else device


pinning = _Pinning()


def default_device() -> Any:
    """Return torch's default device, or None if unset. `torch.get_default_device` makes a tensor, starting CUDA.

    Workers are given the same default as the kernel.
    """
    modes = sys.modules["torch.overrides"]._get_current_function_mode_stack()
    return next((mode.device for mode in reversed(modes) if type(mode).__name__ == "DeviceContext"), None)


def print_options() -> dict[str, Any]:
    """Return the kernel's `torch.set_printoptions` settings, so that workers can print tensors in the same way."""
    return dict(vars(sys.modules["torch._tensor_str"].PRINT_OPTS))


def set_print_options(options: dict[str, Any]) -> None:
    """Apply the settings from `print_options` in a worker."""
    vars(sys.modules["torch._tensor_str"].PRINT_OPTS).update(options)


def reduce_device(device: Any) -> Recipe:
    """Send a `torch.device` by name, so that a worker which is pinned to a GPU can put its own GPU in its place."""
    return _device, (pinning.leaving(str(device)),)


def _device(name: str) -> Any:
    import torch

    return torch.device(pinning.arriving(name))


def _is_dense(tensor: Any) -> bool:
    """Return whether the tensor has ordinary strided data: not sparse, quantized, nested or meta."""
    import torch

    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def _plain(tensor: Any) -> Any:
    """Return the tensor detached, with any lazy conjugation or negation applied, running no subclass's code."""
    import torch

    with torch._C.DisableTorchFunctionSubclass():  # fastai would copy its attributes to the result
        return tensor.detach().resolve_conj().resolve_neg()


def raw_bytes(tensor: Any) -> Any:
    """Return the bytes of a tensor's own elements, not of its whole storage, for sending or for a checksum."""
    tensor = tensor.cpu().contiguous()
    memory = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor
    return memory


def _memory_order(tensor: Any) -> list[int]:
    """Return the tensor's axes from the largest stride to the smallest."""
    return sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))


def reduce_tensor(tensor: Any) -> Recipe | None:
    """Send a tensor's elements, device, gradient and hooks. Refuse one that is part of an autograd graph."""
    import torch

    if type(tensor) is torch.Tensor and _is_simple(tensor, torch):
        shape, size = tuple(tensor.shape), tensor.nbytes
        if size < LARGE:
            return _small_tensor, (ctypes.string_at(tensor.data_ptr(), size), tensor.dtype, shape)
        return _large_tensor, (PickleBuffer(raw_bytes(tensor)), tensor.dtype, shape)
    if tensor.grad_fn is not None:
        raise Refused("a tensor with a grad_fn", "Call .detach() or .item() on it, or use torch.no_grad().")
    if isinstance(tensor, loaded("fastai.torch_core", "TensorBase")) and not tensor.requires_grad:
        return with_state(_subclassed, (_plain(tensor), type(tensor)), _fill, (None, (), tuple(vars(tensor).items())))
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not _is_dense(tensor):
        return None
    order = _memory_order(tensor)  # preserved, since torch rounds differently on other layouts
    data = _plain(tensor).permute(order)
    buffer = PickleBuffer(raw_bytes(data)) if data.numel() else None
    layout = data.dtype, tuple(data.shape), tuple(order.index(axis) for axis in range(tensor.ndim))
    role = pinning.leaving(str(tensor.device)), type(tensor) is not torch.Tensor, tensor.requires_grad
    return with_state(
        _tensor, (buffer, *layout, *role), _fill, (tensor.grad, hooks(tensor), tuple(vars(tensor).items()))
    )


def without_graphs(cls: type) -> Any:
    """Return a reducer that sends tensors without their autograd graph, or None if `cls` is not a tensor class.

    This suits values that will only be looked at, such as a loop's last loss.
    """

    def reduce(tensor: Any) -> Recipe | None:
        return None if tensor.grad_fn is None else (same, (tensor.detach().requires_grad_(),))

    return reduce if issubclass(cls, loaded("torch", "Tensor")) else None


def _is_simple(tensor: Any, torch: Any) -> bool:
    """Return whether a tensor can be sent the quick way, as nearly all of a dataset's millions of tensors can."""
    return bool(
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and tensor.is_contiguous()
        and not vars(tensor)
        and tensor.grad is None
    )


def _small_tensor(data: bytes, dtype: Any, shape: tuple[int, ...]) -> Any:
    """Rebuild a small tensor from the bytes that `reduce_tensor` sent, as an ordinary one even in inference mode."""
    import torch

    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return _small_tensor(data, dtype, shape)
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


def _large_tensor(buffer: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    """Rebuild a large tensor that `reduce_tensor` sent the quick way, on its buffer and without a copy."""
    return _tensor(buffer, dtype, shape, tuple(range(len(shape))), "cpu", False, False)


def _subclassed(tensor: Any, cls: type) -> Any:
    """Return the tensor as an instance of the subclass `cls`, without running its constructor."""
    import torch

    with torch.inference_mode(False):
        return torch.Tensor._make_subclass(cls, tensor)


def _tensor(
    buffer: Any,
    dtype: Any,
    shape: tuple[int, ...],
    axes: tuple[int, ...],
    device: str,
    parameter: bool,
    requires_grad: bool,
) -> Any:
    """Rebuild a tensor that `reduce_tensor` sent. `shape` is in memory order, and `axes` undoes that order."""
    import torch

    with torch.inference_mode(False):
        flat = torch.empty(0, dtype=dtype, device="cpu") if buffer is None else torch.frombuffer(buffer, dtype=dtype)
        if flat.nbytes < LARGE:
            flat = flat.clone()  # an ordinary storage, aligned and resizable
        tensor = flat.view(shape).permute(axes).to(pinning.arriving(device)).detach()
        return torch.nn.Parameter(tensor, requires_grad) if parameter else tensor.requires_grad_(requires_grad)


def _fill(tensor: Any, state: tuple[Any, ...]) -> None:
    """Give a rebuilt tensor its gradient, its hooks and its attributes."""
    grad, tables, attributes = state
    if grad is not None:
        tensor.grad = grad
    for name, table in tables:
        setattr(tensor, name, table)
    vars(tensor).update(attributes)


def hooks(tensor: Any) -> tuple[tuple[str, Any], ...]:
    """Return each dict of hooks that a backward pass would call for the tensor, with the name of its attribute."""
    if not tensor.requires_grad:
        return ()
    return tuple((name, table) for name in _HOOK_TABLES if (table := getattr(tensor, name)))


def gradient(tensor: Any) -> Any:
    """Return the tensor's gradient, or None if it is not a leaf, for which reading `grad` would warn."""
    return tensor.grad if tensor.is_leaf else None


def mark(tensor: Any) -> object:
    """Return a value that changes when the tensor does."""
    if not _is_dense(tensor):
        content = 0 if tensor.is_inference() else tensor._version
        return str(tensor.dtype), tensor.requires_grad, content, *map(mark, _dense_parts(tensor))
    data = _plain(tensor).permute(_memory_order(tensor))
    if _is_on_host(data):
        content = checksum(data.data_ptr(), data.nbytes, lambda: raw_bytes(data)) if data.numel() else 0
    else:
        content = _checksum_on_device(data)
    return tuple(tensor.shape), tensor.dtype, tensor.device, tensor.requires_grad, content


def mark_of_small(tensors: list[Any]) -> object:
    """Return a value that changes when any tensor does, or None unless all are small, plain CPU tensors.

    A container of very many tensors is checked with this, which is much quicker than a `mark` for each.
    """
    torch = sys.modules["torch"]
    traits = attrgetter("is_cpu", "layout", "requires_grad", "is_nested", "is_quantized")
    if set(map(traits, tensors)) != {(True, torch.strided, False, False, False)} or any(map(vars, tensors)):
        return None
    sizes, tensor = list(map(attrgetter("nbytes"), tensors)), torch.Tensor
    is_plain = all(map(tensor.is_contiguous, tensors)) and set(map(attrgetter("grad"), tensors)) == {None}
    if max(sizes) >= LARGE or not is_plain or any(map(tensor.is_conj, tensors)) or any(map(tensor.is_neg, tensors)):
        return None
    content = digest(map(ctypes.string_at, map(tensor.data_ptr, tensors), sizes))
    return hash(tuple(map(attrgetter("shape", "dtype"), tensors))), content


def contents(tensor: Any) -> list[Any]:
    """Return the buffers that make up a tensor's value, whatever its layout.

    The store digests them, to recognize a tensor with the same value in a later job.
    """
    if tensor.is_quantized:
        return contents(tensor.dequantize())
    if tensor.is_nested:
        return [part for each in tensor.unbind() for part in contents(each)]
    if "sparse" in str(tensor.layout):
        entries = tensor.detach().to_sparse_coo().coalesce()
        return [*contents(entries.indices()), *contents(entries.values())]
    return [raw_bytes(_plain(tensor).to_dense())] if tensor.numel() and not tensor.is_meta else []


def _is_on_host(tensor: Any) -> bool:
    """Return whether `mark` can read the tensor's memory directly, and need not compute a checksum on a GPU."""
    return bool(tensor.is_cpu)


def _dense_parts(tensor: Any) -> list[Any]:
    """Return the ordinary tensors that hold a sparse tensor's entries, or `[]` for any other tensor."""
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    return [tensor.detach().values()] if "sparse" in str(tensor.layout) else []


def _checksum_on_device(tensor: Any) -> int:
    """Compute a tensor's checksum on its own device.

    torch's version counter misses a write through `.data` or by a fused optimizer, and copying to the CPU is slow.
    Each word has an odd weight that is scrambled from its position, so a change to any one word always shows.
    """
    import torch

    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))  # a single element is contiguous at any stride
    flat = flat.view(torch.uint8) if tensor.numel() else flat
    words = flat.view(torch.int32) if flat.numel() and not (len(flat) % 4 or flat.storage_offset() % 4) else flat
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for start in range(0, len(words), _WORDS_AT_ONCE):
        part = words[start : start + _WORDS_AT_ONCE]
        weights = torch.arange(start, start + len(part), dtype=torch.int64, device=tensor.device).mul_(_ODD)
        total += weights.bitwise_xor_(weights >> 29).mul_(_ODD).bitwise_or_(1).mul_(part).sum()
    return int(total)


def without_overrides() -> AbstractContextManager[Any]:
    """Return a context manager inside which no subclass's `__torch_function__` runs.

    `%memory` inspects tensors inside it, so that measuring them runs none of the user's code.
    """
    return sys.modules["torch"]._C.DisableTorchFunction() if loaded("torch", "Tensor") else nullcontext()


def holdings(tensor: Any) -> tuple[list[tuple[str, int, int, int]], Any, Any]:
    """Return the memory blocks that a tensor keeps alive, its `grad_fn` and its gradient, running no subclass's code.

    A block is a device, an address, a size, and the size of the part that the tensor views. `%memory` adds up the
    blocks, and a background cell uses them to find tensors that share memory.
    """
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
        base = torch.Tensor.__mro__[1]
        is_leaf = (node := base.grad_fn.__get__(tensor)) is None
        gradient = base.grad.__get__(tensor) if is_leaf else None
        is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
        return [] if is_wrapper else holdings(base.data.__get__(tensor).as_subclass(torch.Tensor))[0], node, gradient
    try:
        node, storage = tensor.grad_fn, tensor.untyped_storage()
        device = "cpu" if tensor.is_cpu else str(tensor.device)
        blocks = [] if device == "meta" else [(device, storage.data_ptr(), storage.nbytes(), tensor.nbytes)]
    except RuntimeError:  # it is sparse, or a view whose base has changed
        node, blocks = None, [block for part in _dense_parts(tensor) for block in holdings(part)[0]]
    return blocks, node, tensor.grad if node is None and tensor.requires_grad and tensor.is_leaf else None


@functools.cache
def _saved_names(cls: Any) -> list[str]:
    """Return the attributes under which an autograd node class keeps tensors for the backward pass."""
    return [name for name in dir(cls) if name.startswith("_raw_saved_")]


def saved_by(first: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Yield what an autograd graph keeps alive. Saved tensors are read as packed, since unpacking may run a hook.

    `%memory` counts it, to show how much a kept loss or output holds through its graph.
    """
    stack = [first]
    while stack:
        if (node := stack.pop()) is None or id(node) in seen:
            continue
        seen[id(node)] = node
        stack += [following for following, _ in node.next_functions]
        yield from (
            [node.variable] if type(node).__name__ == "AccumulateGrad" else getattr(node, "__dict__", {}).values()
        )
        for name in _saved_names(node.__class__):
            with suppress(RuntimeError):  # a backward pass has freed it
                saved = getattr(node, name)
                parts = saved if type(saved) is tuple else (saved,)
                if all(each is None or hasattr(type(each), "data") for each in parts):
                    yield from (getattr(each, "data", None) for each in parts)
                else:
                    saved = _unpacked(node, name.removeprefix("_raw"))
                    yield from saved if type(saved) is tuple else (saved,)


def _unpacked(node: Any, name: str) -> Any:
    """Read a node's saved tensor in torch 2.6, which does not expose the packed form.

    If that would run an unpack hook, raise `RuntimeError` before the hook's first line.
    """

    def stop(_: object, event: str, __: object) -> None:
        if event == "call":
            raise RuntimeError("it has a hook")

    usual = sys.getprofile()
    sys.setprofile(stop)
    try:
        return getattr(node, name)
    finally:
        sys.setprofile(usual)


def as_array(tensor: Any) -> Any:
    """Return a NumPy view of the tensor's memory, or None if there can be none.

    Code that checksums arrays, or looks for those that share memory, can then handle tensors too.
    """
    try:
        return _plain(tensor).numpy()
    except (TypeError, RuntimeError):
        return None


def content(tensor: Any) -> tuple[Any, Any, bool]:
    """Return a copy of the tensor's data, with its gradient and `requires_grad`, for `overwrite`."""
    return tensor.detach().clone(), gradient(tensor), tensor.requires_grad


def overwrite(tensor: Any, new: tuple[Any, Any, bool]) -> None:
    """Give a tensor the `content` of another in place, so that every reference to it sees the change."""
    data, grad, requires_grad = new
    if (tensor.shape, tensor.dtype, tensor.device) == (data.shape, data.dtype, data.device):
        tensor.detach().copy_(data)
    else:
        tensor.data = data
    if tensor.is_leaf:
        tensor.requires_grad_(requires_grad).grad = grad


def has_made_no_collective_call() -> bool:
    """Return whether this rank's only process group is still unused. Return False if that cannot be determined.

    If it is unused at an optimizer's first step, the user is warned that each rank is training alone.
    """
    c10d = sys.modules["torch.distributed"].distributed_c10d
    with suppress(AttributeError, RuntimeError):
        return c10d.get_pg_count() == 1 and not c10d.group.WORLD._get_sequence_number_for_group()
    return False
