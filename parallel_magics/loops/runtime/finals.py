"""Gives a loop's temporaries their last values, which only the workers have.

A temporary is a variable that iterations assign for their own use. Python leaves it bound after the loop.
"""

import sys
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from parallel_magics.backends.processes.run import PoolRun
from parallel_magics.errors import headline
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.loops.worker.history import LastValue, Mark
from parallel_magics.pool.members import Member

FORGOTTEN = "no worker still has its last value."


def bind(namespace: MutableMapping[str, Any], name: str, value: object) -> None:
    """Assign a variable, or delete it if the value is `Mark.GONE`. Any other `Mark` leaves it unchanged."""
    if value is Mark.GONE:
        namespace.pop(name, None)
    elif type(value) is not Mark:
        namespace[name] = value


class Final(NamedTuple):
    """A temporary's last value and the item that assigned it, or in `trouble` the reason why it is unavailable."""

    item: int
    value: Any = None
    trouble: str | None = None


class Stored(NamedTuple):
    """A placeholder for a kept iteration's large temporary.

    It is replaced when the loop ends. The store has the value only if it was the temporary's last one.
    """

    load: Callable[[], Sequence[Any]] | None  # None if the store has no entry for it
    item: int
    packet: Packet  # holds the item, in case its iteration must run again

    def final(self) -> Final:
        """Load the value from the store."""
        with suppress(Exception):
            if self.load:
                return Final(self.item, self.load()[0])
        return Final(self.item, trouble="its last value is from a kept iteration, and was not kept with it.")


def ask(run: PoolRun, questions: dict[Member, Any]) -> dict[Member, tuple[Any, memoryview | None]]:
    """Send each worker its question, and return the answer and the shared memory of each one that answers."""
    replies = run.ask(questions).items()
    return {worker: (each.message.answer, each.memory) for worker, each in replies if each.message.answer is not None}


def collect(run: PoolRun, limits: dict[str, int]) -> dict[str, Final]:
    """Fetch each temporary's last value from the workers. `limits` gives the last iteration that counts for each."""
    answers = ask(run, dict.fromkeys(run.workers, (False, limits))) if limits else {}
    lost = [last for worker, last in run.workers.items() if worker not in answers]
    found: dict[str, Final] = {}
    wanted: dict[Member, dict[str, int]] = {}
    for name, limit in limits.items():
        candidates: dict[Member, LastValue] = {worker: answer[name] for worker, (answer, _) in answers.items()}
        best = max(candidates, key=lambda worker: candidates[worker].item, default=None)
        item, _, value = candidates[best] if best else (-1, -1, [])
        doubts = [*(each.doubt for each in candidates.values()), *(min(last, limit) for last in lost)]
        if item < (doubt := max(doubts, default=-1)):
            found[name] = Final(doubt, trouble=FORGOTTEN)
        elif best and not value:
            wanted.setdefault(best, {})[name] = limit
            found[name] = Final(item, trouble="its worker gave no answer.")
        elif item >= 0:
            found[name] = Final(item, value[0])
    for worker, ((parcel, troubles), memory) in ask(run, {each: (True, wanted[each]) for each in wanted}).items():
        try:
            values = run.shared.open(parcel, memory)
        except Exception as error:
            values, troubles = {}, dict.fromkeys(wanted[worker], f"the kernel cannot rebuild it ({headline(error)}).")
        found |= {
            name: Final(item=found[name].item, value=values.get(name), trouble=troubles.get(name))
            for name in wanted[worker]
        }
    return found


def of_failure(run: PoolRun, index: int) -> dict[str, Final]:
    """Fetch the variables that iteration `index` had assigned when it failed.

    The notebook gets them, so that the user can inspect them after the error, as in plain Python.
    """
    found = {}
    for (parcel, troubles), memory in ask(
        run, {run.failed_in[index]: index} if index in run.failed_in else {}
    ).values():
        with suppress(Exception):
            found = {name: Final(index, value) for name, value in run.shared.open(parcel, memory).items()}
        found |= {name: Final(index, trouble=why) for name, why in troubles.items()}
    return found


def cut_short(limits: dict[str, int]) -> dict[str, Final]:
    """Mark every temporary as unavailable, for when an interrupt leaves no time to collect them.

    A variable must not keep its value from before the loop.
    """
    return {name: Final(limit, trouble="the interrupt came before its last value.") for name, limit in limits.items()}


def with_earlier(
    found: dict[str, Final], waiting: dict[int, dict[str, Final]], limits: dict[str, int]
) -> dict[str, Final]:
    """Merge `found` with `waiting`, taking each temporary's latest value within its limit.

    `waiting` has the values as of some of the iterations that had finished before a resume, but had not been applied.
    """
    found = dict(found)
    for name, limit in limits.items() if waiting else ():
        earlier = waiting[min((item for item in waiting if item >= limit), default=max(waiting))].get(name)
        if earlier and (found[name].item if name in found else -1) < min(earlier.item, limit):
            found[name] = earlier if earlier.item <= limit else Final(limit, trouble=FORGOTTEN)
    return found


def apply(namespace: MutableMapping[str, Any], found: dict[str, Final]) -> None:
    """Bind the temporaries to their last values. Unbind any whose value is unavailable, and tell the user why."""
    for name, final in found.items():
        bind(namespace, name, Mark.GONE if final.trouble else final.value)
        if final.trouble:
            print(f"`{name}` is unbound after the loop: {final.trouble}", file=sys.stderr)
