"""Gives a loop's temporaries their last values, which only the workers have."""

import sys
from typing import Any

from parallel_magics.loops.history import Candidate, Mark
from parallel_magics.pool.job import Job
from parallel_magics.pool.processes import WorkerProcess
from parallel_magics.worker.messages import Finished


def bind(namespace: dict[str, Any], name: str, value: object) -> None:
    if value is Mark.GONE:
        namespace.pop(name, None)
    elif type(value) is not Mark:
        namespace[name] = value


def _unbind(namespace: dict[str, Any], name: str, why: str) -> None:
    namespace.pop(name, None)
    print(f"`{name}` is unbound after the loop: {why}", file=sys.stderr)


def _ask(job: Job, questions: dict[WorkerProcess, Any]) -> dict[WorkerProcess, tuple[Any, memoryview | None]]:
    replies = job.ask(questions).items()
    return {
        worker: (reply.message.answer, reply.memory)
        for worker, reply in replies
        if isinstance(reply.message, Finished) and reply.message.answer is not None
    }


def fetch(job: Job, limits: dict[str, int]) -> None:
    """`limits` has, for each temporary, the last iteration that counts."""
    namespace = job.shared.namespace
    answers = _ask(job, dict.fromkeys(job.workers, (False, limits)))
    lost = [last for worker, last in job.workers.items() if worker not in answers]
    wanted: dict[WorkerProcess, dict[str, int]] = {}
    for name, limit in limits.items():
        candidates: dict[WorkerProcess, Candidate] = {worker: answer[name] for worker, (answer, _) in answers.items()}
        best = max(candidates, key=lambda worker: candidates[worker].item, default=None)
        item, _, value = candidates[best] if best else (-1, -1, [])
        if item < max(
            [*(each.doubt for each in candidates.values()), *(min(last, limit) for last in lost)], default=-1
        ):
            _unbind(namespace, name, "the loop stopped early, and no worker still has its last value.")
        elif best and not value:
            wanted.setdefault(best, {})[name] = limit
        elif item >= 0:
            bind(namespace, name, value[0])
    answers = _ask(job, {worker: (True, names) for worker, names in wanted.items()})
    for worker, names in wanted.items():
        values, troubles = {}, dict.fromkeys(names, "its worker has died.")
        if worker in answers:
            (parcel, troubles), memory = answers[worker]
            try:
                values = job.open(parcel, memory)[0]
            except Exception as error:
                troubles = dict.fromkeys(names, f"the kernel cannot rebuild it ({error!r}).")
        namespace.update(values)
        for name, why in troubles.items():
            _unbind(namespace, name, why)
