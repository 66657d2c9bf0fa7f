"""Watches the loaders that run inside a worker, as in a sweep or a rank. Their figures go on the worker's page."""

from typing import Any

from parallel_magics.loaders.watching.watch import watcher
from parallel_magics.worker import reports

_SHOWN = ("name", "samples", "samples_per_s", "wait_share", "verdict", "step")


def _running_loaders() -> list[dict[str, Any]]:
    """Return the figures of at most two loaders that are in an epoch, for the monitor to show with this worker."""
    meters = [meter for meter in watcher.meters if meter.current and meter.current.running][:2]
    return [{key: entry[key] for key in _SHOWN} for entry in (meter.entry() for meter in meters)]


def start() -> None:
    """Start watching this worker's loaders, and include their figures in what it reports."""
    reports.describe_loaders = _running_loaders
    watcher.start()
