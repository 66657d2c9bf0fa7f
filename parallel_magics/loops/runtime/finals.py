"""Gives a loop's temporaries their last values, which only the workers have."""

import sys
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from parallel_magics.backends.processes.run import PoolRun
from parallel_magics.errors import headline
from parallel_magics.loops.worker.history import Candidate, Mark
from parallel_magics.pool.members import Member

_FORGOTTEN = "no worker still has its last value."


def bind(namespace: MutableMapping[str, Any], name: str, value: object) -> None:
    if value is Mark.GONE:
        namespace.pop(name, None)
    elif type(value) is not Mark:
        namespace[name] = value


class Final(NamedTuple):
    """A temporary's last value, up to some iteration."""

    item: int
    value: Any = None
    trouble: str | None = None


class Stored(NamedTuple):
    """Stands for a temporary's value until the loop ends: the store may have that, if it was the last."""

    load: Callable[[], Sequence[Any]]


def _ask(run: PoolRun, questions: dict[Member, Any]) -> dict[Member, tuple[Any, memoryview | None]]:
    replies = run.ask(questions).items()
    return {worker: (each.message.answer, each.memory) for worker, each in replies if each.message.answer is not None}


def collect(run: PoolRun, limits: dict[str, int]) -> dict[str, Final]:
    """`limits` has, for each temporary, the last iteration that counts."""
    answers = _ask(run, dict.fromkeys(run.workers, (False, limits))) if limits else {}
    lost = [last for worker, last in run.workers.items() if worker not in answers]
    found: dict[str, Final] = {}
    wanted: dict[Member, dict[str, int]] = {}
    for name, limit in limits.items():
        candidates: dict[Member, Candidate] = {worker: answer[name] for worker, (answer, _) in answers.items()}
        best = max(candidates, key=lambda worker: candidates[worker].item, default=None)
        item, _, value = candidates[best] if best else (-1, -1, [])
        doubts = [*(each.doubt for each in candidates.values()), *(min(last, limit) for last in lost)]
        if item < (doubt := max(doubts, default=-1)):
            found[name] = Final(doubt, trouble=_FORGOTTEN)
        elif best and not value:
            wanted.setdefault(best, {})[name] = limit
            found[name] = Final(item, trouble="its worker gave no answer.")
        elif item >= 0:
            found[name] = Final(item, value[0])
    for worker, ((parcel, troubles), memory) in _ask(run, {each: (True, wanted[each]) for each in wanted}).items():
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
    """What that iteration had assigned when it failed."""
    found = {}
    for (parcel, troubles), memory in _ask(
        run, {run.failed_in[index]: index} if index in run.failed_in else {}
    ).values():
        with suppress(Exception):
            found = {name: Final(index, value) for name, value in run.shared.open(parcel, memory).items()}
        found |= {name: Final(index, trouble=why) for name, why in troubles.items()}
    return found


def cut_short(limits: dict[str, int]) -> dict[str, Final]:
    """For when there was no time to collect them: a variable must not keep a value from before the loop."""
    return {name: Final(limit, trouble="the interrupt came before its last value.") for name, limit in limits.items()}


def with_earlier(found: dict[str, Final], earlier: dict[str, Final], limits: dict[str, int]) -> dict[str, Final]:
    """`earlier` is from iterations that had finished before a resume, and had not been applied."""
    found = dict(found)
    for name in earlier.keys() & limits.keys():
        if (found[name].item if name in found else -1) < min(earlier[name].item, limits[name]):
            found[name] = (
                earlier[name]
                if earlier[name].item <= limits[name]
                else Final(item=limits[name], value=None, trouble=_FORGOTTEN)
            )
    return found


def of_store(namespace: MutableMapping[str, Any], names: Iterable[str]) -> dict[str, Final]:
    found = {}
    for name in names:
        if type(stored := namespace.get(name)) is Stored:
            found[name] = Final(0, trouble="its last value is from a kept iteration, and was not kept with it.")
            with suppress(Exception):
                found[name] = Final(0, stored.load()[0])
    return found


def apply(namespace: MutableMapping[str, Any], found: dict[str, Final]) -> None:
    for name, final in found.items():
        bind(namespace, name, Mark.GONE if final.trouble else final.value)
        if final.trouble:
            print(f"`{name}` is unbound after the loop: {final.trouble}", file=sys.stderr)
