"""Packs a value without the attributes and entries that cannot be sent, if its code is not seen to use them."""

import re
from collections.abc import Callable, Iterable, Mapping

from parallel_magics.errors import CannotSend
from parallel_magics.transfer import blame
from parallel_magics.transfer.callees import callees
from parallel_magics.transfer.pickling import Packed, Packing, pack

_MOST = 16  # the most objects to withhold from one value
# Code that mentions one of these names may use attributes without naming them.
_REFLECTION = frozenset({"vars", "__dict__", "deepcopy", "dump", "dumps", "asdict"})
_WHOLE_DICT = frozenset({"items", "values"})
_LOOKUP = re.compile(r"""\.(\w+)|\[(['"])(.*?)\2\]""")
Uses = Callable[[], tuple[Iterable[str], Iterable[str]]]


def pack_withholding(
    value: object, how: Packing, roots: Callable[[], Mapping[str, object]], uses: Uses, in_variables: bool = True
) -> Packed:
    """Like `pack`, but send `Withheld` for unsendable attributes and entries that the code does not seem to use.

    `uses` returns the names and strings of any code that uses the value without being part of it. Without
    `in_variables`, only parts of the roots themselves are withheld, and no part of a variable that they name.
    """
    errors: list[CannotSend] = []
    while True:
        try:
            packed = pack(value, how, roots)
            break
        except CannotSend as error:
            culprit = blame.culprit_of(error)
            if (
                not culprit
                or not _names_on(culprit.own_path)
                or not (in_variables or culprit.root in roots())
                or id(culprit.obj) in how.withheld
                or len(errors) == _MOST
            ):
                raise (errors[0] if errors and not culprit else error) from None
            errors.append(error)
            how.withheld[id(culprit.obj)] = str(error)
    if errors:
        words, strings = uses()
        code = callees([*roots().values(), *packed.variables.values()], words)
        used = (code.words - code.of_modules) | code.strings | set(strings)
        for each in errors:
            culprit = blame.culprit_of(each)
            assert culprit is not None
            hidden = _REFLECTION | (_WHOLE_DICT if culprit.own_path.endswith("]") else frozenset())
            if used.issuperset(_names_on(culprit.own_path)) or not hidden.isdisjoint(code.words):
                raise each
    return packed


def pack_what_can(value: object, how: Packing, roots: Callable[[], Mapping[str, object]]) -> Packed:
    """Pack a value without the parts that cannot be sent, to learn what the rest of it holds and uses."""
    while True:
        try:
            return pack(value, how, roots)
        except CannotSend as error:
            culprit = blame.culprit_of(error)
            if not culprit or id(culprit.obj) in how.withheld or len(how.withheld) == _MOST:
                raise
            how.withheld[id(culprit.obj)] = str(error)


def _names_on(path: str) -> list[str]:
    """Return the attribute names and string keys that code would have to use to follow this path."""
    path = re.sub(r"\.(__self__|<closure>\.\w+|func|args|keywords\[.*?\])|\(\.\.\., .*?\)", "", path)
    return [match[1] or match[3] for match in _LOOKUP.finditer(path)]
