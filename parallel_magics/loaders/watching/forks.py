"""Gives a `Page` to each worker that torch forks, so that the monitor can see its state and its stack."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from parallel_magics import system
from parallel_magics.loaders.adapters import torch_
from parallel_magics.pool import pages
from parallel_magics.telemetry.numbers import new_number
from parallel_magics.telemetry.page import Page

_starting = threading.local()


@contextmanager
def giving_pages(given: dict[str, Page]) -> Iterator[None]:
    """Within this context, give each process that this thread forks a new page, and add it to `given`."""
    _starting.given = given
    try:
        yield
    finally:
        _starting.given = _starting.page = None


def take_back(given: dict[str, Page], owner: int) -> None:
    """Close and remove the pages once torch's iterator is freed, but only in the process that created them."""
    while given and os.getpid() == owner:
        name, page = given.popitem()
        page.close()
        pages.remove_page(name)


def _before_fork() -> None:
    """Create the page for the child, if this thread is inside `giving_pages`."""
    _starting.page = None
    if (given := getattr(_starting, "given", None)) is not None:
        with suppress(OSError):
            name = str(new_number())
            _starting.page = given[name] = pages.new_page(name)


def _in_child() -> None:
    """In a newly forked worker, start recording progress on its page, if it was given one."""
    page: Page | None = getattr(_starting, "page", None)
    _starting.given = _starting.page = None
    if page is None:
        return

    running = page.lanes[0].cells  # not `claim`, whose lock may have been held at the time of the fork

    def wrap(fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wrap torch's function that fetches a batch, so that the page shows when the worker is busy."""

        def watched(keys: Any) -> Any:
            running[0] = page.done
            page.activate(0)
            try:
                batch = fetch(keys)
                page.count(1)
                return batch
            finally:
                page.activate(None)

        page.activate(None)
        return watched

    with suppress(Exception):  # a failure to monitor must not break the worker
        torch_.around_stock_fetches(wrap)
        page.stacks.answer_signals(None)
        running[0] = 0
        page.activate(0)
        page.announce()


system.processes.on_fork(_in_child, before=_before_fork)
