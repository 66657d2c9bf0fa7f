"""Summarises a function's bytecode: the names that it uses, and what it is seen to change."""

import dis
import functools
import inspect
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from parallel_magics.transfer.adapters import duckdb_

# Callers of these may hold variable names in strings: `eval("K + 1")`, `frame.query("x > @limit")`.
EVALUATORS = frozenset({"eval", "exec", "globals", "query", "evaluate", "get_type_hints"})
_WORD = re.compile(r"[^\W\d]\w*")
ADDS = ("append", "extend", "add", "update")  # the methods that add to a container
_LOADS_VARIABLE = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_GIVES_EXISTING = (*_LOADS_VARIABLE, "LOAD_ATTR", "BINARY_SUBSCR", "BINARY_OP", "FOR_ITER", "UNPACK", "STORE_FAST")
_STORES_INTO = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_FIELDS = {  # by instruction: the field of `Names` that gets its argument
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"), "read"),
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), "written"),
    "STORE_DEREF": "written_cells",
    "IMPORT_NAME": "imported",
    "STORE_ATTR": "stored_attributes",
}


class Names(NamedTuple):
    """The summary of some code, and of the functions, classes and comprehensions inside it."""

    read: frozenset[str]  # the globals that it reads, including those that its strings may name
    written: frozenset[str]  # the globals that it assigns or deletes
    mentioned: frozenset[str]  # all names, including attributes and imports
    imported: frozenset[str] = frozenset()
    attributes: frozenset[tuple[str, str]] = frozenset()  # pairs of a variable and an attribute read from it
    stored_into: frozenset[str] = frozenset()  # variables whose items it assigns or deletes: `d` for `d[k][0] = v`
    stored_attributes: frozenset[str] = frozenset()  # the attributes that it assigns: `f` for `pd.Series.f = g`
    given_attributes: frozenset[str] = frozenset()  # the globals at which those assignments start: `pd`
    own_attributes: frozenset[str] = frozenset()  # the attributes that it reads of its first parameter, `self`
    # Variables on which it calls a method and discards the result: `df` for the statement `df.drop(k, inplace=True)`.
    called_for_effect: frozenset[str] = frozenset()
    methods_for_effect: frozenset[str] = frozenset()  # those methods, unless they are called on `self`
    # The variable, and its attribute if any, through which it reaches a container that it adds to or stores into:
    # ("d", "") for `d[k].append(v)`, and ("self", "rows") for `self.rows[k] = v`.
    changed_through: frozenset[tuple[str, str]] = frozenset()
    aliases: frozenset[str] = frozenset()  # locals that are given an existing object: `row` for `row = rows[0]`
    written_cells: frozenset[str] = frozenset()  # the variables of closures that it assigns, as with `nonlocal`
    rereads_yielded: bool = False  # it uses a variable again after yielding it, and before assigning it
    changes_own: bool = False  # it assigns an item or attribute of `self`, or adds to one of its attributes


def words(text: str) -> list[str]:
    """Return every word in the text that could be a Python name."""
    return _WORD.findall(text)


def words_of_code(text: str, evaluated: bool) -> list[str]:
    """Return the variable names that a string may refer to, as evaluated code, a model formula or a DuckDB query."""
    if evaluated or (" ~ " in text and len(text) < 500):
        return words(text)
    return duckdb_.tables_in(text)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield this code, and that of every function, class and comprehension inside it."""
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
    """Yield the string constants of this code and of the code nested in it.

    They may name a variable, as in `eval("K + 1")`, or a file that the code uses.
    """
    return (text for part in nested_code(code) for text in _strings(part.co_consts))


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Return the names that the code uses and changes. The result is cached, since reading bytecode is slow."""
    found: defaultdict[str, set[Any]] = defaultdict(set)
    parts = list(nested_code(code))
    mentioned = frozenset(name for part in parts for name in part.co_names)
    steps = [[each for each in dis.get_instructions(part) if each.opname != "EXTENDED_ARG"] for part in parts]
    for each in steps:
        _note_names(each, found)
    read = found.pop("read", set())
    for text in strings_in(code):
        read.update(words_of_code(text, not EVALUATORS.isdisjoint(mentioned)))
    own = code.co_varnames[0] if code.co_argcount else ""
    triples = zip(steps[0], steps[0][1:], steps[0][2:], strict=False)
    uses = [(after, last) for each, after, last in triples if _loads(each, own)]
    stores = own in found["stored_into"] or any(after.opname in ("STORE_ATTR", "COPY") for after, _ in uses)
    return Names(
        read=frozenset(read),
        written=frozenset(found.pop("written", ())),
        mentioned=mentioned,
        own_attributes=frozenset(str(after.argval) for after, _ in uses),
        rereads_yielded=bool(code.co_flags & inspect.CO_GENERATOR) and _rereads_yielded(steps[0]),
        changes_own=stores or any("LOAD" in last.opname and last.argval in ADDS for _, last in uses),
        **{field: frozenset(names) for field, names in found.items()},
    )


