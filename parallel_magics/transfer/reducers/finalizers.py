"""Refuses objects that remove files when they are freed, since the first copy to go would take the other's files."""

from types import FunctionType
from typing import NoReturn

from parallel_magics.transfer.kinds import by_type
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.recipes import Refused

_REMOVING = frozenset({"remove", "unlink", "rmdir", "rmtree"})


@by_type
def removes_files(cls: type) -> bool:
    """Return whether the class's `__del__` visibly removes files, itself or through another of its methods."""
    words = set(_words_in(cls, "__del__"))
    return not _REMOVING.isdisjoint(words.union(*(_words_in(cls, word) for word in words)))


def _words_in(cls: type, method: str) -> frozenset[str]:
    """Return the names that a method's code mentions, among which `removes_files` looks for calls that remove."""
    function = next((vars(base)[method] for base in cls.__mro__ if method in vars(base)), None)
    return names_in(function.__code__).mentioned if isinstance(function, FunctionType) else frozenset()


def refuse(obj: object) -> NoReturn:
    raise Refused(f"a {type(obj).__name__} that removes its files when it is freed", "Use its path instead.")
