"""Answers the planner's questions about the notebook's variables, without running any of the user's statements."""

import ast
import builtins
import functools
import io
from collections import ChainMap, deque
from collections.abc import Container, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, field
from types import BuiltinMethodType, CodeType, ModuleType
from typing import Any, NamedTuple

from parallel_magics.errors import CannotSend
from parallel_magics.loops.analysis.usage import calls_in, remembered, usage, walk
from parallel_magics.transfer.adapters import duckdb_
from parallel_magics.transfer.adapters.instances import peek_attributes
from parallel_magics.transfer.callees import Callees, callees
from parallel_magics.transfer.kinds import ATOMS, dataframe_types, is_value_type, loaded
from parallel_magics.transfer.names import attribute_words, names_in
from parallel_magics.transfer.origin import is_users
from parallel_magics.transfer.pickling import Packing
from parallel_magics.transfer.tracking import trees
from parallel_magics.transfer.tracking.changes import Watch
from parallel_magics.transfer.tracking.state import objects_in, reader_for
from parallel_magics.transfer.withholding import pack_what_can, pack_withholding


class Lookup(NamedTuple):
    """One lookup from an object to a part of it."""

    kind: str  # "attribute", "key" (a constant), or "item" (any)
    value: Any = None  # the attribute's name, or the constant key
    axes: int = 0  # how many axes of an array it removes


Path = tuple[Lookup, ...]
_SAMPLE = 100  # rows of a dataframe, by which to judge what its cells hold
_OF_A_FIGURE = "it belongs to a figure in the kernel"
ANY_ITEM = Lookup("item", axes=1)
UNKNOWN = object()  # stands for an object that cannot be known without running code


def lookup_of(node: ast.Attribute | ast.Subscript) -> Lookup:
    """Return the `Lookup` that an expression like `a.b` or `a[k]` makes on `a`."""
    if isinstance(node, ast.Attribute):
        return Lookup("attribute", node.attr)
    if isinstance(node.slice, ast.Constant):
        return Lookup(kind="key", value=node.slice.value, axes=1)
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    return Lookup("item", axes=sum(not isinstance(part, ast.Slice) for part in parts))


def is_dataframe(obj: object) -> bool:
    return isinstance(obj, dataframe_types())


def is_bulk(obj: object) -> bool:
    """Return whether `obj` is an array, tensor or dataframe, whose parts are views and not separate objects."""
    return isinstance(obj, loaded("numpy", "ndarray") + loaded("torch", "Tensor")) or is_dataframe(obj)


def is_immutable(obj: object) -> bool:
    """Return whether neither `obj` nor anything inside it can be changed.

    The planner treats a loop's target with such a value as a constant, which no call can have changed.
    The search stops at the first part that can change, since a whole figure or model takes long to read.
    """
    stack, seen = [] if is_value_type(type(obj)) else [obj], set[int]()
    while stack:
        if id(part := stack.pop()) not in seen and type(part) not in ATOMS and (read := reader_for(type(part))):
            if not isinstance(part, tuple | frozenset):
                return False
            seen.add(id(part))
            stack += read(part, ()).parts
    return True


@dataclass
class ValueSurvey:
    """What a test pickling of one value reveals: whether it can be sent, and what it uses and contains."""

    obstacle: str | None = None  # why it must stay in the kernel
    reads: set[str] = field(default_factory=set)  # the variables that notebook code inside it uses
    writes: set[str] = field(default_factory=set)  # the variables that such code assigns
    mentions: set[str] = field(default_factory=set)  # all the names in such code, including attributes
    objects: list[Any] = field(default_factory=list)  # the objects that the value is made of


def _parts(obj: Any, lookup: Lookup) -> Iterable[Any]:
    """Return the objects that one lookup on `obj` may give, without running any of the user's code."""
    if obj is UNKNOWN:
        return [UNKNOWN]
    if lookup.kind == "attribute":
        own = peek_attributes(obj) | ({"__self__": obj.__self__} if isinstance(obj, BuiltinMethodType) else {})
        if lookup.value in own:
            return [own[lookup.value]]
        found = getattr(type(obj), lookup.value, UNKNOWN)
        return [UNKNOWN if hasattr(type(found), "__get__") else found]
    if isinstance(obj, dict):
        if lookup.kind == "key" and lookup.value in obj:
            return [obj[lookup.value]]
        return [*obj.values(), UNKNOWN] if lookup.kind == "item" else [UNKNOWN]
    if isinstance(obj, list | tuple | deque | set | frozenset):
        if isinstance(obj, list | tuple) and type(lookup.value) is int and 0 <= lookup.value < len(obj):
            return [obj[lookup.value]]
        return obj or [UNKNOWN]
    return [obj if is_value_type(type(obj)) else UNKNOWN]


