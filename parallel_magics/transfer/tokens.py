"""Tokens that identify a notebook function or class across processes, and from one job to the next."""

import itertools
import os
import weakref
from typing import Any

Token = tuple[int, int]  # the process that made the definition, and a serial number

_serial = itertools.count()
_SALT = int.from_bytes(os.urandom(6)) << 32  # a worker on another machine may have the kernel's pid
_tokens: dict[int, tuple[Token, weakref.ref[Any]]] = {}
_definitions: weakref.WeakValueDictionary[Token, Any] = weakref.WeakValueDictionary()


def origin() -> int:
    """Return the number that identifies this process in tokens."""
    return _SALT | os.getpid()


def pid_of(process: int) -> int:
    """Return the process ID within a number from `origin`.

    A worker learns the kernel's pid in this way, so that `multiprocessing` can name the kernel as its parent.
    """
    return process & 0xFFFFFFFF


def token_of(definition: object) -> Token:
    """Return the token of a function or class, giving it a new one at first use."""
    if (entry := _tokens.get(id(definition))) is None:  # if two threads race, the first one wins
        entry = _tokens.setdefault(id(definition), _entry(definition, (origin(), next(_serial))))
        _definitions.setdefault(entry[0], definition)
    return entry[0]


def _entry(definition: object, token: Token) -> tuple[Token, weakref.ref[Any]]:
    """Return an entry for `_tokens` that removes itself when the definition is freed."""
    key, forget = id(definition), _tokens.pop
    return token, weakref.ref(definition, lambda _: forget(key, None))


def adopt(definition: object, token: Token) -> None:
    """Register `definition` as this process's copy for `token`, so that `token_of` gives it the original's token."""
    _tokens[id(definition)] = _entry(definition, token)
    _definitions.setdefault(token, definition)


def make_own() -> None:
    """Treat all adopted definitions as if this process had made them, so that it can send them on to its workers."""
    for key, (token, _) in list(_tokens.items()):
        if token[0] != origin():
            _tokens.pop(key, None)


def find(token: Token) -> Any:
    """Return this process's function or class for a token, or None if it has none.

    With it, a class that a worker sends back becomes the notebook's own, and a worker reuses an earlier job's copy.
    """
    return _definitions.get(token)


def is_adopted(definition: object) -> bool:
    """Return whether the definition was rebuilt here from another process's original.

    A worker sends such a class back as its token alone, so that results are instances of the notebook's own class.
    """
    return id(definition) in _tokens and _tokens[id(definition)][0][0] != origin()


def living() -> frozenset[Token]:
    """Return the tokens of the definitions that still exist. Iterate over a copy, as other threads may add some.

    Workers are told these, and free the `per_worker` objects whose factories are gone.
    """
    return frozenset(entry.key for entry in _definitions.valuerefs() if entry() is not None)
