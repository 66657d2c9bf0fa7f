"""Records and checks the files and environment variables that a stored item has used."""

import functools
import hashlib
import io
import os
import threading
import zlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from parallel_magics.jobs.store.digests import digest
from parallel_magics.jobs.store.secrets import is_secret_variable, may_be_secret
from parallel_magics.worker import accesses
from parallel_magics.worker.accesses import Use
from parallel_magics.worker.messages import OutputEvent, Trace

Fact = tuple[str, str, Any]  # a kind, a path or a name, and the state that it must still have
_WRITES = ("written", "replaced")
_OF_THE_SESSION = ("JPY_", "PYTEST_", "SSH_", "TERM")  # libraries read these, and they differ in each kernel
_SALT, _ROUNDS = os.urandom(16), 300_000
_LARGEST_SUMMED = 16 << 20  # a larger file is compared by its size and modification time alone


def _variable(name: str) -> bytes | None:
    """Return the digest of an environment variable's value, or None if it is not set."""
    return None if (value := os.environ.get(name)) is None else digest(value.encode(errors="surrogateescape"))


def _whole_environment() -> str:
    """Return all the environment variables as one text, except secrets and those that differ in each kernel."""
    lasting = (each for each in sorted(os.environ.items()) if not each[0].startswith(_OF_THE_SESSION))
    return repr([each for each in lasting if not is_secret_variable(*each)])


@functools.lru_cache(maxsize=256)
def _slow_hash(value: str | None, salt: bytes) -> bytes | None:
    """Return a hash from which the value is costly to guess, for a setting that might be a secret after all."""
    return None if value is None else hashlib.pbkdf2_hmac("sha256", os.fsencode(value), salt, _ROUNDS)


def state_of(path: str) -> list[int] | None:
    """Return a file's size, modification time and, unless it is large, checksum. Return None if it is no file."""
    if not (stamp := accesses.stamp(path)):
        return None
    if stamp[0] <= _LARGEST_SUMMED:
        with suppress(OSError), io.FileIO(path) as file:
            return [*stamp, zlib.crc32(file.readall())]
    return [*stamp]


def is_as_left(path: str, state: list[int]) -> bool:
    """Return whether a file is as `state_of` found it. A copy with the same content and another time counts too."""
    return accesses.stamp(path) == tuple(state[:2]) or (len(state) > 2 and (state_of(path) or [])[::2] == state[::2])


def _size(path: str) -> int:
    return (accesses.stamp(path) or [0])[0]


