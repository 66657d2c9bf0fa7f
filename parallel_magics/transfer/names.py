"""The names that a piece of code uses."""

import dis
import functools
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, ModuleType
from typing import NamedTuple

from parallel_magics.transfer.adapters import duckdb_

# Callers of these may hold variable names in strings: `eval("K + 1")`, `frame.query("x > @limit")`.
EVALUATORS = frozenset({"eval", "exec", "globals", "query", "evaluate", "get_type_hints"})
_WORD = re.compile(r"[^\W\d]\w*")


class Names(NamedTuple):
    """The names that some code reads, assigns, mentions and imports."""

    read: frozenset[str]
    written: frozenset[str]
    mentioned: frozenset[str]  # attributes and imports too
    imported: frozenset[str] = frozenset()
    attributes: frozenset[tuple[str, str]] = frozenset()  # a variable, and one that is read of it


def words(text: str) -> list[str]:
    return _WORD.findall(text)


def words_of_code(text: str, evaluated: bool) -> list[str]:
    """The variables that a string may stand for. It may be a model formula, with a `~`, or a query."""
    if evaluated or (" ~ " in text and len(text) < 500):
        return words(text)
    return duckdb_.tables_in(text)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _strings(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings(constant)


def strings_in(code: CodeType) -> Iterator[str]:
    return (text for part in nested_code(code) for text in _strings(part.co_consts))


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """The globals of `code` and of the functions, classes and comprehensions inside it."""
    parts = list(nested_code(code))
    mentioned = frozenset(name for part in parts for name in part.co_names)
    read, written, imported, attributes = set(), set(), set(), set()
    for part in parts:
        instructions = [each for each in dis.get_instructions(part) if each.opname != "EXTENDED_ARG"]
        for first, second in itertools.pairwise(instructions):
            if second.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM") and isinstance(first.argval, str):
                attributes.add((first.argval, second.argval))
        for instruction in instructions:
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                read.add(instruction.argval)
            elif instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                written.add(instruction.argval)
            elif instruction.opname == "IMPORT_NAME" and instruction.argval:
                imported.add(instruction.argval)
        for text in _strings(part.co_consts):
            read.update(words_of_code(text, not EVALUATORS.isdisjoint(mentioned)))
    return Names(
        read=frozenset(read),
        written=frozenset(written),
        mentioned=mentioned,
        imported=frozenset(imported),
        attributes=frozenset(attributes),
    )


def attribute_words(names: Names, namespace: Mapping[str, object]) -> frozenset[str]:
    """The words that may be attributes of an object, which `log` in `np.log` is not."""
    plain = {word for owner, word in names.attributes if not isinstance(namespace.get(owner), ModuleType)}
    return names.mentioned - ({word for _, word in names.attributes} - plain)


def globals_needed(names: Names, namespace: Mapping[str, object]) -> list[str]:
    """The variables of `namespace` that code with these names may read."""
    needed = {name for name in names.read if name in namespace}
    if not EVALUATORS.isdisjoint(names.mentioned):
        texts = [value for name in needed if isinstance(value := namespace[name], str)]
        needed.update(word for text in texts for word in words(text[:10_000]) if word in namespace)
    if "__subclasses__" in names.mentioned:
        needed.update(name for name, value in namespace.items() if isinstance(value, type))
    return sorted(needed - {"__builtins__", "__name__", "get_ipython"})


def submodules(module: ModuleType, mentioned: frozenset[str]) -> Iterator[ModuleType]:
    """The imported submodules that code reaches as attributes: `xml.dom.minidom` from `xml`."""
    for name in mentioned:
        if isinstance(child := sys.modules.get(f"{module.__name__}.{name}"), ModuleType) and child is not module:
            yield child
            yield from submodules(child, mentioned - {name})
