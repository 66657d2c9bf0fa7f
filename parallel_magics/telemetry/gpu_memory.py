"""Which process holds how much of which GPU: by NVML where it can tell, and else by the process's own torch."""

import os
import sys
from contextlib import suppress
from typing import Any

from parallel_magics import system
from parallel_magics.errors import ParallelError
from parallel_magics.telemetry import nvml


def own_figures() -> dict[str, Any]:
    """This process's, from torch's books. Empty unless it has started CUDA already."""
    cuda = sys.modules.get("torch.cuda")
    with suppress(Exception):  # another thread may be in the middle of importing torch
        if cuda and cuda.is_initialized():
            locked = [cuda.memory_stats(number) for number in range(cuda.device_count())]
            return {
                "reserved": [each.get("reserved_bytes.all.current", 0) for each in locked],
                "peak": [each.get("reserved_bytes.all.peak", 0) for each in locked],
                "listed": os.environ.get("CUDA_VISIBLE_DEVICES"),
                "order": os.environ.get("CUDA_DEVICE_ORDER"),
            }
    return {}


class Attribution:
    """One look at the GPUs."""

    def __init__(self) -> None:
        self.devices = nvml.devices()
        self._cards: list[nvml.Card] = []
        with suppress(ParallelError):
            self._cards = nvml.cards() if self.devices else []

    def _by_torch(self, figures: dict[str, Any]) -> list[tuple[str | None, int, int]]:
        """For each device that the process sees: its UUID, if that can be known, and torch's reserve and peak."""
        names = nvml.visible(self._cards, figures.get("listed"), figures.get("order"))
        uuids = {card.uuid: card.uuid for card in self.devices}
        for number, card in enumerate(self._cards):  # CUDA takes a divided card's first instance
            uuids.setdefault(card.uuid, next((each.uuid for each in self.devices if each.number == number), card.uuid))
        pairs = zip(figures.get("reserved", ()), figures.get("peak", ()), strict=True)
        return [(uuids.get(names[n]) if n < len(names) else None, *pair) for n, pair in enumerate(pairs)]

    def of(self, pid: int, figures: dict[str, Any]) -> list[dict[str, Any]]:
        """An entry's `unused` is True if the process has a context there and torch has never allocated in it."""
        own = self._by_torch(figures)
        locked = {uuid: (reserved, peak) for uuid, reserved, peak in own}
        listed = {each.uuid: each.processes[pid] for each in self.devices if pid in each.processes}
        if listed and not figures and system.machine.in_container() and system.machine.has_opened_cuda(pid) is False:
            return []  # that is the host's pid of some other process
        found = {}
        for uuid, memory in listed.items():
            reserved, peak = locked.get(uuid, (0, None))
            if figures and uuid not in locked and None not in locked and system.machine.in_container():
                continue  # likewise: it cannot see that device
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
