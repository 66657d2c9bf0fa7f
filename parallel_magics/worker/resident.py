"""A worker's identity, and the `per_worker` objects that it keeps from one job to the next."""

import functools
import os
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import CellType, FrameType, FunctionType, SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar

from parallel_magics.patches import Patches
from parallel_magics.transfer import tokens
from parallel_magics.transfer.attributes import attributes_of
from parallel_magics.transfer.callees import callees
from parallel_magics.transfer.kinds import ATOMS, loaded
from parallel_magics.transfer.names import changed_in_place, names_in, strings_in
from parallel_magics.transfer.origin import code_of, is_users, own_file
from parallel_magics.worker import accesses, actions
from parallel_magics.worker.accesses import Use

T = TypeVar("T")


@dataclass(frozen=True)
class Worker:
    """A worker's identity, as returned by `current_worker`."""

    index: int
    count: int
    gpu: int | None


class _Read(NamedTuple):
    """A variable, attribute or dict entry that a factory reads, with the value that it had when last compared."""

    name: str
    get: Callable[[], object]  # returns its present value
    value: object
    is_assigned: bool  # in a worker: it is known to have been assigned there, so the kernel's hash does not cover it

    def is_same(self, value: object) -> bool:
        """Return whether this is the same object, or an equal number or string."""
        return value is self.value or (type(value) in ATOMS and type(value) is type(self.value) and value == self.value)


def _in_cell(cell: CellType) -> object:
    """Return the value of a closure's variable, or None if it has none."""
    with suppress(ValueError):
        return cell.cell_contents
    return None


def _attribute(owner: object, name: str) -> object:
    """Return an object's own attribute without running any of its code, or None if it has none."""
    return attributes_of(owner).get(name)


def _reads_of(factory: object) -> Iterator[_Read]:
    """Yield what the factory's code reads by name, except what that code changes itself, such as a counter."""
    roots, code = [factory], callees([factory])
    while inner := [each.factory for each in code.objects if type(each) is PerWorker and each.factory not in roots]:
        code = callees(roots := roots + inner)
    named, own = code.words | code.strings, set[str]()
    for each in map(code_of, code.functions):
        names = names_in(each)
        own |= names.written | names.written_cells | changed_in_place(names)
        named.difference_update(names.stored_attributes, strings_in(each) if names.stored_into else ())
    for function in code.functions:
        home, names = function.__globals__, names_in(code_of(function))
        for name in sorted(names.read - own):
            is_assigned = home.get("__name__") == "__main__" and home.get(name) is not received.get(name)
            yield _Read(name, functools.partial(home.get, name), home.get(name), is_assigned)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name not in own:
                yield _Read(name, functools.partial(_in_cell, cell), _in_cell(cell), False)
    for obj in code.objects:
        is_plain = type(obj) in (SimpleNamespace, *loaded("argparse", "Namespace"))
        if type(obj) is dict:
            yield from (_Read(n, functools.partial(obj.get, n), obj[n], False) for n in sorted(named) if n in obj)
        elif is_plain or is_users(type(obj)) or (type(obj) is type(sys) and own_file(obj)):
            for name in sorted(named & attributes_of(obj).keys()):
                yield _Read(name, functools.partial(_attribute, obj, name), _attribute(obj, name), False)


@dataclass
class _Made:
    """The object that a factory has made, and what it depends on. Also the `Listener` while the factory runs."""

    listener: accesses.Listener | None
    inputs: bytes = b""  # a hash of all the code and data that the factory refers to
    value: Any = None
    files: dict[tuple[str, Use], object] = field(default_factory=dict)  # the files that the factory read, with stamps
    variables: dict[str, object] = field(default_factory=dict)  # the environment variables that it read
    written: set[str] = field(default_factory=set)  # the paths that it wrote and their folders, which are not compared
    folder: str = ""  # the working directory, on which the meaning of relative paths depends
    reads: list[_Read] = field(default_factory=list)  # compared at every call, since a loop may assign them
    # The `period`, or in a worker the `PerWorker` copy, for which `is_current` need not be asked again.
    checked_for: object = None

    def on_path(self, path: str, use: Use, caller: FrameType, opens: bool) -> Any:
        """Record the factory's use of a path.

        Writes are not passed on to be undone: they belong to the object, which stays even if the item's attempt is
        discarded.
        """
        if use >= Use.REPLACE:
            self.written.update((path, os.path.dirname(path)))
            return actions.excuse_disk_writes()
        self.files.setdefault((path, use), accesses.stamp(path, use))
        return self.listener and self.listener.on_path(path, use, caller, opens)

    def on_variable(self, name: str, is_set: bool, by_user: bool) -> None:
        """Record an environment variable that the user's factory reads, and pass every access on to the listener."""
        if by_user and not is_set:
            self.variables.setdefault(name, _variable(name))
        if self.listener:
            self.listener.on_variable(name, is_set, by_user)

    def is_current(self, inputs: bytes) -> bool:
        """Return whether the factory's inputs, the working directory, and the files that it read are unchanged."""
        files = (accesses.stamp(*key) == each for key, each in self.files.items() if key[0] not in self.written)
        return inputs == self.inputs and self.folder == _folder() and all(files)

    def has_other_paths(self) -> bool:
        """Return whether a change of the working directory may have given one of the factory's paths a new meaning.

        Only absolute paths are reported. So this holds for any that is in the old directory, or exists in the new one.
        """
        if not (self.files or self.written) or self.folder == (now := _folder()):
            return False
        with suppress(ValueError):  # a path on another drive is not relative
            for path in {path for path, _ in self.files} | {p for p in self.written if not os.path.isdir(p)}:
                relative = os.path.relpath(path, self.folder)
                other = os.path.normpath(os.path.join(now, relative))
                if other != path and (not relative.startswith(os.pardir) or os.path.exists(other)):
                    return True
        return False

    def tell_of_reads(self) -> None:
        """Report the factory's reads for the item or the other factory that uses the object, and so depends on them."""
        if isinstance(outer := accesses.current.get(), _Made):
            outer.written |= self.written
            outer.variables |= self.variables
        for path, use in self.files:
            accesses.tell(path, use, sys._getframe(2))
        for name in self.variables:
            os.environ.get(name)


