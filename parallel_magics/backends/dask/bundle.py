"""Packs the source files and settings that a job needs on a machine that shares no disk with the kernel."""

import ast
import functools
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from pathlib import Path
from typing import NamedTuple

import psutil

from parallel_magics.transfer.origin import is_library_file, module_dict, own_file
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker.environment.context import Context
from parallel_magics.worker.environment.imports import Sources

_MOST_BYTES = 20 << 20
_NOT_NEEDED = {"__main__", "ipykernel", "parallel_magics", *sys.stdlib_module_names}
_OF_A_MACHINE = {"CUDA_VISIBLE_DEVICES", "PATH", "PYTHONPATH", "PYTHONHASHSEED", "LD_LIBRARY_PATH"}


class Bundle(NamedTuple):
    """The context, sources and requirements that go with a job to another machine."""

    context: bytes
    sources: Sources
    packages: set[str]  # the packages that must be installed on the machine


class _File(NamedTuple):
    """One source file of the user's own, and the packages that it imports."""

    source: bytes
    imports: set[str]
    imports_at_once: set[str]  # those imported by top-level statements, without which the file cannot load


def _imported(nodes: "Iterator[ast.AST] | list[ast.stmt]") -> set[str]:
    """Return the top-level packages that these nodes import, ignoring relative imports."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names}


@functools.lru_cache(maxsize=4096)
def _read(file: Path, stamp: object) -> _File:
    """Read a source file and find its imports. `stamp` only serves to invalidate the cache."""
    source = file.read_bytes()
    with suppress(SyntaxError, ValueError):
        tree = ast.parse(source)
        return _File(source=source, imports=_imported(ast.walk(tree)), imports_at_once=_imported(tree.body))
    return _File(source=source, imports=set(), imports_at_once=set())


def _place_of(name: str) -> list[Path] | None:
    """Return the file or folders of a top-level module, imported or not, or None if the kernel cannot find it."""
    if name in sys.modules:
        attributes = module_dict(sys.modules[name])
        file, folders = attributes.get("__file__"), attributes.get("__path__")
    elif spec := PathFinder.find_spec(name):
        file, folders = spec.origin, spec.submodule_search_locations
    else:
        return None
    return [Path(each).absolute() for each in folders or ([file] if file else ())] or None


def _own_files(name: str) -> dict[str, Path]:
    """Return the source files of one of the user's own packages, by module name.

    The result is empty for a library, and for a package with compiled parts, which must be installed like one.
    """
    found = {}
    for place in _place_of(name) or ():
        if is_library_file(f"{place}{os.sep}") or name in _NOT_NEEDED:
            return {}
        for file in _walk(place):
            if file.name.endswith(tuple(EXTENSION_SUFFIXES)):
                return {}
            parts = file.relative_to(place).with_suffix("").parts if file != place else ()
            if file.suffix == ".py":
                found[".".join((name, *parts)).removesuffix(".__init__")] = file
    return found


def _walk(place: Path) -> Iterator[Path]:
    """Yield the files of a module or package.

    A subfolder may hold a million images, so it is entered only if it has an `__init__.py` or a module came from it.
    """
    if not place.is_dir():
        yield from [place] if place.exists() else ()
        return
    used = [file for module in list(sys.modules.values()) if (file := own_file(module))]

    def holds_modules(folder: str) -> bool:
        return os.path.exists(f"{folder}__init__.py") or any(file.startswith(folder) for file in used)

    for folder, inner, files in os.walk(place):
        inner[:] = [name for name in inner if holds_modules(os.path.join(folder, name, ""))]
        yield from (Path(folder, name) for name in files)


def _sources(names: list[str]) -> tuple[dict[str, tuple[str, bytes]], dict[str, _File]]:
    """Collect the user's own packages among `names`, and those that they import, up to the size limit.

    Return each module's path and source, and its `_File`, both by module name. Earlier names take priority.
    """
    sources, files, seen, room = {}, {}, set(), _MOST_BYTES
    while names:
        if (top := names.pop(0).partition(".")[0]) in seen:
            continue
        seen.add(top)
        found = {name: (path, path.stat()) for name, path in _own_files(top).items()}
        if (size := sum(facts.st_size for _, facts in found.values())) <= room:
            room -= size
            for name, (path, facts) in found.items():
                files[name] = _read(path, (facts.st_mtime_ns, facts.st_size))
                sources[name] = str(path), files[name].source
                names[:0] = files[name].imports - seen
    return sources, files


@functools.cache
def _first_environment() -> dict[str, str]:
    """Return the environment variables with which the kernel was started."""
    return psutil.Process().environ()


def pack_for(pickled: bytes, shared: SharedData) -> Bundle:
    """Build a job's bundle from its pickled `Context` and its shared data.

    Of the environment variables, only those set since the kernel started are included.
    """
    context: Context = pickle.loads(pickled)
    sources, files = _sources([*shared.own_modules, *sorted(shared.required), *context.own_modules])
    wanted = {name.partition(".")[0] for name in shared.required}
    wanted.update(*(files[name].imports_at_once for name in shared.own_modules if name in files))
    sent = {name.partition(".")[0] for name in sources}
    first = _first_environment()
    is_remote = context._replace(
        is_remote=True,
        path=[],
        environment={k: v for k, v in context.environment.items() if first.get(k) != v and k not in _OF_A_MACHINE},
        own_modules={name: each for name, each in context.own_modules.items() if name in sources},
        settings={name: each for name, each in context.settings.items() if not name.startswith("multiprocess")},
    )
    packages = {name for name in wanted - sent - _NOT_NEEDED if _place_of(name)}
    return Bundle(context=pickle.dumps(is_remote, 5), sources=Sources(sources), packages=packages)