def _note_names(steps: list[dis.Instruction], found: defaultdict[str, set[Any]]) -> None:
    """Add the names that one code object uses to `found`, under the fields of `Names`."""
    stores = {step.positions[::2] for step in steps if step.positions and step.opname in _STORES_INTO}
    pairs = list(itertools.pairwise(steps))
    dropped = {
        step.positions[::2]
        for step, after in pairs
        if step.positions and step.opname.startswith("CALL") and after.opname == "POP_TOP"
    }
    for step, after in pairs if dropped else ():
        is_receiver = after.opname in _LOADS_ATTRIBUTE and step.opname.startswith(_LOADS_VARIABLE)
        if is_receiver and step.positions and step.positions[::2] in dropped:
            found["called_for_effect"].update(_strings([step.argval]))
            found["methods_for_effect"].update([after.argval] * ("self" not in _strings([step.argval])))
    additions = {
        after.positions[::2]
        for step, after in pairs
        if after.positions and after.opname in _LOADS_ATTRIBUTE and after.argval in ADDS
        if not step.opname.startswith(_LOADS_VARIABLE)
    }
    changes = additions | stores
    for step, after in pairs:
        if changes and step.opname.startswith(_LOADS_VARIABLE) and step.positions and step.positions[::2] in changes:
            attribute = after.argval if after.opname == "LOAD_ATTR" else ""
            found["changed_through"].update((name, attribute) for name in _strings([step.argval]))
        if after.opname.startswith("STORE_FAST") and step.opname.startswith(_GIVES_EXISTING):
            found["aliases"].update(_strings([after.argval]))
    previous, root = None, None
    for step in steps:
        operation, name = step.opname, step.argval
        if operation in _FIELDS and name:
            found[_FIELDS[operation]].add(name)
        if operation in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM") and isinstance(previous, str):
            found["attributes"].add((previous, name))
        if stores and "LOAD" in operation and step.positions and step.positions[::2] in stores:
            # this variable is loaded where the assignment's target begins
            found["stored_into"].update(_strings([name]))
        if operation == "STORE_ATTR" and root:
            found["given_attributes"].add(root)
        if operation != "LOAD_ATTR":
            root = name if operation in ("LOAD_GLOBAL", "LOAD_NAME") else None
        previous = name


def _rereads_yielded(steps: list[dis.Instruction]) -> bool:
    """Return whether a generator's later lines use a variable that it has yielded, and so may see changes to it."""
    yielded: set[str] = set()
    for step, after in itertools.pairwise(steps):
        names = set(_strings([step.argval]))
        if step.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            yielded -= names
        elif step.opname.startswith(_LOADS_VARIABLE) and after.opname == "YIELD_VALUE":
            yielded |= names
        elif step.opname.startswith(_LOADS_VARIABLE) and names & yielded:
            return True
    return False


def _loads(step: dis.Instruction, name: str) -> bool:
    """Return whether the instruction leaves this local on top of the stack. Newer Pythons load two at once."""
    last = step.argval[-1] if type(step.argval) is tuple and step.argval else step.argval
    return ("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF") and last == name


def attribute_words(names: Names, namespace: Mapping[str, object]) -> frozenset[str]:
    """Return the mentioned names except those used only as a module's attribute, such as `log` in `np.log`.

    The rest may name methods of the user's classes, which the code may therefore call.
    """
    plain = {word for owner, word in names.attributes if not isinstance(namespace.get(owner), ModuleType)}
    return names.mentioned - ({word for _, word in names.attributes} - plain)


def globals_needed(names: Names, namespace: Mapping[str, object]) -> list[str]:
    """Return the variables of `namespace` that code with these names may read."""
    needed = {name for name in names.read if name in namespace}
    if not EVALUATORS.isdisjoint(names.mentioned):
        texts = [value for name in needed if isinstance(value := namespace[name], str)]
        needed.update(word for text in texts for word in words(text[:10_000]) if word in namespace)
    if "__subclasses__" in names.mentioned:
        needed.update(name for name, value in namespace.items() if isinstance(value, type))
    return sorted(needed - {"__builtins__", "__name__", "get_ipython"})


def submodules(module: ModuleType, mentioned: frozenset[str]) -> Iterator[ModuleType]:
    """Yield the imported submodules that code reaches as attributes, such as `xml.dom.minidom` from `xml`.

    A worker must import these too, since importing the parent does not always load them.
    """
    for name in mentioned:
        if isinstance(child := sys.modules.get(f"{module.__name__}.{name}"), ModuleType) and child is not module:
            yield child
            yield from submodules(child, mentioned - {name})


def changed_in_place(names: Names, methods: Container[str] = ADDS) -> set[str]:
    """Return the variables that the code stores into, or on which it calls one of these methods.

    This shows without running a function that it changes a shared container, as `seen.add(x)` does.
    """
    return {*names.stored_into, *(name for name, word in names.attributes if word in methods)}


def is_special(name: str) -> bool:
    """Return whether a variable is Python's own, such as `__name__` or `__warningregistry__`.

    Such a variable is left out when looking for what the user's code has changed.
    """
    return name[:2] == "__" == name[-2:]
