"""Recovers values of a loop's variables that no process has kept, by having a worker run their iteration again."""

from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any

from parallel_magics.backends.processes.checked import CheckedRun
from parallel_magics.errors import ParallelError
from parallel_magics.jobs.input.feed import PACKET_BYTES
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.ledger import ResultRange
from parallel_magics.loops.runtime import finals
from parallel_magics.loops.runtime.finals import Final
from parallel_magics.loops.worker.history import Mark
from parallel_magics.loops.worker.rerun import Rerun
from parallel_magics.loops.worker.task import STATES
from parallel_magics.transfer.reducers import mapped
from parallel_magics.worker.tries.draws import Key

_RECENT_PACKETS = 8  # the most packets that are held after their iterations have been applied


class Reruns:
    """Holds one run's items as they were before their iterations changed them, and has a worker run one again."""

    def __init__(self, run: CheckedRun, is_harmless: bool, may_repeat_resumed: bool) -> None:
        """The flags say whether the loop's code is harmless to repeat, and the iterations from before a resume too."""
        self._run, self._is_harmless, self._may_repeat_resumed = run, is_harmless, may_repeat_resumed
        self._recent: deque[Packet] = deque(maxlen=_RECENT_PACKETS)
        self._resumed: list[Packet] = []  # the items that had finished before a resume, packed again for this run

    def note(self, result_range: ResultRange) -> None:
        """Hold the packed items of a result range. Call this before the range is applied."""
        packet, recent = result_range.packet, self._recent
        if not packet:
            return
        if packet.shared is not self._run.shared:
            self._resumed.append(self._packed_again(packet, result_range))
        elif not recent or recent[-1].start != packet.start:
            recent.append(replace(packet, items=range(len(packet.items)), sent=None, watches={}))
            while recent and sum(each.size for each in recent) > PACKET_BYTES:
                recent.popleft()

    def _packed_again(self, earlier: Packet, result_range: ResultRange) -> Packet:
        """Pack a range's items for this run, since their first pickle refers to an earlier run's shared data.

        The packet has no parcel if they must not run again, or cannot be sent.
        """
        start, stop, shared = result_range.start, result_range.stop, self._run.shared
        packet = Packet(start=start, block=earlier.block, shared=shared, items=range(start, stop))
        if self._may_repeat_resumed and not result_range.failure:
            with suppress(ParallelError):
                packet.add(shared.pack_items(earlier.sent[start - earlier.start : stop - earlier.start], {}))
        return packet

    def last_resumed(self, limit: int) -> int:
        """Return the last iteration up to `limit` that had finished before a resume, or -1 if there is none."""
        return max((min(limit, each.stop - 1) for each in self._resumed if each.start <= limit), default=-1)

    def _packet_of(self, index: int) -> Packet | None:
        """Return the packet that holds this item, or None if it has been freed."""
        held = [*self._resumed, *self._recent, *self._run.ledger.packets]
        return next((each for each in held if each.start <= index < each.stop), None)

    def at_step(self, index: int, steps: int, names: set[str], is_kept: bool) -> dict[str, Final]:
        """Fetch what iteration `index` had assigned to `names` at its step that has raised, and rewind its draws."""
        chain, packet = self._run.traces.chain, self._packet_of(index)
        knows_draws = not is_kept and self.last_resumed(index) != index
        states = chain.states_before(index) if chain else {}
        found = self._ask(packet, index, names, steps, states, knows_draws) if packet and (names or states) else {}
        if chain and STATES in found:
            chain.rewind(found[STATES].value)
        return {name: each for name, each in found.items() if name != STATES}

    def at_end(self, index: int, names: set[str], of_store: Packet | None = None) -> dict[str, Final]:
        """Fetch the values that the applied iteration `index` left in `names`. `of_store` is a kept item's packet.

        Later iterations have run since. So this is done only if they cannot have changed what the iteration reads.
        """
        run = self._run
        packet = of_store if of_store and of_store.shared is run.shared else self._packet_of(index)
        is_independent = of_store or self.last_resumed(index) == index or not run.traces.has_seen_effects
        if not packet or not is_independent or run.traces.originals:
            return {}
        return self._ask(packet, index, names, steps=None, states={}, knows_draws=False)

    def _ask(
        self, packet: Packet, index: int, names: set[str], steps: int | None, states: dict[Key, Any], knows_draws: bool
    ) -> dict[str, Final]:
        """Send a worker a `Rerun`, and return the variables' values, or nothing if that is unsafe or fails.

        A variable that has not been assigned gets `Mark.UNSET`, with the first item that is known not to assign it.
        """
        run, items = self._run, range(index - (index - packet.start) % packet.block, index + 1)
        if not packet.parcels or mapped.has_file_backed_array([*run.shared.objects, *packet.objects]):
            return {}
        if not (self._is_harmless and (worker := run.worker_to_repeat(may_be_spoilt=steps is not None))):
            return {}
        memory, first = bytearray(packet.segment.map() or b""), index if steps else items.start
        rerun = Rerun(packet.parcels, memory, packet.start, items, names, steps, states, knows_draws)
        for (parcel, troubles), answer_memory in finals.ask(run, {worker: rerun}).values():
            with suppress(Exception):
                values = packet.open(parcel, answer_memory)[0].items()
                found = {name: Final(first if value is Mark.UNSET else index, value) for name, value in values}
                return found | {name: Final(index, trouble=why) for name, why in troubles.items()}
        return {}
