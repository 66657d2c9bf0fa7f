"""Keeps API keys and passwords off the disk: cuts them out of a record, and restores them when the record is read."""

import functools
import itertools
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any
from urllib.parse import quote, quote_plus

from parallel_magics.jobs.store.digests import digest
from parallel_magics.transfer.attributes import attributes_of

_NAME = re.compile(r"key|token|secret|pass(?:w|phrase|$)|pwd|auth|credential|cookie", re.IGNORECASE)
# These match the names of environment variables: a sure secret, a secret or a setting, and a sure setting.
_OF_A_SECRET = re.compile(
    r"secret|pass(?:w|phrase)|(?<![a-z])pass$|pwd|credential|cookie|(?:api|access|auth|private)_?(?:key|token)", re.I
)
_OF_EITHER = re.compile(r"(?:keys?|tokens?|auth|authorization)(?![a-z])", re.IGNORECASE)
_OF_A_SETTING = re.compile(r"_(?:col|columns?|count|enabled|field|length|limit|method|mode|size|type)$", re.IGNORECASE)
# A value that no service would issue as a key: a short one, a few words, or a file's name.
_PLAIN = re.compile(r".{,11}|[a-z_., ]+\d{,4}|.*\.[a-z]{2,7}", re.IGNORECASE)
_LOOK = re.compile(rb"(?:Bearer|Basic) \S+|(?:sk|hf|gh[a-z]|xox[a-z])[-_][\w-]{8,}|AKIA\w+|\w+://\S*:\S+@\S+")
_CREDENTIALS = re.compile(rb"[Aa]uthorization|Bearer |[Aa]pi[-_]?[Kk]ey|[?&](?:key|\w*token)=|[Ss]et-[Cc]ookie")
_SPACE = re.compile(rb"\s|%20|\w\+\w+\+\w")  # also as it is quoted in a URL
_SHORTEST, _LONGEST = 6, 8192  # the lengths of the strings that are collected
_MOST_STEPS = 1000  # the objects to visit in each variable
_MOST_TEXTS = 200  # the strings to search a record for: this many secrets, and as many others
_WIDEST = 50  # the values to look at in each object


def _inside(obj: Any) -> Iterator[tuple[str, Any]]:
    """Yield the values that an object holds, each with a name.

    In a short tuple, such as an HTTP header's name and value, the first string names the others.
    """
    if isinstance(obj, dict):
        yield from ((key if isinstance(key, str) else "", value) for key, value in obj.items())
    elif isinstance(obj, list | tuple | set | frozenset):
        is_pair = isinstance(obj, tuple) and len(obj) <= 3 and obj and isinstance(obj[0], str | bytes)
        yield from ((repr(obj[0]) if is_pair and n else "", each) for n, each in enumerate(obj))  # type: ignore[index]
    elif isinstance(obj, FunctionType):
        code, defaults = obj.__code__, obj.__defaults__ or ()
        yield from zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)
        yield from (obj.__kwdefaults__ or {}).items()
        for name, cell in zip(code.co_freevars, obj.__closure__ or (), strict=True):
            yield from ((name, each) for each in _contents(cell))
    elif isinstance(obj, functools.partial):
        yield from (("", obj.func), ("", obj.args), ("", obj.keywords))
    elif isinstance(obj, MethodType):
        yield "", obj.__self__
    elif not isinstance(obj, ModuleType):
        yield from attributes_of(obj).items()


def _contents(cell: Any) -> list[Any]:
    """Return a closure cell's value in a list, or an empty list if it has none."""
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _texts(name: str, root: object) -> Iterator[tuple[bytes, bool]]:
    """Yield the strings that a limited search of `root` finds, each with whether its name or text suggests a secret."""
    queue, seen = deque([(bool(_NAME.search(name)), root)]), set[int]()
    for _ in range(_MOST_STEPS):
        if not queue:
            return
        is_named, obj = queue.popleft()
        if isinstance(obj, str | bytes):
            if _SHORTEST <= len(obj) <= _LONGEST:
                text = obj.encode(errors="surrogatepass") if isinstance(obj, str) else obj
                yield text, is_named or bool(_LOOK.fullmatch(text))
        elif id(obj) not in seen:
            seen.add(id(obj))
            passes_on = is_named and isinstance(obj, list | tuple | dict | set)
            held = itertools.islice(_inside(obj), _WIDEST)
            queue += ((passes_on or bool(_NAME.search(str(label))), each) for label, each in held)


