"""The commands of `%loaders`."""

import textwrap
from typing import Any

from IPython.core.error import UsageError

from parallel_magics.jobs.reporting.publisher import publisher
from parallel_magics.loaders.watching.watch import watcher
from parallel_magics.options import suggest
from parallel_magics.telemetry.text import rate

_COMMANDS = ["report", "on", "off"]
_OFF = "Loaders are not watched. `%loaders on` starts again."


def command(line: str) -> str:
    """Carry out a `%loaders` command, and return the text to print."""
    word = " ".join(line.partition("#")[0].split())
    name = word.lower() or "report"
    if name not in _COMMANDS:
        raise UsageError(f"%loaders has no command {word}.{suggest(word, _COMMANDS)}")
    if name == "on":
        watcher.start()
        return "Loaders are watched, from their next epoch."
    if name == "off":
        watcher.stop()
        publisher.ring()
    if not watcher.on:
        return _OFF
    return "\n\n".join(map(_report, publisher.snapshot()["loaders"])) or "No torch or fastai loader has run yet."


def figures(loader: dict[str, Any]) -> list[str]:
    """Return short phrases for a loader's counts, speed, queue and workers."""
    workers = loader["workers"]
    parts = [f"{loader['samples']:,} samples in {loader['batches']:,} batches"]
    parts += [f"{rate(loader['samples_per_s'])} samples a second"] if loader["samples_per_s"] else []
    parts += [f"{loader['ready']} of {loader['capacity']} batches ready"] if loader["ready"] is not None else []
    return [*parts, f"{workers or 'no'} worker{'s' * (workers != 1)}{' of pm.loader' * loader['ours']}"]


def step(loader: dict[str, Any]) -> list[str]:
    """Return a line that says where a training step's time goes, or no line if the loader feeds no training."""
    shares = ", ".join(f"{name} {share:.0%}" for name, share in (loader["step"] or {}).items())
    return [f"A step: {shares}."] if shares else []


def _report(loader: dict[str, Any]) -> str:
    lines = [", ".join(figures(loader)), *step(loader), *textwrap.wrap(loader["advice"] or "", 100), *loader["stack"]]
    without = "failed" if loader["error"] else "too few batches for a verdict"
    title = f"{loader['name']} ({loader['kind']}): {loader['verdict'] or without}"
    return "\n  ".join([title, *lines])
