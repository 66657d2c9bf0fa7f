"""The state of the kernel's process that a worker copies before each job."""

import functools
import importlib
import logging
import os
import pickle
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from parallel_magics.errors import CannotSend, headline
from parallel_magics.transfer.adapters import cpython
from parallel_magics.transfer.cells import LibraryPath
from parallel_magics.transfer.kinds import ATOMS
from parallel_magics.transfer.pickling import Loose, Packing, pack, unpack_loose
from parallel_magics.transfer.scope import Scope
from parallel_magics.worker.environment import assignments, plugins, settings
from parallel_magics.worker.environment.imports import importer
from parallel_magics.worker.environment.settings import SETTINGS, worker_variables
from parallel_magics.worker.messages import Unfollowed


class Context(NamedTuple):
    """A snapshot of everything in the kernel's process that workers copy."""

    folder: str | None  # None if it has been deleted
    path: list[str]
    argv: list[str]
    environment: dict[str, str]
    own_modules: dict[str, tuple[str, int]]  # the file and version of each of the user's own modules
    recursion_limit: int
    filters: list[tuple[Any, ...]]  # `warnings.filters`
    log_levels: tuple[int, dict[str, int]]
    # For each logger of a library's own class, the module that must be imported to create it.
    own_loggers: dict[str, str]
    shows_figures: bool
    settings: dict[str, dict[str, Any]]  # by library and name; pickled until the worker imports the library
    assigned: dict[LibraryPath, Any]  # the values that cells have assigned inside libraries
    imports: list[plugins.Import]
    watches_loaders: bool
    # A worker on another machine keeps its own import path, adds `environment` to its own, and stays in its own folder
    # if it cannot enter `folder`.
    is_remote: bool = False


def current_folder() -> str | None:
    """Return the working directory, or None if it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _enter(folder: str | None) -> None:
    """Change to the kernel's folder. If that was deleted, enter a deleted one, so that relative paths fail here too."""
    if folder is None:
        os.chdir(gone := tempfile.mkdtemp())
        os.rmdir(gone)
    else:
        os.chdir(folder)


@functools.cache
def _own() -> tuple[str | None, list[str], dict[str, str]]:
    """Return the folder, path and environment that this worker started with. The first job's call caches them.

    A worker on another machine uses them in place of the kernel's, which may not fit that machine.
    """
    return current_folder(), sys.path[:], dict(os.environ)


class _LogLevels:
    """Reads the logging levels that are set, with caching: libraries make hundreds of loggers, which seldom change."""

    def __init__(self) -> None:
        self._entries: list[object] = []
        self._loggers: list[logging.Logger] = []
        self._levels: list[int] = []
        self._set: dict[str, int] = {}
        self.of_libraries: dict[str, str] = {}

    def __call__(self) -> tuple[int, dict[str, int]]:
        """Return the level of `logging.disable`, and each logger's level that is set, by name ("" for the root)."""
        if (entries := [logging.root, *logging.root.manager.loggerDict.values()]) != self._entries:
            self._entries, self._levels = list(entries), []
            self._loggers = [each for each in entries if isinstance(each, logging.Logger)]
            kinds = {each.name: type(each).__module__ for each in self._loggers}
            self.of_libraries = {name: module for name, module in kinds.items() if module != "logging"}
        if (levels := [logger.level for logger in self._loggers]) != self._levels:
            named = {each.name: level for each, level in zip(self._loggers[1:], levels[1:], strict=True) if level}
            self._levels, self._set = levels, named | {"": levels[0]}
        return logging.root.manager.disable, self._set


_log_levels = _LogLevels()


def _shows_figures() -> bool:
    """Return whether the kernel's matplotlib backend displays figures in the notebook."""
    backend = dict.get(getattr(sys.modules.get("matplotlib"), "rcParams", {}), "backend")
    name = backend if isinstance(backend, str) else os.environ.get("MPLBACKEND", "")
    return any(word in name for word in ("inline", "ipympl", "widget"))


