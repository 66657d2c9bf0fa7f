"""What `%load_ext parallel_magics` adds to IPython, and `%unload_ext` takes away again."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from parallel_magics import patches
from parallel_magics.backends import hooks
from parallel_magics.jobs import debugging, pools
from parallel_magics.jobs.reporting.publisher import publisher
from parallel_magics.loaders.watching import posting
from parallel_magics.loaders.watching.watch import watcher
from parallel_magics.notebook import cells, monitor, placement, report, switch, waiting
from parallel_magics.notebook.magics import ParallelMagics
from parallel_magics.notebook.preloading import Preloader
from parallel_magics.transfer import generators
from parallel_magics.transfer.adapters import ipython_
from parallel_magics.worker import resident


def load(shell: Any) -> None:
    """Register the magics and the hooks around each cell, and start reporting to the monitor."""
    changes, preloader = patches.Patches(), Preloader(shell.user_global_ns)
    hooks.install()
    generators.watch_seeding()
    ipython_.show_notes(shell)
    publisher.start()
    preloader.start()
    watcher.start()
    posting.start()
    for listener in (watcher, preloader):
        for event, callback in (("pre_run_cell", listener.before_cell), ("post_run_cell", listener.after_cell)):
            shell.events.register(event, callback)
            changes.on_undo(_unregister, shell, event, callback)
    shell.events.register("pre_run_cell", resident.begin_period)
    changes.on_undo(_unregister, shell, "pre_run_cell", resident.begin_period)
    changes.on_undo(preloader.cancel)
    shell.register_magics(ParallelMagics)
    changes.on_undo(ipython_.remove_magics, shell, __name__.partition(".")[0])
    placement.install(shell, changes)
    cells.install(shell, changes)
    changes.set(publisher, "describe_notebook", lambda: {"is_on": bool(switch.options), "cells": report.entries()})
    changes.set(publisher, "turn_switch", switch.turn)
    debugging.install(shell)


def unload() -> None:
    """Undo every patch, and end the default workers and our threads."""
    if background := waiting.order():
        background.cancel_all()
    if dedicated := sys.modules.get("parallel_magics.dedicated.processes"):
        dedicated.processes.stop()
    monitor.close()
    switch.turn(is_on=False)
    report.clear()
    patches.undo_all()
    pools.pool.stop()
    if running := sys.modules.get("parallel_magics.loaders.running.workers"):
        running.loader_workers.dismiss_idle()
    publisher.stop()


def _unregister(shell: Any, event: str, callback: Callable[..., object]) -> None:
    with suppress(ValueError):  # the user has removed it
        shell.events.unregister(event, callback)