def movable(path: str) -> str:
    """Make a path under the working directory relative, so that a project can move together with its store."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def facts_of(events: Iterable[OutputEvent], started: int) -> list[Fact]:
    """Return the files and environment variables that an item has used, from its events.

    Call this after the item has ended. For a file that the item wrote, its state at that point is recorded, and
    `started`, the time at which the item's run began.
    """
    facts: dict[tuple[str, str], object] = {}
    written: dict[str, list[Use]] = {}
    sizes: dict[str, int] = {}  # of each written file, before the item first appended to it
    held = set[str]()  # the files that do not show the item's appends yet
    for _, _, kind, content in events:
        if kind == Trace.VARIABLE and content[0] == accesses.ALL_VARIABLES:
            facts["environment", ""] = _SALT, _slow_hash(_whole_environment(), _SALT)
        elif kind == Trace.VARIABLE:
            name, _, by_user = content
            text = os.environ.get(name, "")
            if is_secret_variable(name, text) or (not by_user and name.startswith(_OF_THE_SESSION)):
                continue
            if may_be_secret(name, text):
                facts["setting", name] = _SALT, _slow_hash(os.environ.get(name), _SALT)
            else:
                facts["variable", name] = _variable(name)
        elif kind == Trace.PATH and content[1] < Use.REPLACE:
            facts.setdefault(("listed" if content[1] is Use.LIST else "read", content[0]), content[2])
        elif kind == Trace.PATH:
            path, use, stamp = content
            size, _, *is_held = stamp or (0, 0)  # a thread adds a third part if its append waits for its turn
            written.setdefault(path, []).append(use)
            sizes.setdefault(path, size)
            if is_held:
                held.add(path)
    for path, uses in written.items():
        facts.pop(("listed", os.path.dirname(path)), None)
        facts.pop(("read", path), None)
        if exists := os.path.exists(path):
            facts["written", path] = True
        if exists or uses[0] is Use.REMOVE:  # a scratch file that the item made and removed leaves nothing to protect
            facts["appended" if set(uses) == {Use.APPEND} else "replaced", path] = started
        if ("appended", path) in facts and (path in held or _size(path) > sizes[path]):
            facts["longer", path] = sizes[path]
        if ("replaced", path) in facts and (state := state_of(path)):
            facts["left", path] = state
    for kind, path in [key for key, value in facts.items() if key[0] == "read" and value is None]:
        facts[kind, path] = accesses.stamp(path)  # a program that it has started may have made the file
    return [(kind, movable(name), value) for (kind, name), value in facts.items()]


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
        if (kind == "variable" and _variable(name) != value) or (
            kind == "setting" and _slow_hash(os.environ.get(name), value[0]) != value[1]
        ):
            return f"the variable {name} of the environment has changed"
        if kind == "environment" and _slow_hash(_whole_environment(), value[0]) != value[1]:
            return "the environment, whose variables one has listed, has changed"
        if kind == "written" and name in gone:
            return f"the file {name!r}, which one wrote, is gone"
        if kind == "longer" and _size(name) <= value:
            gone.add(name)  # the later items' appends are lost too, whatever is added from now on
            return f"the file {name!r}, to which one appended, has been cut short"
        if kind in ("read", "listed") and accesses.stamp(name, Use.LIST if kind == "listed" else Use.READ) != value:
            return f"{name!r} has changed"
    return None


def changed_state(facts: Collection[Fact], digests: dict[str, bytes]) -> str | None:
    """Return why a stored item must run again if one of the digests from `unlisted.py` differs, or else None."""
    names = (name for kind, name, value in facts if kind == "state" and digests.get(name, value) != value)
    return next((f"there is a change in {name.partition(':')[0]}" for name in names), None)


def places_of_states(key: bytes, facts: Collection[Fact]) -> dict[str, bytes]:
    """Return, for each file that an item replaced, the key of the record that overrides its "left" fact."""
    return {name: digest(key + ascii((name, at)).encode()) for kind, name, at in facts if kind == "replaced"}


class LastWriters:
    """Finds the files that several items of a job write, and the last item that replaces each.

    Only that item has to run again if the file changes later. What the others left is expected to be gone.
    """

    def __init__(self) -> None:
        self._first: dict[str, int] = {}  # the first item that was seen to write each file
        self._last: dict[str, tuple[int, bytes]] = {}  # the last item that replaced it, and its `places_of_states` key
        self._shared: set[str] = set()
        self._lock = threading.Lock()

    def note(self, index: int, key: bytes, facts: Collection[Fact], has_run: bool) -> list[bytes]:
        """Note an item's writes. If it `has_run`, return the keys of the states that can no longer be compared."""
        places, void = places_of_states(key, facts), list[bytes]()
        with self._lock:
            for name in (name for kind, name, _ in facts if kind in ("replaced", "appended")):
                writers = [self._last[name]] if name in self._last else []
                writers += [(index, places[name])] if name in places else []
                if writers:
                    self._last[name] = max(reversed(writers), key=lambda each: each[0])  # an item's latest try wins
                if self._first.setdefault(name, index) != index and has_run:
                    self._shared.add(name)
                    void += [place for _, place in writers]
        return void

    def final_states(self) -> dict[bytes, list[int] | None]:
        """Return the present state of each file that several items have written, by its last item's key for it."""
        with self._lock:
            return {self._last[name][1]: state_of(name) for name in self._shared & self._last.keys()}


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
