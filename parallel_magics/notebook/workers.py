"""The commands of `%workers`."""

import psutil
from IPython.core.error import UsageError

from parallel_magics.notebook import arguments
from parallel_magics.options import FLAGS, Options, suggest
from parallel_magics.pool import default
from parallel_magics.pool.processes import WorkerProcess

_COMMANDS = ["status", "start", "stop", "restart"]


def command(line: str) -> str:
    word, _, rest = " ".join(line.partition("#")[0].split()).partition(" ")
    name = word.lower() or "status"
    if name not in _COMMANDS:
        raise UsageError(f"%workers has no command {word}.{suggest(word, _COMMANDS)}")
    if rest and name in ("status", "stop"):
        raise UsageError(f"%workers {name} takes no options, but was given {rest}")
    given = arguments.parse(f"%workers {name}", rest, {key: FLAGS[key] for key in ("workers", "threads")})
    pool = default.pool
    if name == "restart":
        given = {"workers": len(pool.engine.workers) or None, "threads": pool.defaults.threads} | given
    if name in ("stop", "restart"):
        pool.stop()
    if name in ("start", "restart"):
        pool.start(Options(**given))
    return _status()


def _status() -> str:
    engine = default.pool.engine
    engine.pump(0)
    if not engine.workers:
        return "No workers are running. They start with the next job."
    busy = engine.scheduler.running()
    rows = [f"{'worker':>6} {'pid':>8}  {'state':<8} {'items done':>11} {'memory':>9}"]
    for index, worker in sorted(engine.workers.items()):
        state = "starting" if not worker.pid else "busy" if index in busy else "idle"
        rows.append(f"{index:>6} {worker.pid or '-':>8}  {state:<8} {worker.done:>11,} {_memory(worker):>9}")
    return "\n".join(rows)


def _memory(worker: WorkerProcess) -> str:
    """Pages that processes share are counted once, where the system can tell."""
    try:
        figures = psutil.Process(worker.pid).memory_full_info() if worker.pid else None
    except psutil.Error:
        figures = None
    return f"{getattr(figures, 'pss', figures.rss) / 1e6:,.0f} MB" if figures else "-"
