"""Captures what each call prints or displays, so that it can be shown in the order of the items."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from parallel_magics.backends.threads import calls
from parallel_magics.jobs.reporting.output import shell
from parallel_magics.patches import Patches


class _Diverted:
    """A replacement for one output method, such as `sys.stdout.write`, that gives the output to the current call.

    Only the method is replaced, since log handlers hold the stream itself.
    """

    def __init__(self, owner: Any, name: str, kind: str, content: Callable[..., Any]) -> None:
        self.owner, self._kind, self._content = owner, kind, content
        self._usual, self._patches = getattr(owner, name), Patches()
        self.users: set[object] = set()
        self._patches.set(vars(owner), name, self)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        call = calls.current.get()
        if call is None or call.outcome is not calls.AttemptState.PENDING:
            return self._usual(*arguments, **keywords)
        call.emit(self._kind, content := self._content(*arguments, **keywords))
        return len(content) if type(content) is str else None

    def leave(self, user: object) -> None:
        """Note that a run no longer needs this replacement, and restore the original method after the last."""
        self.users.discard(user)
        if not self.users:
            self._patches.undo()


def _text(text: str) -> str:
    """Return the event's content for a call of `write`."""
    return str.__str__(text)  # raises TypeError for anything but a string


def _display(data: Any, metadata: Any = None, **options: Any) -> object:
    """Return the event's content for a call of IPython's `publish`."""
    return data, metadata, options


class Routing:
    """Diverts the output of calls for one run."""

    def __init__(self) -> None:
        self._diverted: list[_Diverted] = []

    def renew(self) -> None:
        """Patch the current output streams, unless that is done already.

        An `imap` can outlast its cell, and each cell may have a different `sys.stdout`.
        """
        if any(vars(each.owner).get("write") is each and each.owner is sys.stdout for each in self._diverted):
            return
        self.close()
        ways: list[tuple[Any, str, str, Callable[..., Any]]] = [
            (sys.stdout, "write", "stdout", _text),
            (sys.stderr, "write", "stderr", _text),
        ]
        if publisher := getattr(shell(), "display_pub", None):
            ways += (publisher, "publish", "display", _display), (publisher, "clear_output", "clear", _wait)
        for owner, name, kind, content in ways:
            with suppress(TypeError, AttributeError):  # the stream is missing, or cannot be patched
                found = vars(owner).get(name)
                self._diverted.append(found if type(found) is _Diverted else _Diverted(owner, name, kind, content))
                self._diverted[-1].users.add(self)

    def close(self) -> None:
        while self._diverted:
            self._diverted.pop().leave(self)


def _wait(wait: bool = False) -> bool:
    """Return the event's content for a call of IPython's `clear_output`."""
    return wait
