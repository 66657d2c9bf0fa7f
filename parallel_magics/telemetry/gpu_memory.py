"""Finds how much GPU memory each process holds: from NVML where possible, and otherwise from the process's torch."""

import os
import sys
from contextlib import suppress
from typing import Any

from parallel_magics import system
from parallel_magics.errors import ParallelError
from parallel_magics.telemetry import nvml


def own_figures() -> dict[str, Any]:
    """Return this process's GPU memory figures from torch, or an empty dict if it has not started CUDA.

    Each process writes them to its page, so that the monitor has a figure where NVML gives none.
    """
    cuda = sys.modules.get("torch.cuda")
    with suppress(Exception):  # another thread may be in the middle of importing torch
        if cuda and cuda.is_initialized():
            torch_stats = [cuda.memory_stats(number) for number in range(cuda.device_count())]
            return {
                "reserved": [each.get("reserved_bytes.all.current", 0) for each in torch_stats],
                "peak": [each.get("reserved_bytes.all.peak", 0) for each in torch_stats],
                "listed": os.environ.get("CUDA_VISIBLE_DEVICES"),
                "order": os.environ.get("CUDA_DEVICE_ORDER"),
            }
    return {}


class Attribution:
    """One reading of the GPUs, which attributes their memory to processes."""

    def __init__(self) -> None:
        self.devices = nvml.devices()
        self._cards: list[nvml.Card] = []
        with suppress(ParallelError):
            self._cards = nvml.cards() if self.devices else []

    def _by_torch(self, figures: dict[str, Any]) -> list[tuple[str | None, int, int]]:
        """Return the UUID (if known) and torch's reserved and peak bytes for each device that the process sees."""
        names = nvml.visible(self._cards, figures.get("listed"), figures.get("order"))
        uuids = {card.uuid: card.uuid for card in self.devices}
        for number, card in enumerate(self._cards):  # on a MIG card, CUDA uses the first instance
            uuids.setdefault(card.uuid, next((each.uuid for each in self.devices if each.number == number), card.uuid))
        pairs = zip(figures.get("reserved", ()), figures.get("peak", ()), strict=True)
        return [(uuids.get(names[n]) if n < len(names) else None, *pair) for n, pair in enumerate(pairs)]

    def of(self, pid: int, figures: dict[str, Any]) -> list[dict[str, Any]]:
        """Return an entry for each GPU that a process uses, given its `own_figures`.

        An entry's `unused` is True if the process has a CUDA context there in which torch has never allocated.
        """
        own = self._by_torch(figures)
        torch_stats = {uuid: (reserved, peak) for uuid, reserved, peak in own}
        listed = {each.uuid: each.processes[pid] for each in self.devices if pid in each.processes}
        if listed and not figures and system.machine.in_container() and system.machine.has_opened_cuda(pid) is False:
            return []  # NVML's pid is the host's, and belongs to another process
        found = {}
        for uuid, memory in listed.items():
            reserved, peak = torch_stats.get(uuid, (0, None))
            if figures and uuid not in torch_stats and None not in torch_stats and system.machine.in_container():
                continue  # also another process: this one cannot see that device
            if memory is not None and memory >= reserved * 0.9:  # torch's figure is up to a second old
                found[uuid] = _entry(uuid, memory, "nvml", unused=peak == 0)
            elif not reserved:
                found[uuid] = _entry(uuid, None, "nvml", unused=peak == 0)
        attributed = any(each["memory_bytes"] for each in found.values())
        rest = [
            _entry(uuid, reserved, "torch", unused=False)
            for uuid, reserved, peak in own
            if peak and uuid not in found and (uuid or not attributed)
        ]
        return [*found.values(), *rest]


def _entry(uuid: str | None, memory: int | None, source: str, unused: bool) -> dict[str, Any]:
    return {"uuid": uuid, "memory_bytes": memory, "source": source, "unused": unused}
