"""Reducers for open files and databases, which are reopened read-only in the receiver, or else refused."""

import gc
import io
import os
import stat
import sys
from pathlib import Path
from typing import IO, Any

from parallel_magics import system
from parallel_magics.transfer import scope
from parallel_magics.transfer.adapters import cpython
from parallel_magics.transfer.recipes import Recipe, Refused


def closed_after_job(handle: Any) -> Any:
    """Have the handle closed after the job, since one left open in a worker could lock the user out of a file."""
    scope.current.get().closers.append(handle.close)
    return handle


def _path_of(file: IO[Any]) -> str:
    """Return the path at which this same file can be opened now. Raise `Refused` if there is none."""
    facts = os.fstat(file.fileno())
    if not stat.S_ISREG(facts.st_mode):
        raise Refused("a pipe or a device")
    for path in (file.name, system.files.path_of(file.fileno())):  # the working directory may have changed
        if not isinstance(path, int):
            real = os.path.realpath(os.fsdecode(path))
            if os.path.exists(real) and os.path.samestat(os.stat(real), facts):
                return real
    raise Refused(f"an open file that has been deleted or replaced ({file.name!r})")


def reduce_file(file: Any) -> Recipe | None:
    """Send a file as its path and position, to reopen for reading. Raise `Refused` if that would not match it."""
    raw = file
    for layer in ("buffer", "raw"):
        raw = getattr(raw, layer, raw)
    if not isinstance(raw, io.FileIO):
        raise Refused("a stream that is not a plain file")
    text = (file.encoding, file.errors) if isinstance(file, io.TextIOWrapper) else None
    if file.closed:
        return _closed_file, (raw.name, raw.mode, text and (*text, getattr(file, "mode", raw.mode)))
    if file.writable():
        raise Refused(f"a file open for writing ({raw.name!r})")
    path = _path_of(file)
    try:
        position = file.tell()
    except OSError:
        raise Refused(f"a text file that is being iterated over ({raw.name!r})") from None
    return _reopen_file, (path, raw.name, position, text, cpython.newline_mode(file) if text else None)


def _closed_file(name: str, mode: str, text: tuple[str, str, str] | None) -> Any:
    """Return a closed file object with this name and mode, without touching the file itself.

    `text` has the encoding, the error handler and the mode of a text file.
    """
    with open(os.open(os.devnull, os.O_RDWR), mode) as binary:
        file: Any = binary
        file.raw.name = name
        if text:
            file = io.TextIOWrapper(file, *text[:2])
            file.mode = text[2]
        return file


def _reopen_file(path: str, name: str, position: int, text: tuple[str, str] | None, newline: str | None) -> Any:
    raw = io.FileIO(path)
    raw.name = name
    file: Any = io.BufferedReader(raw)
    if text:
        file = io.TextIOWrapper(file, *text, newline=newline)
        file.mode = "r"
    file.seek(position)
    return closed_after_job(file)


def reduce_zip(archive: Any) -> Recipe:
    if archive.mode != "r":
        raise Refused(f"a zip file open for writing ({archive.filename!r})")
    if archive.fp is None:
        raise Refused(f"a closed zip file ({archive.filename!r})")
    return _reopen_zip, (type(archive), archive.fp, archive.pwd)


def _reopen_zip(cls: type, file: IO[bytes], password: bytes | None) -> Any:
    archive = cls(file)
    archive.pwd = password
    return archive


def reduce_sqlite(connection: Any) -> Recipe:
    """Send a connection as its file and settings, to reopen read-only. Refuse one whose queries could then differ."""
    cursor = connection.cursor()
    cursor.row_factory = None
    files = {os.fsdecode(name): os.fsdecode(file) for _, name, file in cursor.execute("pragma database_list")}
    if not files["main"]:
        raise Refused("an in-memory database")
    if connection.in_transaction:
        raise Refused(f"a database with an open transaction ({files['main']!r})", "Commit it first.")
    if files.keys() - {"temp"} != {"main"} or cursor.execute("select 1 from sqlite_temp_master").fetchall():
        raise Refused(f"a connection with attached or temporary tables ({files['main']!r})")
    functions = [(os.fsdecode(row[0]), row[1]) for row in cursor.execute("pragma function_list")]
    built_in = {name for name, is_built_in in functions if is_built_in} - {"like"}  # a pragma replaces that one
    if replaced := {name for name, is_built_in in functions if not is_built_in} & built_in:
        raise Refused(f"a connection on which SQL's `{min(replaced)}` is replaced ({files['main']!r})")
    [(ignores_case,)] = cursor.execute("select 'a' like 'A'")
    [(reverses,)] = cursor.execute("pragma reverse_unordered_selects")
    pragmas = f"pragma case_sensitive_like = {1 - ignores_case}; pragma reverse_unordered_selects = {reverses}"
    factories = connection.row_factory, connection.text_factory
    return _reopen_sqlite, (files["main"], _detected_types(cursor), pragmas, *factories)