class ContextRecorder:
    """Captures and pickles the kernel's `Context`, reusing the pickle while nothing changes. Not thread-safe."""

    def __init__(self) -> None:
        self._last: Context | None = None
        self._pickled = b""
        self.watches_loaders: Callable[[], bool] = lambda: False  # `loaders/` sets it
        self._raw: object = None
        self._environment: dict[str, str] = {}

    def record(self, own_modules: dict[str, tuple[str, int]]) -> bytes:
        """Return the current `Context`, pickled. `own_modules` has the file and version of each user module."""
        found = {name: settings.read(name, sys.modules[name]) for name in SETTINGS if name in sys.modules}
        if (raw := cpython.raw_environment()) != self._raw:
            self._raw, self._environment = dict(raw), dict(os.environ)
        now = Context(
            folder=current_folder(),
            path=list(sys.path),
            argv=list(sys.argv),
            environment=self._environment,
            own_modules=own_modules,
            recursion_limit=sys.getrecursionlimit(),
            filters=list(warnings.filters),
            log_levels=_log_levels(),
            own_loggers=_log_levels.of_libraries,
            shows_figures=_shows_figures(),
            settings=found,
            assigned=_sealed(assignments.values()),  # pickled now, since a value may be changed in place
            imports=plugins.wanted(),
            watches_loaders=self.watches_loaders(),
        )
        if not _equal(now, self._last):
            filters = [(*each[:2], (each[2].__module__, each[2].__qualname__), *each[3:]) for each in now.filters]
            parcels = {name: _sealed(values) for name, values in found.items()}
            self._last, self._pickled = now, pickle.dumps(now._replace(filters=filters, settings=parcels), 5)
        return self._pickled


def _equal(first: object, second: object) -> bool:
    """Return whether settings are known to be unchanged, so that they need not be pickled or applied again."""
    try:
        return first == second
    except Exception:  # a setting holds an array
        return False


def _sealed(values: dict[Any, Any]) -> dict[Any, Any]:
    """Pickle each value separately, so that one that cannot be sent does not affect the others."""
    return {name: value if type(value) in ATOMS else _seal(str(name), value) for name, value in values.items()}


def _seal(name: str, value: object) -> Loose | CannotSend:
    """Pickle one value or, if it cannot be sent, return the error for the worker to report."""
    try:
        return pack(value, Packing({}), lambda: {name: value}).loose(snapshot=True)
    except CannotSend as error:
        return _unsent(str(error).partition("\n")[0])


_unsent = functools.lru_cache(CannotSend)  # one error object for each message, so that contexts compare equal


class _ByName(type):
    """A metaclass that matches a warning class by name, so that a filter does not force the worker to import it."""

    address: tuple[str, str]

    def __subclasscheck__(cls, subclass: type) -> bool:
        return any((base.__module__, base.__qualname__) == cls.address for base in subclass.__mro__)


@functools.lru_cache(maxsize=4)
def load(pickled: bytes) -> Context:
    """Unpickle a `Context` in a worker, and adapt it if the worker is on another machine."""
    context: Context = pickle.loads(pickled)
    filters = [
        (*each[:2], _ByName(each[2][1], (Warning,), {"address": each[2]}), *each[3:]) for each in context.filters
    ]
    if context.is_remote:
        folder, path, environment = _own()
        folder = context.folder if context.folder and os.access(context.folder, os.X_OK) else folder
        context = context._replace(folder=folder, path=path, environment=environment | context.environment)
    return context._replace(filters=filters)


def _watch_loaders(_: object) -> None:
    """Start monitoring data loaders. The module is imported by name because `loaders/` is a higher layer."""
    importlib.import_module("parallel_magics.loaders.watching.in_worker").start()


def _set_level(name: str, level: int, _: object) -> None:
    logging.getLogger(name).setLevel(level)


def _unsealed(value: Any) -> Any:
    """Unpickle a value from `_sealed`, or raise the error that kept it from being sent."""
    if isinstance(value, CannotSend):
        raise value.with_traceback(None)
    return unpack_loose(value, Scope({}), int)[0] if isinstance(value, Loose) else value


