"""Inside a rank: sets up its `torch.distributed` group, and keeps the group's objects from going to the kernel."""

import functools
import inspect
import itertools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from parallel_magics.errors import ParallelError, ParallelWarning, warn
from parallel_magics.transfer.adapters import accelerate_, torch_
from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.recipes import Refused, same

OF_GROUP = "a part of the ranks' group"
_ALONE = (
    "An optimizer has taken a step, and the ranks have not exchanged anything, so each trains a model of its own.\n"
    "Wrap the model in DistributedDataParallel, or pass it through accelerator.prepare. If that is meant, call "
    "torch.distributed.barrier() first."
)


def _wrappers() -> dict[type, str]:
    """Return the wrapper classes that are sent back unwrapped, each with the attribute that holds the inner object."""
    found = {
        "module": loaded("torch.nn.parallel", "DistributedDataParallel"),
        "optimizer": loaded("accelerate.optimizer", "AcceleratedOptimizer"),
        "scheduler": loaded("accelerate.scheduler", "AcceleratedScheduler"),
    }
    return {cls: attribute for attribute, classes in found.items() for cls in classes}


def made_for_one_process() -> tuple[type, ...]:
    """The classes whose objects remember how many processes there were when they were made.

    Such an object is refused both ways: ranks that were given the kernel's would each train alone.
    """
    of_accelerate = loaded("accelerate.state", "PartialState", "AcceleratorState")
    return (
        *of_accelerate,
        *loaded("accelerate.accelerator", "Accelerator"),
        *loaded("accelerate.data_loader", "DataLoaderShard", "DataLoaderDispatcher"),
        *loaded("transformers.training_args", "TrainingArguments"),
    )


def reducer_for(cls: type) -> Callable[[Any], Any] | None:
    """Return the reducer with which a rank sends objects of this class to the kernel, or None for the usual one.

    A wrapped model, optimizer or scheduler is unwrapped. An object that only works inside the group is refused.
    """
    for wrapper, attribute in _wrappers().items():
        if issubclass(cls, wrapper):
            return lambda obj: (same, (getattr(obj, attribute),))
    of_torch = loaded("torch.distributed", "ProcessGroup", "Work") + loaded("torch.utils.data", "DistributedSampler")
    return _refuse if issubclass(cls, (*of_torch, *made_for_one_process())) else None


def _refuse(_: object) -> None:
    raise Refused(OF_GROUP)


class ProcessGroup:
    """Sets up one rank's membership of the `torch.distributed` process group.

    The ranks find each other through a file, and not a port. That holds also when the user calls `init_process_group`.
    """

    def __init__(self, rank: int, size: int, folder: str, has_gpus: bool) -> None:
        """Patch `init_process_group`. This must happen before the user's functions, which may name it, are loaded."""
        import torch
        import torch.distributed as dist

        self._rank, self._size, self._folder, self._has_gpus = rank, size, folder, has_gpus
        self._usual, self._group_numbers = dist.init_process_group, itertools.count()
        wrapper = functools.wraps(self._usual)(lambda *given, **named: self._init_for_user(*given, **named))
        dist.init_process_group = dist.distributed_c10d.init_process_group = wrapper
        if has_gpus:
            torch.cuda.set_device(rank)
            torch_.pinning.own = f"cuda:{rank}"

    def join(self, **options: Any) -> None:
        """Join the group. CPU tensors always use gloo, and GPU tensors use NCCL."""
        import torch.distributed as dist

        store = dist.FileStore(os.path.join(self._folder, str(next(self._group_numbers))), self._size)
        backend = "cpu:gloo,cuda:nccl" if self._has_gpus else "gloo"
        self._usual(backend, store=store, rank=self._rank, world_size=self._size, **options)

    def _init_for_user(self, *arguments: Any, **keywords: Any) -> None:
        """Handle the user's `init_process_group`, ignoring its address and port so that notebooks cannot clash."""
        import torch.distributed as dist

        given = inspect.signature(self._usual).bind(*arguments, **keywords).arguments
        if str(given.get("backend")).lower() == "nccl" and not self._has_gpus:
            raise ParallelError("NCCL needs a GPU for each rank. Add --gpus all, or gpus='all' in pm.launch.")
        for name, own in (("rank", self._rank), ("world_size", self._size)):
            if given.get(name, -1) not in (-1, own):
                raise ParallelError(
                    f"init_process_group was given {name}={given[name]}, and here that is {own}. "
                    "Leave out rank and world_size, which are already set."
                )
        if not dist.is_initialized():
            self.join(**{name: given[name] for name in ("timeout",) if name in given})

    def watch_for_lone_training(self) -> None:
        """Warn at an optimizer's first step, if the ranks have made no collective call by then."""
        import torch.distributed as dist
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        must_check = self._size > 1 and self._rank == 0

        def look(*_: object) -> None:
            nonlocal must_check
            is_first_step, must_check = must_check, False
            if is_first_step and (not dist.is_initialized() or torch_.has_made_no_collective_call()):
                warn(ParallelWarning(_ALONE))

        register_optimizer_step_pre_hook(look)

    def check_accelerate(self) -> None:
        """Raise if accelerate has not found the group, as when the code has changed the environment."""
        if (found := accelerate_.counted_processes()) not in (None, self._size):
            raise ParallelError(
                f"accelerate has counted {found} of {self._size} ranks, so each has worked alone. "
                "Check that the code does not change RANK, LOCAL_RANK or WORLD_SIZE in os.environ."
            )


def close_connections() -> None:
    """Close the TCP connections of a rank that stays alive for the debugger, whose frames would keep them open."""
    with suppress(psutil.Error, OSError), open(os.devnull) as nothing:
        process = psutil.Process()
        for connection in (getattr(process, "net_connections", None) or process.connections)("tcp"):
            if connection.fd >= 0 and sys.platform != "win32":
                os.dup2(nothing.fileno(), connection.fd)
