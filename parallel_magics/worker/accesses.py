"""Detects which files and environment variables an item uses, in a worker or in the kernel.

The few functions that access them are wrapped. An audit hook would see a little more, but Python calls audit hooks on
every `id()`, which makes pickling about 50% slower.
"""

import builtins
import enum
import functools
import io
import os
import re
import stat
import sys
import sysconfig
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from operator import or_
from types import FrameType, ModuleType
from typing import Any, Protocol

from parallel_magics import system
from parallel_magics.patches import Patches
from parallel_magics.transfer.adapters import ipython_
from parallel_magics.transfer.origin import INSTALLED, is_library_file, module_dict
from parallel_magics.worker.environment.imports import importer

_STAT, _LISTDIR = os.stat, os.listdir
_MODES = {"w": os.O_WRONLY | os.O_TRUNC, "a": os.O_WRONLY | os.O_APPEND, "x": os.O_WRONLY | os.O_EXCL, "+": os.O_RDWR}
_NO_DATA = ("/proc/", "/sys/", "/dev/fd/", "/dev/null", "/dev/std", os.path.join(sysconfig.get_path("stdlib"), ""))
_CACHE_OR_LOCK = re.compile(r"cach(?:e|ing)|(?<![a-z])(?:file|inter)?lock|joblib\._store", re.IGNORECASE)
_OF_MAPPINGS = ("os", "collections.abc")  # the modules that implement `os.getenv` and `environ.get`

ALL_VARIABLES = "="  # stands for the whole environment, since no variable can have this name


class Use(enum.IntEnum):
    """What an item does with a path. The values from `REPLACE` on change the file system."""

    READ = 0  # or only asks whether the file is there
    LIST = 1
    REPLACE = 2
    APPEND = 3
    UPDATE = 4  # changes the file in place
    REMOVE = 5
    MAKE_FOLDER = 6


class Listener(Protocol):
    """Receives each access just before it happens, and may raise to prevent it."""

    def on_path(self, path: str, use: Use, caller: FrameType, opens: bool) -> Callable[[Any], object] | None:
        """Handle a use of a path. If the call `opens` a file object, this may return a callback to receive it."""

    def on_variable(self, name: str, is_set: bool, by_user: bool) -> None:
        """Handle a read of an environment variable or, if `is_set`, a change. `by_user` is False for library code."""


current = ContextVar[Listener | None]("who is told of this code's accesses", default=None)
for_all_threads: Listener | None = None  # used in a worker, since an item may start threads
_inside = threading.local()  # a listener's own accesses do not count
# The wrappers installed in the kernel, and how many callers need them, since several jobs may watch at once.
_in_kernel, _users, _lock = Patches(), 0, threading.RLock()


def stamp(path: str, use: Use = Use.READ) -> tuple[int, int] | None:
    """Return a value that changes when a file, or a folder's listing, does. Return None if there is no such file."""
    with suppress(OSError, ValueError):
        if use is Use.LIST:
            return len(names := sorted(_LISTDIR(path))), zlib.crc32(ascii(names).encode())
        if stat.S_ISREG((facts := _STAT(path)).st_mode):
            return facts.st_size, facts.st_mtime_ns
    return None


def as_folder(path: str) -> str:
    """Return the path with a final separator, which in reports stands for the question whether it is a folder."""
    return os.path.join(path, "")


def _listener() -> Listener | None:
    """Return the listener for this thread's accesses, or None if there is none or a listener is itself running."""
    return None if getattr(_inside, "is_busy", False) else current.get() or for_all_threads


def tell(file: Any, use: Use, caller: FrameType, opens: bool = False) -> Callable[[Any], object] | None:
    """Report a use of `file` to the listener, unless it is not a path to the user's data."""
    if not (listener := _listener()) or not isinstance(file, str | bytes | os.PathLike):
        return None
    _inside.is_busy = True
    try:
        path = _real(os.fsdecode(file), use)
        is_data = not (path.startswith(_NO_DATA) or INSTALLED.search(path) or _is_a_librarys(path, caller))
        if is_data and use < Use.REPLACE and (given := os.path.abspath(os.fsdecode(file))) != path:
            listener.on_path(given, use, caller, False)  # a symbolic link may later lead somewhere else
        return listener.on_path(path, use, caller, opens) if is_data else None
    except (TypeError, ValueError, FileNotFoundError):  # let the real call report the bad path
        return None
    finally:
        _inside.is_busy = False


def _real(path: str, use: Use) -> str:
    """Return the absolute path with symbolic links resolved, except a final link that is itself being removed."""
    folder, name = os.path.split(path if os.path.isabs(path) else os.path.join(os.getcwd(), path))
    path = os.path.join(_real_folder(folder), name)
    follows = name in ("", ".", "..") or (use is not Use.REMOVE and os.path.islink(path))
    return os.path.realpath(path) if follows else path


_real_folder = functools.lru_cache(maxsize=1024)(os.path.realpath)
forget_folders = _real_folder.cache_clear  # a symbolic link may have changed since the last job