def _detected_types(cursor: Any) -> int:
    """Work out a connection's `detect_types`, which it does not expose, by trying a converter of each kind."""
    sqlite3 = sys.modules["sqlite3"]
    before, marker = dict(sqlite3.converters), object()
    sqlite3.converters.update(INT=lambda _: marker, INTEGER=lambda _: marker)
    try:
        row = cursor.execute('select rootpage, 1 as "x [int]" from sqlite_master').fetchall() or [(0, 0)]
    finally:
        sqlite3.converters.clear()
        sqlite3.converters.update(before)
    flags = sqlite3.PARSE_DECLTYPES, sqlite3.PARSE_COLNAMES
    return sum(flag for flag, value in zip(flags, row[0], strict=True) if value is marker)


def _reopen_sqlite(path: str, detect_types: int, pragmas: str, row_factory: Any, text_factory: Any) -> Any:
    import sqlite3

    connection = sqlite3.connect(f"{Path(path).as_uri()}?mode=ro", uri=True, detect_types=detect_types)
    connection.executescript(pragmas)
    connection.row_factory, connection.text_factory = row_factory, text_factory
    return closed_after_job(connection)


def reduce_hdf5(node: Any) -> Recipe:
    """Send an HDF5 file, group or dataset as its file and its name there, to reopen for reading."""
    if not node:
        raise Refused("part of a closed HDF5 file")
    file = node.file
    if file.mode != "r":
        raise Refused(f"part of an HDF5 file open for writing ({file.filename!r})", 'Open it with mode "r".')
    if file.driver == "fileobj" and node.name is not None:
        return _reopen_hdf5, (_file_shown_as(file.filename), False, None if isinstance(node, type(file)) else node.name)
    if file.driver not in ("sec2", "stdio", "windows") or node.name is None:
        raise Refused("an HDF5 object that has no path on disk")
    path = system.files.path_of(file.id.get_vfd_handle()) if file.driver != "stdio" else ""
    path = path if os.path.isfile(path) else os.path.abspath(file.filename)
    return _reopen_hdf5, (path, file.swmr_mode, None if isinstance(node, type(file)) else node.name)


def _file_shown_as(text: str) -> Any:
    """Find the open file object with this `repr`, which is all that h5py exposes of the file object that it holds."""
    objects = gc.get_objects()
    types = {cls for cls in set(map(type, objects)) if issubclass(cls, io.RawIOBase | io.BufferedIOBase)}
    found = [obj for obj in objects if type(obj) in types and _is_shown_as(obj, text) and not obj.closed]
    if len({_path_of(each) if isinstance(each, io.BufferedReader | io.FileIO) else id(each) for each in found}) != 1:
        raise Refused(f"an HDF5 file that was opened through a file object ({text})", "Open it by its path.")
    return found[0]


def _is_shown_as(file: object, text: str) -> bool:
    return repr(file).encode("ascii", "replace").decode() == text


def _reopen_hdf5(path: Any, swmr: bool, name: str | None) -> Any:
    import h5py

    file = closed_after_job(h5py.File(path, "r", swmr=swmr))
    return file if name is None else file[name]


def reduce_lmdb(environment: Any) -> Recipe:
    flags = environment.flags()
    if not flags["readonly"]:
        raise Refused(f"an LMDB store open for writing ({environment.path()!r})", "Pass readonly=True.")
    kept = {name: flags[name] for name in ("subdir", "lock", "readahead", "meminit")}
    return _reopen_lmdb, (os.path.abspath(environment.path()), tuple(kept.items()))


def _reopen_lmdb(path: str, flags: tuple[tuple[str, bool], ...]) -> Any:
    import lmdb

    return closed_after_job(lmdb.open(path, readonly=True, max_dbs=128, **dict(flags)))
