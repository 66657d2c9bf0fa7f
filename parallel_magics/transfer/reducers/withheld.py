"""A worker's substitute for an attribute or entry that cannot be sent, and that the code does not seem to use."""

from typing import Any, NoReturn

from parallel_magics.errors import CannotSend

_OPERATIONS = """getattr setattr call iter next len bool getitem setitem contains enter exit str format fspath add radd
    eq ne repr"""
_touched: list[str] = []


class Withheld:
    """A placeholder that raises `CannotSend` on attribute access, a call, or any other of the `_OPERATIONS`.

    The use is also recorded, in case the user's code catches the error.
    """

    __slots__ = ("_why",)
    _why: str

    def __init__(self, why: str) -> None:
        object.__setattr__(self, "_why", why)

    def __reduce__(self) -> Any:
        return Withheld, (self._why,)

    def refuse(self) -> NoReturn:
        """Raise the error that says why the original could not be sent. The pickler calls this on meeting one."""
        raise CannotSend(self._why)


def _refuse(self: Withheld, *arguments: Any) -> NoReturn:
    """Record that a `Withheld` was used, and raise `CannotSend`. This serves as each of its special methods."""
    if arguments and type(arguments[0]) is str and arguments[0].startswith("__"):  # a library probes for a protocol
        raise AttributeError(arguments[0])
    _touched.append(why := object.__getattribute__(self, "_why"))
    raise CannotSend(why)


for _name in _OPERATIONS.split():
    setattr(Withheld, f"__{_name}__", _refuse)


def forget_touches() -> None:
    """Clear the record of used `Withheld` objects before a block, so that it is not blamed for earlier uses."""
    _touched.clear()


def raise_if_touched() -> None:
    """Raise `CannotSend` if a `Withheld` has been used, even if the user's code caught the error then."""
    if _touched:
        raise CannotSend(_touched.pop())
