"""Packs the items of a packet together, and moves large objects that successive packets hold into the shared data."""

import sys
from typing import Any

from parallel_magics.errors import ParallelError
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.transfer.kinds import all_flat
from parallel_magics.transfer.pickling import pack_flat, pack_words
from parallel_magics.transfer.shared import SharedData
from parallel_magics.transfer.tracking import trees
from parallel_magics.worker.messages import SEVERAL_ITEMS

_LEAST_BULK, _LARGEST_PLAIN = 32, 2000  # packing in bulk needs this many items, each under this many bytes
_HEAVY = 16 << 10  # bytes; objects that successive packets both hold become shared data from this total size


class Packer:
    """Packs the packets of one run. Remembers the previous one's objects, so that a large one is sent only once."""

    def __init__(self) -> None:
        self._previous: dict[int, Any] | None = None
        self._was_bulk = False
        self._has_met_others = False  # some items were not small plain data, so bulk packing is off

    def pack(self, packet: Packet, following: list[Any], may_share: bool, in_bulk: bool) -> bool:
        """Pack the packet's items together, or return False if one of them cannot be sent.

        `following` holds the item after the packet, if there is one.
        """
        items, shared = packet.sent, packet.shared
        if in_bulk and self._was_bulk and self._pack_in_bulk(packet):
            return True
        if (words := pack_words(items)) or type(items) is range or all_flat(items):
            packet.add(words or pack_flat(items))
            return True
        if in_bulk and len(items) >= _LEAST_BULK and self._pack_in_bulk(packet):
            return True
        try:
            packed = shared.pack_items(items, {"items": items})
            if self._previous is None and packed.originals:
                self._previous = _objects_of(following, shared)
            common = [obj for obj in packed.originals.values() if id(obj) in (self._previous or ())]
            if sum(map(_size, common)) >= _HEAVY and may_share:
                shared.add({SEVERAL_ITEMS: common})
                packed = shared.pack_items(items, {"items": items})
        except ParallelError:
            return False
        self._previous = {id(obj): obj for obj in packed.originals.values()}
        packet.add(packed)
        return True

    def _pack_in_bulk(self, packet: Packet) -> bool:
        """Pack the items with the plain pickler if they are small plain data, and return whether they were.

        A worker can then check all of them for changes at once.
        """
        found = None if self._has_met_others else trees.survey(list(packet.sent))
        if found and found.is_builtin and packet.shared.known.keys().isdisjoint(map(id, found.objects)):
            packed = pack_flat(found.objects)
            if packed.size < _LARGEST_PLAIN * len(packet.sent):
                packet.add_tree(packed, found.objects[1:])
                self._was_bulk = True
                return True
        self._has_met_others = True
        return False


def _objects_of(items: list[Any], shared: SharedData) -> dict[int, Any]:
    """Return the objects inside the items, by id, so that one in every item is shared from the first packet."""
    try:
        return {id(obj): obj for obj in shared.pack_items(items, {}).originals.values()}
    except ParallelError:  # the error is reported when this item's own packet is packed
        return {}


def _size(obj: object) -> int:
    """Estimate an object's own size in bytes, including an array's data."""
    nbytes = getattr(type(obj), "nbytes", None) and getattr(obj, "nbytes", 0)
    return max(sys.getsizeof(obj), nbytes if isinstance(nbytes, int) else 0)
