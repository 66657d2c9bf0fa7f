"""The status board: a folder beside a kernel's connection file, which only its user can read.

state.json    the kernel's jobs and workers
cells.jsonl   the cells' source, by which a stack names its lines
display-ID    the latest version of an output that is replaced again and again
kernel, 1, 2  each process's page
control       a mailbox for the server's requests
"""

import json
import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from parallel_magics import system
from parallel_magics.telemetry.page import Page

KERNEL = "kernel"  # the kernel's id in the list of workers
FORMAT = 2  # the server may run another release than the kernel


def _prefix(connection_file: str) -> str:
    """Return how the names of a kernel's boards begin, by which the server finds them from its connection file."""
    return f"parallel-magics-{Path(connection_file).stem}-"


class Board:
    """The folder through which a kernel shows its state to the server, and takes its requests."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def create(cls, connection_file: str) -> "Board":
        """Create a kernel's board. Its name has a random suffix, since a kernel keeps its id across restarts."""
        folder = tempfile.mkdtemp(prefix=_prefix(connection_file), dir=Path(connection_file).absolute().parent)
        system.processes.remove_after_exit(folder)
        return cls(Path(folder))

    @classmethod
    def all_of(cls, connection_file: str) -> list["Board"]:
        """Return this user's boards for a connection file, which may include those left by earlier kernels."""
        with os.scandir(Path(connection_file).absolute().parent) as entries:
            named = [each for each in entries if each.name.startswith(_prefix(connection_file))]
        return [cls(Path(each)) for each in named if _is_own_folder(each)]

    def open_page(self, name: str, create: bool = False) -> Page:
        """Open the page of the process with this id, or with `create` make a new one."""
        flags = os.O_RDWR | (os.O_CREAT | os.O_EXCL if create else 0)
        return Page(system.files.open_private(str(self.folder / name), flags))

    def remove_page(self, name: str) -> None:
        with suppress(OSError):
            (self.folder / name).unlink()

    def write_state(self, state: dict[str, Any]) -> None:
        self._write("state.json", state)

    def _write(self, name: str, content: dict[str, Any]) -> None:
        """Replace a file atomically, so that no reader sees half of it."""
        with open(self.folder / f"new-{threading.get_ident()}", "w", opener=system.files.open_private) as file:
            file.write(json.dumps(content))
        os.replace(file.name, self.folder / name)

    def write_display(self, key: str, display: dict[str, Any]) -> None:
        """Save the latest version of an output that is updated in place, such as a progress bar, for `displays`."""
        self._write(f"display-{key}", display)

    def remove_display(self, key: str) -> None:
        (self.folder / f"display-{key}").unlink(missing_ok=True)

    def displays(self) -> list[dict[str, Any]]:
        """Return the latest version of each output that `write_display` has saved.

        The server hands them to a browser page that was reloaded or closed, and so has missed their updates.
        """
        found = []
        for path in self.folder.glob("display-*"):
            with suppress(OSError):  # it has been removed meanwhile
                found.append(json.loads(path.read_bytes()))
        return found

    def read_state(self) -> dict[str, Any]:
        """Return the kernel's state, or an empty dict if it is unreadable or in another format."""
        with suppress(OSError, ValueError):
            if (state := json.loads((self.folder / "state.json").read_bytes())).get("format") == FORMAT:
                return dict(state)
        return {}

    def add_cell(self, file: str, name: str, source: str) -> None:
        """Save a cell's name and source, so that an `Observer` in any process can describe the frames of its code."""
        with open(self.folder / "cells.jsonl", "a", opener=system.files.open_private) as cells:
            cells.write(f"{json.dumps([file, name, source])}\n")

    def cells(self) -> dict[str, tuple[str, str]]:
        """Return each cell's name and source, by the file name of its code."""
        found = {}
        with suppress(OSError, ValueError), open(self.folder / "cells.jsonl") as cells:
            for file, name, source in map(json.loads, cells):
                found[file] = name, source
        return found

    def create_mailbox(self) -> system.files.Mailbox:
        return system.files.Mailbox(self.folder / "control")

    def request(self, *words: object) -> None:
        """Send a request to the kernel through its mailbox."""
        system.files.post(self.folder / "control", f"{json.dumps(words, separators=(',', ':'))}\n".encode())


def _is_own_folder(entry: os.DirEntry[str]) -> bool:
    """Return whether this is a real folder of the user's own, so that a board which another has planted is ignored."""
    try:
        return entry.is_dir(follow_symlinks=False) and system.files.is_own(entry.stat(follow_symlinks=False))
    except OSError:
        return False
