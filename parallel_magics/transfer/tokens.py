"""Tokens, by which a worker knows the same notebook definition from one job to the next."""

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
    """What stands for this process."""
    return _SALT | os.getpid()


def pid_of(process: int) -> int:
    return process & 0xFFFFFFFF


def token_of(definition: object) -> Token:
    if id(definition) not in _tokens:
        adopt(definition, (origin(), next(_serial)))
    return _tokens[id(definition)][0]


def adopt(definition: object, token: Token) -> None:
    """Note that `definition` is this process's version of the one that `token` stands for."""
    key, forget = id(definition), _tokens.pop
    _tokens[key] = token, weakref.ref(definition, lambda _: forget(key, None))
    _definitions.setdefault(token, definition)


def find(token: Token) -> Any:
    return _definitions.get(token)


def is_adopted(definition: object) -> bool:
    return id(definition) in _tokens and _tokens[id(definition)][0][0] != origin()


def living() -> frozenset[Token]:
    return frozenset(_definitions)