identity: Worker | None = None
built: dict[tokens.Token, _Made] = {}  # by the token of the factory
# Replaced for each job and cell. The kernel checks once in each period whether a `per_worker` object is out of date.
period = object()
is_kept = False  # the running job saves its results in a store
received: dict[str, object] = {}  # in a worker: the job's variables as the kernel sent them


def _variable(name: str) -> object:
    """Return an environment variable's value, or all of them for a factory that has listed them."""
    return os.environ.copy() if name == accesses.ALL_VARIABLES else os.environ.get(name)


def _folder() -> str:
    """Return the working directory, or an empty string if it has been removed."""
    with suppress(OSError):
        return os.getcwd()
    return ""


def begin_period(*_: object) -> None:
    """Make the kernel check each `per_worker` object again at its next use."""
    global period
    period = object()
    for made in () if identity else list(built.values()):
        made.reads = []  # the next check compares hashes, so these would only keep old values alive


class PerWorker(Generic[T]):
    """Calls a factory once in each process, and caches the result until something that the factory reads changes."""

    def __init__(self, factory: Callable[[], T], digest: Callable[[Any], bytes]) -> None:
        self.factory, self._digest, self._inputs = factory, digest, b""
        self.token = tokens.token_of(factory if isinstance(factory, FunctionType | type) else self)

    def __call__(self) -> T:
        made, now = built.get(self.token), (self if identity else period)
        if made and not self._is_current(made, is_first=made.checked_for is not now):
            made = None
            built.pop(self.token, None)  # free the old object before making the new one
        made = made or self._make()
        made.checked_for = now
        if is_kept or isinstance(accesses.current.get(), _Made):
            made.tell_of_reads()
        value: T = made.value
        return value

    def _is_current(self, made: _Made, is_first: bool) -> bool:
        """Return whether the object is up to date. Only the first call of a job or cell checks hashes and files."""
        if made.has_other_paths() or any(_variable(name) != each for name, each in made.variables.items()):
            return False
        if is_first and not made.is_current(self._current_inputs()):
            return False
        before = made.reads
        if not is_first and all(each.is_same(each.get()) for each in before):
            return True
        reads = list(_reads_of(self.factory))
        if identity or not is_first:
            if [each.name for each in before] != [each.name for each in reads]:
                return False
            for old, new in zip(before, reads, strict=True):
                # A new job brings new copies, which the kernel's hash covers unless a worker has assigned them.
                is_copy = is_first and not (old.is_assigned or new.is_assigned or type(new.value) in ATOMS)
                if not (old.is_same(new.value) or is_copy or self._digest(old.value) == self._digest(new.value)):
                    return False
        made.reads = reads
        return True

    def _make(self) -> _Made:
        """Call the factory, record the files and environment variables that it reads, and cache the result."""
        made, patches = _Made(accesses.current.get() or accesses.for_all_threads), Patches()
        if not identity:
            accesses.watch_in_kernel(patches, vars(sys.modules["__main__"]))
        listening = accesses.current.set(made)
        try:
            made.value = self.factory()
        finally:
            accesses.current.reset(listening)
            patches.undo()
        made.variables = {name: _variable(name) for name in made.variables}  # the factory may have set some
        made.folder, made.reads = _folder(), list(_reads_of(self.factory))
        made.inputs, made.listener, built[self.token] = self._current_inputs(), None, made
        return made

    def _current_inputs(self) -> bytes:
        """Return the hash of the factory's inputs.

        A worker uses the one that the kernel sent, which is empty if an item has created this object itself.
        """
        return self._inputs if identity else self._digest(self.factory)

    def __getstate__(self) -> dict[str, Any]:
        """Send the hash of the factory's inputs, so that a worker need not compute it."""
        return vars(self) | {"_inputs": self._current_inputs()}

    def __repr__(self) -> str:
        return f"pm.per_worker({self.factory!r})"


def living_factories() -> tuple[frozenset[tokens.Token], int]:
    """Return the arguments for a worker's `keep_only`, and free the kernel's own obsolete objects too."""
    alive = tokens.living()
    keep_only(alive, tokens.origin())
    return alive, tokens.origin()


def keep_only(alive: Container[tokens.Token], kernel: int) -> None:
    """Free the objects whose factories the kernel no longer has."""
    for token in list(built):
        if token[0] == kernel and token not in alive:
            built.pop(token, None)
