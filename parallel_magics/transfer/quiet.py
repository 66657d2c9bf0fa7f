"""Silences prints, logging and warnings, for code that runs a second time and would repeat them."""

import contextlib
import io
import logging
from collections.abc import Iterator

from parallel_magics.transfer.adapters import cpython


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Discard the prints, log messages and warnings of the whole process while the block runs."""
    disabled, nowhere = logging.root.manager.disable, io.StringIO()
    logging.disable()
    try:
        with (
            contextlib.redirect_stdout(nowhere),
            contextlib.redirect_stderr(nowhere),
            cpython.ignoring_warnings(),
        ):
            yield
    finally:
        logging.disable(disabled)