class Follower:
    """Applies the kernel's `Context` to a worker, comparing each time since an item may have changed anything."""

    def __init__(self, gpu: str | None) -> None:
        self._pin = {"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}
        self._modes = ExitStack()  # undoes the last job's modes, such as autocast, and its assignments in libraries
        self._threads = 1  # the libraries' current thread limit; the launcher is started with 1
        self._met: dict[str, object] = {}  # for each library, the last wanted and actual settings that matched
        self._followed: object = None  # the last requested environment and thread count, and the resulting environment

    def follow(self, context: Context, threads: int, unfollowed: list[Unfollowed]) -> None:
        """Apply a context. A setting that cannot be applied is added to `unfollowed`, and does not fail the job."""
        self._modes.close()
        self._unfollowed = unfollowed
        _enter(context.folder)
        sys.path[:], sys.argv[:] = context.path, context.argv
        self._follow_environment(context, threads)
        importer.follow(context.own_modules)
        sys.setrecursionlimit(context.recursion_limit)
        warnings.filters[:] = context.filters  # type: ignore[index]
        cpython.warning_filters_changed()
        self._follow_logging(context)
        for library, values in context.settings.items():
            importer.when_imported(library, functools.partial(self._follow_settings, library, values))
        for each in context.imports:
            plugins.follow(*each)
        for place, value in context.assigned.items():
            importer.when_imported(place.module, functools.partial(self._follow_assignment, place, value))
        if threads != self._threads:
            import threadpoolctl

            threadpoolctl.threadpool_limits(threads)
            self._threads = threads
        importer.when_imported("torch", lambda torch: torch.set_num_threads(threads))
        if context.watches_loaders and not context.is_remote:
            importer.when_package_imported("torch", _watch_loaders)

    def follow_imports(self, context: Context) -> None:
        """Apply only the context's import path and the versions of the user's modules.

        This replaces `follow` in a pool with an initializer, whose own settings must stay in force.
        """
        sys.path += [entry for entry in context.path if entry not in sys.path]
        importer.follow(context.own_modules)

    def _follow_environment(self, context: Context, threads: int) -> None:
        """Copy the kernel's environment variables, except those that a worker sets for its threads, GPU and figures."""
        if (context.environment, threads, cpython.raw_environment()) == self._followed:
            return
        wanted, own = context.environment | worker_variables(threads) | self._pin, dict(os.environ)
        for name in own.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in wanted.items() if own.get(name) != value})
        self._followed = context.environment, threads, dict(cpython.raw_environment())

    def _follow_logging(self, context: Context) -> None:
        """Copy the kernel's logging levels. A logger of a library's own class is set once that library is imported."""
        disabled, levels = _log_levels()
        if disabled != context.log_levels[0]:
            logging.disable(context.log_levels[0])
        if levels != context.log_levels[1]:
            for name, level in (dict.fromkeys(levels, logging.NOTSET) | context.log_levels[1]).items():
                if level != levels.get(name):
                    hook = functools.partial(_set_level, name, level)
                    importer.when_package_imported(context.own_loggers.get(name, "logging"), hook)

    def _follow_settings(self, library: str, values: dict[str, Any], module: Any) -> None:
        """Write those of a library's settings that differ from the kernel's."""
        own = settings.read(library, module)
        if _equal((values, own), self._met.get(library)):
            return
        failed, first = len(self._unfollowed), own
        for name, sealed in values.items():
            try:
                if not _equal([own[name]] if name in own else None, [value := _unsealed(sealed)]):
                    SETTINGS[library].write(module, name, value, self._modes)
                    own = settings.read(library, module)  # writing one setting may change others
            except Exception as error:
                self._unfollowed.append(Unfollowed(library=library, name=f"{library}'s {name}", why=headline(error)))
        if own is first and failed == len(self._unfollowed):
            self._met[library] = values, own

    def _follow_assignment(self, place: LibraryPath, sealed: Any, module: Any) -> None:
        """Set a value that a cell has assigned inside a library, or record why that failed."""
        try:
            assignments.assign(module, place, _unsealed(sealed), self._modes)
        except Exception as error:
            self._unfollowed.append(Unfollowed(library=place.module, name=str(place), why=headline(error)))