def _is_a_librarys(path: str, caller: FrameType) -> bool:
    """Return whether the path is a lock file, a library's cache or a folder of packages, and not the user's data."""
    if path.endswith((".lock", ".lck")):
        return True
    module = str(caller.f_globals.get("__name__"))
    if module.startswith(("pathlib", "genericpath", "shutil", "os")) and caller.f_back:  # they act for their caller
        return _is_a_librarys(path, caller.f_back)
    if module.startswith("importlib"):  # it searches the current folder for installed packages
        return not module.startswith("importlib.resources") and os.path.isdir(path)
    is_hidden = f"{os.sep}.cache" in path.removeprefix(os.getcwd()) or "__pycache__" in path
    return is_library_file(caller.f_code.co_filename) and (is_hidden or bool(_CACHE_OR_LOCK.search(module)))


Uses = Callable[..., Iterator[tuple[Any, Use]]]  # takes a call's arguments, and yields each path with its use


def _use_of(how: object) -> Use:
    """Return the `Use` that corresponds to a mode of `open`, or to the flags of `os.open`."""
    flags = how if isinstance(how, int) else functools.reduce(or_, (_MODES.get(each, 0) for each in str(how)), 0)
    if flags & os.O_TRUNC:
        return Use.REPLACE
    if flags & os.O_APPEND and not flags & os.O_RDWR:
        return Use.APPEND
    return Use.UPDATE if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) else Use.READ


def _opens(file: Any = None, mode: Any = "r", *_: Any, **__: Any) -> Iterator[tuple[Any, Use]]:
    """Yield the path and `Use` of a call to `open`."""
    yield file, _use_of(mode)


def _opens_descriptor(path: Any = None, flags: Any = 0, *_: Any, **__: Any) -> Iterator[tuple[Any, Use]]:
    """Yield the path and `Use` of a call to `os.open`."""
    yield path, _use_of(flags)


def _opens_hdf5(_: Any, name: Any = None, mode: str = "r", *__: Any, **___: Any) -> Iterator[tuple[Any, Use]]:
    """Yield the path and `Use` of a call to `h5py.File`."""
    yield name, {"r": Use.READ, "w": Use.REPLACE}.get(mode, Use.UPDATE)


def _renames(src: Any = None, dst: Any = None, **_: Any) -> Iterator[tuple[Any, Use]]:
    """Yield both paths of a rename as removed, since any file at the destination is lost too."""
    yield from ((src, Use.REMOVE), (dst, Use.REMOVE))


def _takes(use: Use, position: int, keyword: str = "path") -> Uses:
    """Return the `Uses` of a function that takes one path, at this position or by this keyword."""

    def uses(*arguments: Any, **named: Any) -> Iterator[tuple[Any, Use]]:
        yield arguments[position] if position < len(arguments) else named.get(keyword, "." * (use is Use.LIST)), use

    return uses


_OF_OS: dict[str, Uses] = {
    "open": _opens_descriptor,
    **dict.fromkeys(("stat", "access"), _takes(Use.READ, 0)),
    **dict.fromkeys(("listdir", "scandir"), _takes(Use.LIST, 0)),
    **dict.fromkeys(("remove", "unlink", "rmdir"), _takes(Use.REMOVE, 0)),
    "rename": _renames,
    "replace": _renames,
    **dict.fromkeys(("link", "symlink"), _takes(Use.REMOVE, 1, "dst")),
    "mkdir": _takes(Use.MAKE_FOLDER, 0),
}
_TABLE_FORMATS = ("csv", "parquet", "ipc", "ndjson", "json")
# Library functions that open files in compiled code, bypassing `open` and `os`.
_OF_LIBRARIES: dict[str, dict[str, Uses]] = {
    "torch": dict.fromkeys(("save", "serialization.save"), _takes(Use.REPLACE, 1, "f")),
    "h5py": {"File.__init__": _opens_hdf5},
    "cv2": {
        "imwrite": _takes(Use.REPLACE, 0, "filename"),
        "imread": _takes(Use.READ, 0, "filename"),
    },
    "polars": {
        **{f"{verb}_{kind}": _takes(Use.READ, 0, "source") for verb in ("read", "scan") for kind in _TABLE_FORMATS},
        **{f"DataFrame.write_{kind}": _takes(Use.REPLACE, 1, "file") for kind in _TABLE_FORMATS},
    },
    "pyarrow.parquet": {
        "ParquetWriter.__init__": _takes(Use.REPLACE, 1, "where"),
        **dict.fromkeys(("ParquetFile.__init__", "ParquetDataset.__init__"), _takes(Use.READ, 1, "source")),
    },
    "pyarrow.feather": {"write_feather": _takes(Use.REPLACE, 1, "dest"), "read_table": _takes(Use.READ, 0, "source")},
    "pyarrow.csv": {"write_csv": _takes(Use.REPLACE, 1, "output_file"), "read_csv": _takes(Use.READ, 0, "input_file")},
}