class Facts:
    """Answers the planner's questions about the notebook's variables.

    `first` holds the loop targets' values for the first item, and `code` is the loop as it was written. `own` holds the
    variables that only the loop sees, such as the locals of its function. `variables` holds both those and the
    notebook's.
    """

    def __init__(
        self,
        namespace: dict[str, Any],
        first: dict[str, Any] | None = None,
        code: CodeType | None = None,
        own: dict[str, Any] | None = None,
    ) -> None:
        self.variables: MutableMapping[str, Any] = ChainMap(own, namespace) if own else namespace
        self.namespace, self.first, self._code = namespace, first or {}, code
        self.changed_by_calls: dict[str, str] = {}  # variables changed in ways that the syntax hides, with the reason
        self._surveys: dict[str, ValueSurvey] = {}
        self.items: int | None = 0  # the number of items, or None if the input has no length
        self.in_threads = False  # nothing will be sent, and all iterations share each object
        self.stand_ins: dict[str, Any] = {}  # copies that the plan would add as extra variables
        self.scratch: Container[str] = ()  # variables whose attributes and entries each worker sets for itself
        self._made_from: dict[str, list[ast.AST]] = {}  # the code behind each function that the loop binds to a name

    @functools.cached_property
    def callees(self) -> Callees:
        """The user's functions that the loop may call, with the names and strings that they and the loop use."""
        if self._code is None:
            return Callees()
        names = names_in(self._code)
        roots = [*self.first.values(), *map(self.variables.get, names.read)]
        found = callees(roots, attribute_words(names, self.variables))
        found.of_modules |= names.mentioned - found.words
        found.add_code(self._code, self.variables)
        return found

    def note_functions(self, loop: ast.For) -> None:
        """Find the variables that get a function, or an object with methods, only once the loop runs.

        A call through such a variable may run code that its value before the loop does not show.
        """
        called = {call.func.id for call in calls_in(loop) if isinstance(call.func, ast.Name)}
        for node in walk(*loop.body):
            match node:
                case ast.Assign([ast.Name(name)], ast.Call(ast.Name(maker) as source)) if isinstance(
                    self.value(maker), type
                ):
                    self._made_from.setdefault(name, []).append(source)
                case ast.Assign([ast.Name(name)], value) | ast.For(ast.Name(name), value) if name in called:
                    self._made_from.setdefault(name, []).append(value)
                case ast.Assign([ast.Name(name)], ast.Lambda() | ast.Name() as value):
                    self._made_from.setdefault(name, []).append(value)
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                    self._made_from.setdefault(name, []).append(node)

    def with_functions(self, nodes: list[Any]) -> list[Any]:
        """Return a part of the loop, followed by the code of the functions that it may call and the loop has made."""
        found, left = list(nodes), dict(self._made_from)
        for node in found if left else ():
            found += [each for name in sorted(usage(node).reads & left.keys()) for each in left.pop(name)]
        return found

    def called_by(self, nodes: list[Any], skipped: Container[str] = ()) -> Callees:
        """Return the user's functions that this part of the loop may call, with the names that they and it use."""
        nodes = self.with_functions(nodes)
        names = sorted({name for node in nodes for name in usage(node).reads if name not in skipped})
        words = {node.attr for node in walk(*nodes) if isinstance(node, ast.Attribute)}
        return callees([*self.first.values(), *map(self.value, names)], words)

    def value(self, name: str) -> Any:
        """Return a variable's value at the start of the first iteration, or `UNKNOWN`."""
        if name in self.first:
            return self.first[name]
        return self.variables.get(name, self.stand_ins.get(name, vars(builtins).get(name, UNKNOWN)))

    @remembered
    def resolve(self, name: str, path: Path) -> list[Any]:
        """Return the objects that the path may lead to from a variable."""
        ends, found = [], [self.value(name)]
        for position, lookup in enumerate(path):
            bulk = {type(obj) for obj in one_of_each_type(found) if is_bulk(obj)}
            ends += [_part_of_bulk(obj, path[position:]) for obj in found if type(obj) in bulk]
            holders = (obj for obj in found if type(obj) not in bulk)
            found = list({id(part): part for obj in holders for part in _parts(obj, lookup)}.values())
        return ends + found

    def survey(self, name: str) -> ValueSurvey:
        """Return a cached survey of a variable's value: whether it can be sent, and what it uses and contains."""
        if name not in self._surveys:
            known = name in self.first or name in self.variables or name in self.stand_ins
            self._surveys[name] = self._take_survey(name, self.value(name)) if known else ValueSurvey()
        return self._surveys[name]

    def _take_survey(self, name: str, value: Any) -> ValueSurvey:
        """Pickle the value as a test, to find why it must stay in the kernel, if it must, and what it refers to."""
        survey = ValueSurvey()
        if is_value_type(type(value)) or isinstance(value, ModuleType):
            return survey
        if duckdb_.uses_own_connection(value):
            return ValueSurvey(duckdb_.WHY)
        if isinstance(value, loaded("tqdm.std", "tqdm") + loaded("ipywidgets", "Widget")):
            return ValueSurvey("it is shown in the notebook")
        if _is_figure_or_axes(value):  # a whole figure takes a tenth of a second to pickle
            return ValueSurvey(_OF_A_FIGURE, objects=[value])
        if hasattr(type(value), "commit") and hasattr(type(value), "cursor"):
            return ValueSurvey("it is a database connection")

        if self.in_threads and (why := _why_not_shared(value)):
            return ValueSurvey(why)
        is_large = type(value) in trees.ROOTS and len(value) >= trees.LEAST
        if is_large and (found := trees.survey(value)):
            return ValueSurvey(objects=found.objects)

        def note(variable: str) -> bool:
            """Record a variable that the value's code uses, and tell the pickler not to pack it too."""
            survey.reads.add(variable)
            return False

        def uses() -> tuple[set[str], set[str]]:
            """Return the names and strings in the loop's code, so that no part that it needs is withheld."""
            return self.callees.words - self.callees.of_modules, self.callees.strings

        try:
            how = Packing(self.namespace, claim=note, track=True, is_trial=True)
            roots = {name: value}.copy
            packed = pack_what_can(value, how, roots) if self.in_threads else pack_withholding(value, how, roots, uses)
        except CannotSend as error:
            survey.obstacle = None if self.in_threads else str(error).splitlines()[0].rstrip(".")
            survey.objects = list(Watch().add([value]).objects())
            return survey
        assert packed.definitions is not None
        survey.reads |= packed.definitions.read  # includes variables that do not exist yet
        survey.writes, survey.mentions = packed.definitions.written, packed.definitions.mentioned
        survey.objects = list(packed.originals.values())
        survey.obstacle = packed.definitions.kernel_state and duckdb_.WHY
        figures = loaded("matplotlib.figure", "Figure")
        if figures and any(isinstance(obj, figures) for obj in survey.objects):
            survey.obstacle = _OF_A_FIGURE
        return survey


