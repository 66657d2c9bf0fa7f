"""Queries the GPUs through NVIDIA's management library (NVML), without starting CUDA."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from parallel_magics.errors import ParallelError

WITHOUT_GPUS = "Leave out --gpus, or gpus= in a call."


class Card(NamedTuple):
    """One GPU that is installed."""

    uuid: str
    name: str
    instances: tuple[str, ...] = ()  # the UUIDs of its MIG instances, if any; CUDA can then use only those


class Device(NamedTuple):
    """A card, or one MIG instance of it. Figures that NVML does not report are None."""

    uuid: str
    number: int  # the card's index in PCI bus order
    name: str
    used: int | None
    total: int | None
    utilization: int | None
    processes: dict[int, int | None]  # memory by pid; the pids may be from another namespace


@functools.cache
def _library() -> Any:
    """Return the initialized `pynvml` module, or a string that says why it cannot start."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError, UnicodeDecodeError) as error:
        with suppress(UnicodeDecodeError):  # the error's text comes from the driver too
            return str(error)
        return type(error).__name__
    return pynvml


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    """Return the result of an NVML query, or None if it fails."""
    try:
        return query(*arguments)
    except (_library().NVMLError, UnicodeDecodeError):  # under WSL, a name may not be valid text
        return None


def _handles() -> list[Any]:
    nvml = _library()
    return [_ask(nvml.nvmlDeviceGetHandleByIndex, number) for number in range(_ask(nvml.nvmlDeviceGetCount) or 0)]


def _card(handle: Any) -> Card:
    nvml = _library()
    return Card(_ask(nvml.nvmlDeviceGetUUID, handle) or "", _ask(nvml.nvmlDeviceGetName, handle) or "GPU")


def _instances(handle: Any) -> list[Any]:
    nvml = _library()
    if not (_ask(nvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
        return []
    slots = range(_ask(nvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    found = [_ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots]
    return [each for each in found if each is not None]


def cards() -> list[Card]:
    """Return the installed cards in PCI bus order. Raise `ParallelError` if there is no driver."""
    if isinstance(why := _library(), str):
        raise ParallelError(f"No GPU is available: NVIDIA's driver does not answer ({why}). {WITHOUT_GPUS}")
    handles = [each for each in _handles() if each is not None]  # CUDA does not count a card that we may not open
    return [
        _card(handle)._replace(instances=tuple(_card(each).uuid for each in _instances(handle))) for handle in handles
    ]


def devices() -> list[Device]:
    """Return the current figures of each card, or of its MIG instances. The list is empty without a driver."""
    if isinstance(_library(), str):
        return []
    handles = [(number, handle) for number, handle in enumerate(_handles()) if handle is not None]
    return [_device(each, number) for number, handle in handles for each in _instances(handle) or [handle]]


def _device(handle: Any, number: int) -> Device:
    nvml, processes = _library(), dict[int, int | None]()
    for query in (nvml.nvmlDeviceGetComputeRunningProcesses, nvml.nvmlDeviceGetGraphicsRunningProcesses):
        for process in _ask(query, handle) or ():  # a process in both lists shows its whole memory in each
            processes[process.pid] = max(process.usedGpuMemory or 0, processes.get(process.pid) or 0) or None
    memory, load = _ask(nvml.nvmlDeviceGetMemoryInfo, handle), _ask(nvml.nvmlDeviceGetUtilizationRates, handle)
    used, total, utilization = getattr(memory, "used", None), getattr(memory, "total", None), getattr(load, "gpu", None)
    uuid, name, _ = _card(handle)
    return Device(
        uuid=uuid, number=number, name=name, used=used, total=total, utilization=utilization, processes=processes
    )


def visible(installed: list[Card], listed: str | None, order: str | None) -> list[str]:
    """Return the GPUs that a process sees with this CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER, in its order.

    Each is a UUID where possible. With cards of different models it may be a number, since only CUDA knows their order.
    """
    uuids = [card.uuid for card in installed]
    by_bus = order == "PCI_BUS_ID" or len({card.name for card in installed}) == 1
    names = []
    for entry in map(str, range(len(uuids))) if listed is None else map(str.strip, listed.split(",")):
        if entry.isdecimal() and int(entry) < len(uuids):
            names.append((uuids[int(entry)] if by_bus else "") or entry)
        elif entry.startswith("MIG-"):
            names.append(entry)
        elif entry.startswith("GPU-") and len(matches := [uuid for uuid in uuids if uuid.startswith(entry)]) == 1:
            names += matches
        else:  # CUDA stops at the first entry that is not valid
            break
    return names


def usable(installed: list[Card], listed: str | None, order: str | None) -> list[str]:
    """Return the GPUs that a worker can be pinned to: the `visible` ones, with MIG instances replacing their card."""
    instances = {card.uuid: card.instances for card in installed if card.instances}
    names = visible(installed, listed, "PCI_BUS_ID" if instances and listed is None else order)
    return [each for name in names for each in instances.get(name, [name])]
