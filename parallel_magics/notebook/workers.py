"""The commands of `%workers`."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import suppress

import psutil
from IPython.core.error import UsageError

from parallel_magics.errors import describe_item
from parallel_magics.jobs import pools
from parallel_magics.jobs.failures import describe_stack
from parallel_magics.jobs.reporting import status
from parallel_magics.jobs.reporting.publisher import publisher
from parallel_magics.notebook import arguments
from parallel_magics.options import FLAGS, Options, suggest
from parallel_magics.pool import gpus
from parallel_magics.pool.engine import engines
from parallel_magics.pool.members import Member
from parallel_magics.telemetry.gauges import Gauge
from parallel_magics.telemetry.lanes import UNCLAIMED, Lane, Stage
from parallel_magics.telemetry.text import duration, size

_COMMANDS = ["status", "start", "stop", "restart", "stacks"]
_MOST_CALLS = 5  # the most calls shown for a job in threads, oldest first
_NONE = "No workers are running. They start with the next job."


def command(line: str) -> str:
    """Carry out a `%workers` command, and return the text to print."""
    word, _, rest = " ".join(line.partition("#")[0].split()).partition(" ")
    name = word.lower() or "status"
    if name not in _COMMANDS:
        raise UsageError(f"%workers has no command {word}.{suggest(word, _COMMANDS)}")
    if rest and name not in ("start", "restart"):
        raise UsageError(f"%workers {name} takes no options, but was given {rest}")
    if name == "stacks":
        return _stacks()
    given = arguments.parse(f"%workers {name}", rest, {key: FLAGS[key] for key in ("workers", "gpus", "threads")})
    from parallel_magics.loaders.running.workers import loader_workers

    pool = pools.pool
    if name == "restart":
        count = None if "gpus" in given else len(pool.choose(Options()).engine.workers) or None
        given = {"workers": count, "gpus": pool.defaults.gpus, "threads": pool.defaults.threads} | given
        gpus.resolve(given["gpus"])  # check first, so that a mistake does not cost the workers their state
    if name in ("stop", "restart"):
        pool.stop()
        loader_workers.dismiss_idle()
    if name in ("start", "restart"):
        pool.start(Options(**given))
    rows = [row for engine in pool.engines for row in engine.survey(_row)]
    return (
        "\n".join([f"{'worker':>6} {'pid':>8}  {'state':<8} {'items done':>11} {'memory':>9}", *rows])
        if rows
        else _NONE
    )


def _state(worker: Member, lane: Lane | None) -> str:
    if worker.ready and not lane:
        return "idle"
    if lane and lane.stage is Stage.PAUSED:
        return "paused"
    return "stalled" if worker.stalled else "busy" if worker.ready else "starting"


def _row(worker: Member, lane: Lane | None) -> str:
    row = f"{worker.index:>6} {worker.pid or '-':>8}  {_state(worker, lane):<8} {worker.done:>11,} {_memory(worker):>9}"
    return f"{row}  GPU {worker.gpu.number}" if worker.gpu else row


def _stacks() -> str:
    """Return the stacks of all pool workers, loader workers and calls in threads.

    The workers of a `pm.Pool` or `pm.Executor` are included, since those are the ones that run between cells.
    """
    found = []
    for engine in sorted(engines(), key=lambda engine: engine not in pools.pool.engines):
        whose = "" if engine in pools.pool.engines else " of a pool of your own"
        found += engine.survey(functools.partial(_stack, whose))
    found += _of_loaders()
    for job in list(status.running.values()):
        for call in itertools.islice(job.run.flights(stalled=False) if job.run else (), _MOST_CALLS):
            title = f"{job.consumer.label}: {describe_item(call.index, call.item)}, for {duration(call.seconds)}"
            found.append("\n".join([title, *describe_stack(call.frames, most=30)]))
    return "\n".join(found) or _NONE


def _of_loaders() -> Iterator[str]:
    """Yield the title and stack of each living loader worker."""
    snapshot, pages = publisher.snapshot(thorough=False), publisher.post_loaders().pages
    names = {loader["id"]: loader["name"] for loader in snapshot["loaders"]}
    for row in (each for each in snapshot["workers"] if each["role"] == "loader" and each["state"] != "dead"):
        page = pages.get(row["id"])
        frames = page.stacks.now(page.pid, row["item_index"]) if page and page.active else []
        title = (
            f"Worker {row['index']} of {names.get(row['loader'], 'a loader')}, pid {row['pid'] or '-'}: {row['state']}"
        )
        yield "\n".join([f"{title}, on {row['item']}" if row["item"] else title, *describe_stack(frames, most=30)])


def _stack(whose: str, worker: Member, lane: Lane | None) -> str:
    """Return a pool worker's title and stack. `whose` is a phrase that names its pool."""
    item = lane.running if lane else UNCLAIMED
    whose = f" on {worker.host}" if worker.host else whose
    title = f"Worker {worker.index}{whose}, pid {worker.pid or '-'}: {_state(worker, lane)}"
    frames = worker.stack(item) if lane or not worker.ready else []
    return "\n".join([title if item == UNCLAIMED else f"{title}, on item {item}", *describe_stack(frames, most=30)])


def _memory(worker: Member) -> str:
    """Return a local worker's memory use as text, or a dash if that cannot be read."""
    with suppress(psutil.Error):
        if worker.pid and not worker.host:
            (gauge := Gauge(worker.pid)).read()
            gauge.read_shares()
            return size(gauge.memory or 0)
    return "-"
