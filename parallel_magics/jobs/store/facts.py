"""Records and checks the files and environment variables that a stored item has used."""

import os
from collections.abc import Collection, Iterable
from typing import Any

from parallel_magics.jobs.store.digests import digest
from parallel_magics.jobs.store.secrets import is_secret_variable
from parallel_magics.worker import accesses
from parallel_magics.worker.accesses import Use
from parallel_magics.worker.messages import OutputEvent, Trace

Fact = tuple[str, str, Any]  # a kind, a path or a name, and the state that it must still have
_WRITES = ("written", "replaced")
_OF_THE_SESSION = ("JPY_", "PYTEST_", "SSH_", "TERM")  # libraries read these, and they differ in each kernel


def _variable(name: str) -> bytes | None:
    """Return the digest of an environment variable's value, or None if it is not set."""
    return None if (value := os.environ.get(name)) is None else digest(value.encode(errors="surrogateescape"))


def movable(path: str) -> str:
    """Make a path under the working directory relative, so that a project can move together with its store."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def facts_of(events: Iterable[OutputEvent], started: int) -> list[Fact]:
    """Return the files and environment variables that an item has used, from its events.

    Call this after the item has ended. For a file that the item wrote, its existence at that point is recorded, and
    `started`, the time at which the item's run began.
    """
    facts: dict[tuple[str, str], object] = {}
    written: dict[str, list[Use]] = {}
    for _, _, kind, content in events:
        if kind == Trace.VARIABLE:
            name, _, by_user = content
            if not is_secret_variable(name) and (by_user or not name.startswith(_OF_THE_SESSION)):
                facts["variable", name] = _variable(name)
        elif kind == Trace.PATH and content[1] < Use.REPLACE:
            facts.setdefault(("listed" if content[1] is Use.LIST else "read", content[0]), content[2])
        elif kind == Trace.PATH:
            written.setdefault(content[0], []).append(content[1])
    for path, uses in written.items():
        facts.pop(("listed", os.path.dirname(path)), None)
        facts.pop(("read", path), None)
        if exists := os.path.exists(path):
            facts["written", path] = True
        if exists or uses[0] is Use.REMOVE:  # a scratch file that the item made and removed leaves nothing to protect
            facts["appended" if set(uses) == {Use.APPEND} else "replaced", path] = started
    for kind, path in [key for key, value in facts.items() if key[0] == "read" and value is None]:
        facts[kind, path] = accesses.stamp(path)  # a program that it has started may have made the file
    return [(kind, name if kind == "variable" else movable(name), value) for (kind, name), value in facts.items()]


def changed(facts: Collection[Fact], gone: set[str], replaced: dict[str, int]) -> str | None:
    """Return why a stored item must run again, or None if its files and environment variables are unchanged.

    Missing output files are added to `gone`, so that they still count as missing after another item recreates them.
    `replaced` has the start of the latest run in which an earlier item replaced each file.
    """
    gone.update(name for kind, name, _ in facts if kind == "written" and not os.path.exists(name))
    times = {name: value for kind, name, value in facts if kind in ("replaced", "appended")}
    for kind, name, value in facts:
        if kind in _WRITES and replaced.get(name, 0) > times.get(name, 0):
            return f"an earlier item has since written {name!r}"
        if kind == "variable" and _variable(name) != value:
            return f"the variable {name} of the environment has changed"
        if kind == "written" and name in gone:
            return f"the file {name!r}, which one wrote, is gone"
        if kind in ("read", "listed") and accesses.stamp(name, Use.LIST if kind == "listed" else Use.READ) != value:
            return f"{name!r} has changed"
    return None


class SharedPaths:
    """Tracks the paths that several items of one map or loop use, where at least one of them writes.

    An item is looked up in the store before the earlier items have run. So even if such a path is unchanged now, an
    earlier item that has to run again may change it, and then the stored result is out of date.
    """

    def __init__(self, known: Iterable[str]) -> None:
        self.paths, self.has_grown = set(known), False
        self._read, self._written = set[str](), set[str]()
        self._replacers: dict[str, int] = {}  # the first item that has replaced each file
        self._early: dict[tuple[str, str], int] = {}  # by kind of fact and path: the last item of `note_early_use`

    def add(self, paths: Iterable[str]) -> None:
        """Count these paths as shared. A new one sets `has_grown`, so that the store saves the list again."""
        if new := set(paths) - self.paths:
            self.paths.update(new)
            self.has_grown = True

    def note(self, index: int, facts: Collection[Fact]) -> None:
        """Add the paths that this item and any other have in common, where one reads or replaces the other's file."""
        self.add(
            name for kind, name, _ in facts if kind == "replaced" and self._replacers.setdefault(name, index) != index
        )
        read = {name for kind, name, _ in facts if kind in ("read", "listed")}
        written = {name for kind, name, _ in facts if kind == "written"}
        written |= {os.path.dirname(name) or os.getcwd() for name in written}
        self._read.update(read)
        self._written.update(written)
        self.add((read & self._written) | (written & self._read))

    def why_stale(self, facts: Collection[Fact]) -> str | None:
        """Return why a stored item cannot be used once an earlier item has to run again, or None if it can."""
        names = (name for kind, name, _ in facts if kind in ("read", "listed", "replaced") and name in self.paths)
        return next((f"they have used {name!r}, which an earlier item may now change" for name in names), None)

    def note_early_use(self, index: int, facts: Collection[Fact]) -> None:
        """Remember the files of a stored item that has been accepted while an earlier item has yet to run."""
        self._early.update({(kind, name): index for kind, name, _ in facts})

    def spoilt_by(self, index: int, path: str, use: Use) -> int | None:
        """Return a later item of those in `note_early_use` that this item's use of a path puts out of date, if any."""
        if use < Use.REPLACE or not self._early:
            return None
        kinds = ("read",) if use is Use.APPEND else ("read", *_WRITES)
        later = max(self._early.get((kind, movable(path)), -1) for kind in kinds)
        return later if later > index else None