def _is_figure_or_axes(value: Any) -> bool:
    """Return whether the value is a matplotlib figure or axes, or an array of those."""
    is_array = isinstance(value, loaded("numpy", "ndarray")) and value.dtype.hasobject and value.size > 0
    kinds = loaded("matplotlib.figure", "Figure") + loaded("matplotlib.axes", "Axes")
    return isinstance(value.flat[0] if is_array else value, kinds)


def _why_not_shared(value: Any) -> str | None:
    """Return why threads must not share this value, or None. They would use a file or iterator in no fixed order."""
    for part in [value, *(getattr(value, "__dict__", {}).values() if is_users(type(value)) else ())]:
        is_file = isinstance(part, io.IOBase) or type(part).__module__ in ("csv", "_csv")
        if is_file or isinstance(part, (Iterator, *loaded("sqlite3", "Connection"))):
            return f"threads would use {'it' if part is value else f'its {type(part).__name__}'} out of turn"
    return None


def one_of_each_type(objects: list[Any]) -> list[Any]:
    """Return one object of each type, so that a test of the type need not run on every element of a long list."""
    return list(dict(zip(map(type, objects), objects, strict=True)).values())


def _part_of_bulk(bulk: Any, path: Path) -> Any:
    """Return an object that represents what `path` leads to in an array: the array for a view, and 0 for a number."""
    if isinstance(bulk, loaded("torch", "Tensor")) or not 0 < bulk.ndim <= sum(lookup.axes for lookup in path):
        return bulk
    if is_dataframe(bulk):
        return UNKNOWN if objects_in(bulk.iloc[:_SAMPLE]) else 0
    return bulk if bulk.dtype.hasobject else 0
