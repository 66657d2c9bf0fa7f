"""Creates each worker's `Page`: a file on the status board if this process has one, else anonymous memory."""

from contextlib import suppress

from parallel_magics import system
from parallel_magics.telemetry.board import Board
from parallel_magics.telemetry.page import Page

board: Board | None = None


def new_page(name: str) -> Page:
    if board:
        with suppress(OSError):  # a full disk should cost only the monitor's figures, not fail the job
            return board.open_page(name, create=True)
    return Page(system.files.nameless())


def remove_page(name: str) -> None:
    """Delete the page's file once its process has ended, so that the board does not fill up with them."""
    if board:
        board.remove_page(name)
