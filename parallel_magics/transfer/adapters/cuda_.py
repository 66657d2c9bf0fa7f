"""Reads and sets torch's GPU state, without ever starting CUDA."""

import copy
import gc
import sys
from typing import Any

from parallel_magics.transfer.adapters.torch_ import pinning
from parallel_magics.transfer.origin import module_dict

_device_at_start = 0


def has_started() -> bool:
    """Return whether this process has started CUDA, after which its items may have done work on a GPU."""
    is_initialized = module_dict(sys.modules.get("torch.cuda")).get("is_initialized")  # torch may be half imported
    return bool(is_initialized and is_initialized())


def _is_usable() -> bool:
    """Return whether CUDA has really started, which fills in its default generators."""
    return has_started() and bool(sys.modules["torch.cuda"].default_generators)


def current_device() -> int:
    """Return the number of the current GPU or, before CUDA starts, of the one that will be current.

    It is one of the kernel's settings that workers follow, by `set_device`.
    """
    return int(sys.modules["torch.cuda"].current_device()) if _is_usable() else _device_at_start


def set_device(number: int) -> None:
    """Make this the current GPU once CUDA starts. Do nothing in a worker that is pinned to one GPU."""
    global _device_at_start
    if not pinning.on:
        _device_at_start, cuda = number, sys.modules["torch.cuda"]
        cuda._lazy_call(lambda: cuda.set_device(_device_at_start))


def free_cache() -> None:
    """Release the GPU memory that torch keeps from freed tensors, so that other processes can use it."""
    if _is_usable():
        gc.collect()
        sys.modules["torch.cuda"].empty_cache()


def save_generators() -> Any:
    """Return the state of the GPU generators. Before CUDA starts, that is the seeding that torch has deferred.

    The kernel saves it before it seeds them for a job's items, and gives it to `restore_generators` afterwards.
    """
    torch = sys.modules["torch"]
    if _is_usable():
        return [each.get_state() for each in torch.cuda.default_generators]
    return torch.initial_seed(), copy.copy(torch.cuda._lazy_seed_tracker)


def restore_generators(saved: Any) -> None:
    """Put back the state that `save_generators` returned."""
    cuda = sys.modules["torch.cuda"]
    if type(saved) is list:
        for generator, state in zip(cuda.default_generators, saved, strict=True):
            generator.set_state(state)
    elif _is_usable():  # an item has started CUDA since the state was saved
        cuda.manual_seed_all(saved[0])
        for seed, _ in filter(None, saved[1].get_calls()):
            seed()
    else:
        vars(cuda._lazy_seed_tracker).update(vars(saved[1]))