def _in_urls(text: bytes) -> set[str]:
    """Return the forms that the text may take when it is quoted in a URL."""
    return {quote(text), quote(text, safe=""), quote_plus(text)}


def _unlikeness(text: bytes) -> tuple[bool, bool, int]:
    """Rank a string by how unlike a key it looks. Prose comes last, even under a name such as `keywords`."""
    return not _LOOK.fullmatch(text), bool(_SPACE.search(text)), -len(text)


def may_be_secret(name: str, value: str) -> bool:
    """Return whether anything in an environment variable's name or value suggests a secret. `PWD` is a folder.

    Such a value is cut out of records, and is never stored as a hash that is quick to compute.
    """
    is_named = bool(_NAME.search(name)) and name not in ("PWD", "OLDPWD")
    return is_named or bool(_LOOK.fullmatch(value.encode(errors="surrogateescape")))


def is_secret_variable(name: str, value: str) -> bool:
    """Return whether an environment variable is a key or a password, so that a change to it does not affect results.

    A name such as `SORT_KEY` or `SERVICE_KEY` does not tell, so then the value decides.
    """
    if not may_be_secret(name, value) or _OF_A_SETTING.search(name):
        return False
    is_plain = _PLAIN.fullmatch(value) and not _LOOK.fullmatch(value.encode(errors="surrogateescape"))
    return bool(_OF_A_SECRET.search(name) or (_OF_EITHER.search(name) and not (value and is_plain)))


def has_credentials(data: bytes) -> bool:
    """Return whether the data may hold an HTTP request's credentials, in a form that could not be cut out."""
    return bool(_CREDENTIALS.search(data))


class Secrets:
    """Collects the strings of a job's shared data and the environment's keys, to cut them out of records."""

    def __init__(self, values: Mapping[str, object], literals: Iterable[str]) -> None:
        of_environment = {name: value for name, value in os.environ.items() if may_be_secret(name, value)}
        found = [each for name, value in {**of_environment, **values}.items() for each in _texts(name, value)]
        found += [each for text in literals for each in _texts("", text) if each[1]]
        found += [(form.encode(), True) for text, is_secret in found if is_secret for form in _in_urls(text)]
        likeliest = sorted({text for text, is_secret in found if is_secret}, key=_unlikeness)[:_MOST_TEXTS]
        self._secret = sorted(likeliest, key=len, reverse=True)
        others = itertools.islice(dict.fromkeys(text for text, is_secret in found if not is_secret), _MOST_TEXTS)
        self._all = sorted({*self._secret, *others}, key=len, reverse=True)
        self._by_digest = {digest(text): text for text, _ in found}

    def are_in(self, text: str) -> bool:
        """Return whether the text holds any of the collected strings, or credentials.

        A loop's temporary that does is not saved with its iteration.
        """
        data = text.encode(errors="surrogatepass")
        return any(map(data.__contains__, self._all)) or has_credentials(data)

    def cut(self, data: bytes, strictly: bool) -> list[bytes] | None:
        """Split the data at each secret, and return the parts with each secret replaced by its digest.

        Return None if there is no secret in it. With `strictly`, every collected string is treated as a secret.
        """
        if not (found := list(filter(data.__contains__, self._all if strictly else self._secret))):
            return None
        pieces = re.split(b"(" + b"|".join(map(re.escape, found)) + b")", data)
        pieces[1::2] = map(digest, pieces[1::2])
        return pieces

    def restore(self, pieces: list[bytes]) -> bytes:
        """Join what `cut` returned, with the secrets put back. Raise `LookupError` if this kernel lacks one."""
        if not all(each in self._by_digest for each in pieces[1::2]):
            raise LookupError("a key or password in it has changed")
        return b"".join(self._by_digest[piece] if n % 2 else piece for n, piece in enumerate(pieces))