class _Watched:
    """A wrapper that reports the paths that a function uses. Like a built-in, it does not bind as a method."""

    def __init__(self, real: Any, uses: Uses, module: str, name: str) -> None:
        functools.update_wrapper(self, real)
        self._real, self._uses, self.__module__, self.__name__ = real, uses, module, name

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        on_opened = None
        if _listener():
            for number, (file, use) in enumerate(self._uses(*arguments, **named)):
                is_source = self._uses is _renames and number == 0
                folder = named.get("dir_fd", named.get("src_dir_fd" if is_source else "dst_dir_fd"))
                opens = self._uses is _opens
                on_opened = tell(file if folder is None else _in_folder(file, folder), use, sys._getframe(1), opens)
        result = self._real(*arguments, **named)
        if on_opened:
            on_opened(result)
        return result


def _in_folder(file: Any, folder: int) -> str | None:
    """Return the full path of a name that is relative to a folder's descriptor, as in `shutil.rmtree`."""
    with suppress(OSError, TypeError):
        return os.path.join(system.files.path_of(folder), os.fsdecode(file))
    return None


class _WatchedMethod(_Watched):
    """A `_Watched` that binds as a method."""

    def __get__(self, instance: object, _: object = None) -> Any:
        return self if instance is None else functools.partial(self, instance)


def _watch_library(patches: Patches, module: ModuleType) -> None:
    """Wrap the functions that `_OF_LIBRARIES` lists for this module."""
    for path, uses in _OF_LIBRARIES[module.__name__].items():
        *inner, name = path.split(".")
        owner: Any = getattr(module, inner[0], None) if inner else module
        if (real := getattr(owner, name, None)) and not isinstance(real, _Watched):
            kind, home = (_WatchedMethod, module) if isinstance(owner, type) else (_Watched, owner)
            patches.set(owner, name, kind(real, uses, home.__name__, name))


def watch_libraries(when_imported: Callable[[str, Any], object], patches: Patches) -> None:
    """Wrap the functions in `_OF_LIBRARIES`, now or when each library is imported."""
    for name in _OF_LIBRARIES:
        when_imported(name, functools.partial(_watch_library, patches))


def _watching_environment(is_set: bool, real: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method of `os.environ` to report each variable used, except while all of them are being listed."""

    def watched(environment: Any, name: Any, *value: Any) -> Any:
        if environment is os.environ and type(name) is str and (listener := _listener()):
            frame = sys._getframe(1)
            is_whole = frame.f_code.co_name in ("__iter__", "copy")
            while frame.f_back and frame.f_globals.get("__name__") in _OF_MAPPINGS:
                frame = frame.f_back
            if not is_whole:
                _inside.is_busy = True
                try:
                    listener.on_variable(name, is_set, not is_library_file(frame.f_code.co_filename))
                finally:
                    _inside.is_busy = False
        return real(environment, name, *value)

    return watched


def _watching_listing(real: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `os.environ.__iter__` to report that the user's code searches all the variables.

    A copy is left out. It is mostly made for a subprocess, which would get the same variables without it.
    """

    def watched(environment: Any) -> Any:
        if environment is os.environ and (listener := _listener()):
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") == "collections.abc":
                frame = frame.f_back
            if not is_library_file(frame.f_code.co_filename) and frame.f_globals.get("__name__") != "os":
                listener.on_variable(ALL_VARIABLES, False, True)
        return real(environment)

    return watched


def watch_in_kernel(patches: Patches, namespace: dict[str, Any]) -> None:
    """Watch accesses in the kernel until `patches` is undone.

    That includes the separate `open` that IPython puts in the notebook's `namespace`.
    """
    global _users
    with _lock:
        _users += 1
        patches.on_undo(_leave)
        if not _in_kernel.are_applied:
            forget_folders()
            install(_in_kernel)
            watch_libraries(functools.partial(importer.patch_when_imported, patches=_in_kernel), _in_kernel)
            if ipython_.is_ipythons_open(usual := namespace.get("open")):
                _in_kernel.set(namespace, "open", _Watched(usual, _opens, "_io", "open"))


def _leave() -> None:
    """End one `watch_in_kernel`, and remove the wrappers if it was the last."""
    global _users
    with _lock:
        _users -= 1
        if not _users:
            _in_kernel.undo()


def install(patches: Patches) -> None:
    """Wrap `open`, the path functions of `os`, and `os.environ`."""
    usual = builtins.open
    watched = _Watched(usual, _opens, io.__name__, "open")
    for module in ("builtins", "io", "bz2", "tarfile"):  # the last two keep their own reference to `open`
        for name in [name for name, value in module_dict(sys.modules.get(module)).items() if value is usual]:
            patches.set(sys.modules[module], name, watched)
    for name, uses in _OF_OS.items():
        patches.set(os, name, watched := _Watched(real := getattr(os, name), uses, "os", name))
        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if real in functions:
                functions.add(watched)
                patches.on_undo(functions.discard, watched)
    for name in ("__getitem__", "__setitem__", "__delitem__"):
        patches.wrap(type(os.environ), name, functools.partial(_watching_environment, name != "__getitem__"))
    patches.wrap(type(os.environ), "__iter__", _watching_listing)
