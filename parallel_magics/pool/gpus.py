"""Finds the GPUs that the `gpus` option names, without starting CUDA."""

import os

from parallel_magics.errors import ParallelError
from parallel_magics.telemetry import nvml
from parallel_magics.worker.messages import Gpu


def resolve(wanted: str | tuple[int, ...] | None) -> tuple[Gpu, ...]:
    """Return the GPUs with the `wanted` numbers, or all of them for "all". Raise if one is not available."""
    if wanted is None:
        return ()
    limit = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = nvml.usable(nvml.cards(), limit, os.environ.get("CUDA_DEVICE_ORDER"))
    why = "" if limit is None else f", with CUDA_VISIBLE_DEVICES={limit!r}"
    if not names:
        raise ParallelError(f"No GPU is available{why}. {nvml.WITHOUT_GPUS}")
    numbers = range(len(names)) if isinstance(wanted, str) else wanted
    for number in numbers:
        if number >= len(names):
            there = "only GPU 0" if len(names) == 1 else f"GPUs 0 to {len(names) - 1}"
            raise ParallelError(f"There is no GPU {number}: the kernel sees {there}{why}.")
    return tuple(Gpu(number, names[number]) for number in numbers)
