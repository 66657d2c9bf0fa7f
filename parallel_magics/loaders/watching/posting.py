"""Builds the board's entries for loaders and their workers."""

import sys
from typing import Any

from parallel_magics.jobs.reporting.publisher import Posting, publisher
from parallel_magics.loaders.adapters import torch_
from parallel_magics.loaders.watching.meters import Meter, now
from parallel_magics.loaders.watching.watch import watcher
from parallel_magics.pool.context import recorder
from parallel_magics.telemetry import stacks, stalls
from parallel_magics.telemetry.page import Page

_WORKERS = "parallel_magics.loaders.running.workers"  # it is imported once `pm.loader` is used


def _describe(meter: Meter, posting: Posting) -> None:
    """Add one loader to `posting`, with its queue and any workers that torch has started for it."""
    entry, tally = meter.entry(), meter.current
    # Skip a throwaway loader, such as that of a single `predict`.
    if not (meter.variable or entry["running"] or meter.batches > 1):
        return
    posting.loaders.append(entry)
    if tally and not tally.workers and (asked := tally.asked) is not None and (asker := tally.asker):
        frames = stacks.of_thread(asker) if now() - asked > stalls.LEAST_SECONDS / 2 else []
        entry["wait"] = {"thread": asker.native_id, "since": asked, "frames": frames}
    if not (tally and tally.iterator and (iterator := tally.iterator()) is not None):
        return
    epochs = vars(iterator).get("epochs") if tally.ours else None
    if not (queue := epochs.queue() if epochs else torch_.stock_queue(iterator)):
        return
    names = [str(worker.process.serial) for worker in epochs.workers] if epochs else list(tally.pages)
    if not epochs:
        pages: dict[str, Page] = dict(tally.pages) if len(names) == len(queue.pids) else {}
        names = names if pages else [f"p{pid}" for pid in queue.pids]  # spawned workers have no page
        posting.pages.update(pages)
        common = {"role": "loader", "loader": entry["id"], "ready": True, "stalled": None, "ended": None}
        for worker_id, (name, pid) in enumerate(zip(names, queue.pids, strict=True)):
            waited_for = worker_id in queue.owing and tally.asked is not None
            if pid:
                posting.workers.append(common | {"id": name, "index": worker_id, "pid": pid, "busy": waited_for})
    if entry["running"]:
        entry |= {"ready": queue.ready, "capacity": queue.capacity}
        if tally.asked is not None and queue.blocker is not None and queue.blocker < len(names):
            entry["blocker"] = names[queue.blocker]


def _post() -> Posting:
    """Return the entries and pages of all loaders and their workers."""
    posting = Posting(loaders=[], workers=[], pages={})
    loader_workers: Any = getattr(sys.modules.get(_WORKERS), "loader_workers", None)
    if loader_workers and loader_workers.workers:
        loader_workers.reactor.pump(0)
        for worker in list(loader_workers.workers):
            posting.workers.append(worker.entry())
            posting.pages[str(worker.process.serial)] = worker.page
    for meter in watcher.meters if watcher.on else ():
        watcher.safely(_describe, meter, posting)
    posting.loaders.sort(key=lambda entry: (not entry["running"], int(entry["id"])))
    return posting


def start() -> None:
    """Make the monitor show loaders, and make workers watch theirs whenever the kernel does."""
    publisher.post_loaders, watcher.on_epoch = _post, publisher.ring
    recorder.watches_loaders = lambda: watcher.on
