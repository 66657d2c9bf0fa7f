"""Finds the GPUs that the `gpus` option names, without starting CUDA."""

import os

from parallel_magics.errors import ParallelError
from parallel_magics.worker.messages import Gpu


def _installed() -> list[tuple[str, str]]:
    """The UUID and model of each, in the order of the PCI bus."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
            return [(pynvml.nvmlDeviceGetUUID(each), pynvml.nvmlDeviceGetName(each)) for each in handles]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise ParallelError(
            f"No GPU is available: NVIDIA's driver does not answer ({error}). Leave out gpus."
        ) from None


def _visible() -> list[str]:
    """What to call each GPU that the kernel can use, in the order in which it numbers them."""
    installed = _installed()
    uuids = [uuid for uuid, _ in installed]
    # CUDA puts the fastest first, and only it knows which that is. A number means the same to it in a worker.
    by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({model for _, model in installed}) == 1
    inherited = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(uuids)))))
    names = []
    for entry in map(str.strip, inherited.split(",")):
        if entry.isdecimal() and int(entry) < len(uuids):
            names.append(uuids[int(entry)] if by_bus else entry)
        elif entry.startswith("MIG-"):
            names.append(entry)
        elif entry.startswith("GPU-") and len(matches := [uuid for uuid in uuids if uuid.startswith(entry)]) == 1:
            names += matches
        else:  # CUDA stops at the first entry that is not valid
            break
    return names


def resolve(wanted: str | tuple[int, ...] | None) -> tuple[Gpu, ...]:
    if wanted is None:
        return ()
    names = _visible()
    limit = os.environ.get("CUDA_VISIBLE_DEVICES")
    why = "" if limit is None else f", with CUDA_VISIBLE_DEVICES={limit!r}"
    if not names:
        raise ParallelError(f"No GPU is available{why}. Leave out gpus.")
    numbers = range(len(names)) if isinstance(wanted, str) else wanted
    for number in numbers:
        if number >= len(names):
            there = "only GPU 0" if len(names) == 1 else f"GPUs 0 to {len(names) - 1}"
            raise ParallelError(f"There is no GPU {number}: the kernel sees {there}{why}.")
    return tuple(Gpu(number, names[number]) for number in numbers)
