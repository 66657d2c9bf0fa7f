"""Measures the memory that `per_worker` state holds in each worker."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from parallel_magics.memory.census import Census
from parallel_magics.memory.report import Row, rows_of
from parallel_magics.transfer.tokens import Token
from parallel_magics.worker import resident
from parallel_magics.worker.commands import Services
from parallel_magics.worker.messages import Reply

_RELEASE = "%workers restart"
_ANSWER_SECONDS = 3.0


def roots(names: dict[Token, str]) -> Iterator[tuple[str, str, Any]]:
    """Return the `per_worker` values built in this process, as roots for a `Census`."""
    return ((f"{names.get(token, 'per_worker(...)')}()", "", made.value) for token, made in resident.built.items())


class Count(NamedTuple):
    """The command that makes a worker measure its `per_worker` state and reply with the rows."""

    names: dict[Token, str]

    def run(self, services: Services, _: object) -> None:
        census = Census()
        census.add(roots(self.names))
        census.add_graphs()
        services.channel.send(Reply([row._replace(cure=_RELEASE) for row in rows_of(census.holders)]))


def ask(names: dict[Token, str]) -> Iterator[tuple[str, list[Row] | None]]:
    """Yield a title and the rows for each worker that has `per_worker` state. The rows are None if it is busy."""
    from parallel_magics.pool.engine import engines

    contacts = [(engine.contact(each), engine) for engine in engines() for each in list(engine.workers.values())]
    for contact, engine in contacts:
        if (worker := contact.worker).resident:
            reply = None
            if worker.index not in engine.scheduler.running():
                worker.replies.clear()
                contact.send(Count(names))
                reply = contact.receive(_ANSWER_SECONDS)
            title = f"Worker {worker.index}{f' on {worker.host}' if worker.host else ''}"
            pools = sorted({each.number for other, each in contacts if other.worker.resident})
            title += f" of pool {pools.index(engine.number) + 1}" * (len(pools) > 1)
            yield title, reply.content if isinstance(reply, Reply) else None
