"""The state of the kernel's process that a worker takes on before each job."""

import functools
import logging
import os
import pickle
import sys
import warnings
from contextlib import ExitStack
from typing import Any, NamedTuple

from parallel_magics.transfer.adapters import cpython
from parallel_magics.transfer.pickling import Packing, pack, unpack_loose
from parallel_magics.transfer.scope import Scope
from parallel_magics.worker.environment.imports import importer
from parallel_magics.worker.environment.settings import SETTINGS, worker_variables


class Context(NamedTuple):
    """All of the kernel's process that workers follow."""

    folder: str
    path: list[str]
    argv: list[str]
    environment: dict[str, str]
    own_modules: dict[str, tuple[str, int]]
    recursion_limit: int
    filters: list[tuple[Any, ...]]
    log_levels: tuple[int, dict[str, int]]
    shows_figures: bool
    settings: dict[str, Any]  # a parcel for each library, opened only if the worker imports it
    abroad: bool = False  # on another machine, whose own path and environment hold, and folder if need be


@functools.cache
def _own() -> tuple[str, list[str], dict[str, str]]:
    """This machine's folder, path and environment: the first job finds them as the worker began."""
    return os.getcwd(), sys.path[:], dict(os.environ)


def _log_levels() -> tuple[int, dict[str, int]]:
    loggers = list(logging.root.manager.loggerDict.items())
    levels = {name: logger.level for name, logger in loggers if isinstance(logger, logging.Logger) and logger.level}
    return logging.root.manager.disable, levels | {"": logging.root.level}


def _shows_figures() -> bool:
    backend = dict.get(getattr(sys.modules.get("matplotlib"), "rcParams", {}), "backend")
    name = backend if isinstance(backend, str) else os.environ.get("MPLBACKEND", "")
    return any(word in name for word in ("inline", "ipympl", "widget"))


class Recorder:
    """Takes the kernel's context, for one thread at a time. It seldom changes, so the pickle is reused."""

    def __init__(self) -> None:
        self._last: Context | None = None
        self._pickled = b""
        self._raw: object = None
        self._environment: dict[str, str] = {}

    def record(self, own_modules: dict[str, tuple[str, int]]) -> bytes:
        settings = {name: setting.read(sys.modules[name]) for name, setting in SETTINGS.items() if name in sys.modules}
        if (raw := cpython.raw_environment()) != self._raw:
            self._raw, self._environment = dict(raw), dict(os.environ)
        now = Context(
            folder=os.getcwd(),
            path=list(sys.path),
            argv=list(sys.argv),
            environment=self._environment,
            own_modules=own_modules,
            recursion_limit=sys.getrecursionlimit(),
            filters=list(warnings.filters),
            log_levels=_log_levels(),
            shows_figures=_shows_figures(),
            settings=settings,
        )
        if not _equal(now, self._last):
            filters = [(*each[:2], (each[2].__module__, each[2].__qualname__), *each[3:]) for each in now.filters]
            parcels = {name: _pack_setting(name, value) for name, value in settings.items()}
            self._last, self._pickled = now, pickle.dumps(now._replace(filters=filters, settings=parcels), 5)
        return self._pickled


def _equal(first: object, second: object) -> bool:
    try:
        return first == second
    except ValueError:  # a setting holds an array
        return False


def _pack_setting(name: str, value: object) -> Any:
    return pack(value, Packing({}), lambda: {f"the settings of {name}": value}).loose(snapshot=True)


class _ByName(type):
    """Stands in a filter for a warning class, which the worker may never need to import."""

    address: tuple[str, str]

    def __subclasscheck__(cls, subclass: type) -> bool:
        return any((base.__module__, base.__qualname__) == cls.address for base in subclass.__mro__)


@functools.lru_cache(maxsize=4)
def load(pickled: bytes) -> Context:
    context: Context = pickle.loads(pickled)
    filters = [
        (*each[:2], _ByName(each[2][1], (Warning,), {"address": each[2]}), *each[3:]) for each in context.filters
    ]
    if context.abroad:
        folder, path, environment = _own()
        folder = context.folder if os.access(context.folder, os.X_OK) else folder
        context = context._replace(folder=folder, path=path, environment=environment | context.environment)
    return context._replace(filters=filters)


@functools.lru_cache(maxsize=32)
def _open_setting(parcel: Any) -> Any:
    return unpack_loose(parcel, Scope({}), int)[0]


class Follower:
    """Brings a worker in line with a context. An item may have changed anything, so it compares each time."""

    def __init__(self, gpu: str | None) -> None:
        self._pin = {"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}
        self._modes = ExitStack()
        self._threads = 1  # as the launcher was started
        self._followed: object = None  # what was last wanted of the environment, and what came of it

    def follow(self, context: Context, threads: int) -> None:
        self._modes.close()
        os.chdir(context.folder)
        sys.path[:], sys.argv[:] = context.path, context.argv
        self._follow_environment(context, threads)
        importer.follow(context.own_modules)
        sys.setrecursionlimit(context.recursion_limit)
        warnings.filters[:] = context.filters  # type: ignore[index]
        cpython.warning_filters_changed()
        self._follow_logging(context)
        for name, parcel in context.settings.items():
            importer.when_imported(name, functools.partial(self._follow_setting, name, parcel))
        if threads != self._threads:
            import threadpoolctl

            threadpoolctl.threadpool_limits(threads)
            self._threads = threads
        importer.when_imported("torch", lambda torch: torch.set_num_threads(threads))

    def follow_imports(self, context: Context) -> None:
        sys.path += [entry for entry in context.path if entry not in sys.path]
        importer.follow(context.own_modules)

    def _follow_environment(self, context: Context, threads: int) -> None:
        if (context.environment, threads, cpython.raw_environment()) == self._followed:
            return
        wanted, own = context.environment | worker_variables(threads) | self._pin, dict(os.environ)
        for name in own.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in wanted.items() if own.get(name) != value})
        self._followed = context.environment, threads, dict(cpython.raw_environment())

    def _follow_logging(self, context: Context) -> None:
        disabled, levels = _log_levels()
        if disabled != context.log_levels[0]:
            logging.disable(context.log_levels[0])
        if levels != context.log_levels[1]:
            for name, level in (dict.fromkeys(levels, logging.NOTSET) | context.log_levels[1]).items():
                if level != levels.get(name):
                    logging.getLogger(name).setLevel(level)

    def _follow_setting(self, name: str, parcel: Any, module: Any) -> None:
        value = _open_setting(parcel)
        if not _equal(SETTINGS[name].read(module), value):
            SETTINGS[name].write(module, value, self._modes)
