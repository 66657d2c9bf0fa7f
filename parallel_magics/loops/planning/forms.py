"""Finds the candidate loops anywhere in some statements, and puts hooks around them.

Each stays where it is, as plain Python. Its hook sees the items go by, and may send the remaining ones to workers.
"""

import ast
import builtins
import dis
import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.copying import altered, rewritten
from parallel_magics.loops.analysis.usage import DEFINITIONS, callee, jumps, usage, walk, walk_scope
from parallel_magics.loops.planning.templates import expression, fill

PASS = "_pm_pass"  # the target of a `while` loop, which becomes a `for`
# Builtins that look at their caller's frame, and so would mean something else in another function.
SEES_FRAME = frozenset({"super", "locals", "vars", "dir", "eval", "exec"})
_BACKWARDS = {code for name, code in dis.opmap.items() if "BACKWARD" in name or name == "GET_ITER"}
_TAKES_KEY = frozenset({"max", "min", "sorted"})
# Calls that are taken to read and keep all of a generator's values, so that a list would do as well.
_KEEPS_VALUES = frozenset({"list", "tuple", "sorted", "join", "DataFrame", "concat"})
_ALONG_AXIS = "apply_along_axis"
_REPEATS = Effect.APPLIES | Effect.READS_ALL_OF_FIRST | Effect.READS_ALL_OF_SECOND
_LEFT_ALONE = (*DEFINITIONS, ast.Name, ast.Constant, ast.operator)
_LOOPS = (ast.For, ast.While)
_SUSPENDS = (ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith)


class Shape(enum.Enum):
    """The ways in which repeated work is written."""

    LOOP = "A `for` or a `while`."
    COMPREHENSION = "A list, set or dict comprehension."
    GENERATOR = "A generator expression that is read to its end."
    MAP = "A `map` that is read to its end, or the `key` of `max`, `min` or `sorted`."
    METHOD = "A method that may be one of pandas', such as `apply`."
    GENERATING = "A call that may be of a generator function, all of whose values are kept."


@dataclass(frozen=True, eq=False)
class LoopSyntax:
    """The syntax of one candidate loop, as the user wrote it."""

    shape: Shape
    node: Any
    outermost: bool = False  # it is not inside another loop of the same statements
    is_whole_value: bool = False  # it is the whole value of a statement, as in `x = [...]`
    filled: ast.expr | None = None  # what its values go into as they come: `seen` in `seen.update(...)`
    # Whether it counts when candidate loops are numbered. A store finds a loop's records by that number.
    is_numbered: bool = True


Hook = Callable[[LoopSyntax], ast.expr]  # returns an expression for the loop's `CandidateLoop`


def with_hooks(statements: list[ast.stmt], hook: Hook, may_recur: bool = True) -> list[ast.stmt]:
    """Return the statements with a hook around each candidate loop.

    The given syntax is not changed, and parts without a candidate loop are not copied. `may_recur` is false for
    statements that run only once, as a cell's do.
    """
    return _HookInserter(hook, may_recur).visit_all(statements)


def forms_in(statements: list[ast.stmt]) -> list[LoopSyntax]:
    """Return the syntax of each candidate loop in the statements, for `--explain` to list."""
    found = list[LoopSyntax]()

    def note(form: LoopSyntax) -> ast.expr:
        found.append(form)
        return ast.Constant(None)

    with_hooks(statements, note)
    return found


def may_repeat(code: CodeType) -> bool:
    """Return whether a function may contain a candidate loop, by a quick look at its bytecode.

    If not, the function need not be parsed and compiled again with hooks.
    """
    has_key = not _TAKES_KEY.isdisjoint(code.co_names) and any(type(c) is tuple and "key" in c for c in code.co_consts)
    applies = (Effect.APPLIES in calls.of_name(name) for name in code.co_names)
    has_key |= not _KEEPS_VALUES.isdisjoint(code.co_names) or _ALONG_AXIS in code.co_names
    return has_key or not _BACKWARDS.isdisjoint(code.co_code[::2]) or any(applies)


def returns_in(loop: ast.For | ast.While) -> list[ast.Return]:
    """Return the loop's `return` statements. If one runs inside a job, code after the loop must return its value."""
    return [node for node in walk_scope(*loop.body) if isinstance(node, ast.Return)]


def may_leave(loop: ast.For | ast.While) -> bool:
    """Return whether the loop has a `break` or a `return` of its own."""
    return bool(returns_in(loop)) or any(isinstance(each, ast.Break) for each in jumps(loop.body))


def _can_move(*nodes: ast.AST) -> bool:
    """Return whether this code would mean the same if it were moved into a function of its own."""
    for node in walk(*nodes):
        word = getattr(node, "attr", None) or getattr(node, "id", "")
        is_mangled = word.startswith("__") and not word.endswith("__")
        is_ours = word.startswith(("_pm_slot", "_pm_part"))
        if isinstance(node, _SUSPENDS) or getattr(node, "is_async", None) or is_mangled or is_ours:
            return False
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in SEES_FRAME:
            return False
    return True


class _HookInserter:
    """Visits syntax, and returns it with hooks."""

    def __init__(self, hook: Hook, may_recur: bool) -> None:
        self._hook, self._may_recur, self._depth = hook, may_recur, 0
        self._value: object = None  # the value of the statement being visited

    def visit_all(self, nodes: list[Any]) -> list[Any]:
        return rewritten(nodes, self._change) if nodes else nodes

    def visit(self, node: Any) -> Any:
        return node if isinstance(node, _LEFT_ALONE) else self.visit_all([node])[0]

    def _change(self, node: Any) -> Any:
        """Return the node with hooks, by its `_on_` method, or None to have `rewritten` look inside it."""
        if isinstance(node, _LEFT_ALONE) or getattr(node, "is_ours", False):
            return node
        if isinstance(node, ast.stmt):
            self._value = getattr(node, "value", None)
        handler = getattr(self, f"_on_{type(node).__name__}", None)
        return handler and handler(node)

    def _on_other(self, node: Any, **done: Any) -> Any:
        """Return the node with the fields given in `done`, and with hooks inserted in its other fields."""
        for name, value in ast.iter_fields(node):
            if name not in done and isinstance(value, list | ast.AST):
                done[name] = self.visit_all(value) if isinstance(value, list) else self.visit(value)
        return node if all(value == getattr(node, name) for name, value in done.items()) else altered(node, **done)

    def _on_For(self, node: ast.For | ast.While) -> Any:
        """Put a hook around a loop's iterable. A `while` loop becomes a `for` loop for this."""
        returns = returns_in(node)
        returns_from_inner = returns and any(returns_in(it) for it in walk_scope(*node.body) if isinstance(it, _LOOPS))
        has_else_of_while, may_skip_else = (
            node.orelse and isinstance(node, ast.While),
            bool(node.orelse and may_leave(node)),
        )
        header = node.target if isinstance(node, ast.For) else node.test
        takes = not (has_else_of_while or returns_from_inner) and _can_move(header, *node.body)
        form = LoopSyntax(Shape.LOOP, node, outermost=not self._depth, is_numbered=not may_skip_else)
        candidate = self._hook(form) if takes else None
        self._depth += 1
        body = self.visit_all(node.body)
        self._depth -= 1
        made = self._on_other(node, body=body)
        if candidate is None:
            return made
        if isinstance(node, ast.For):
            # The test is quicker than the call, which matters only to a loop that is entered again and again.
            template = "CANDIDATE.items(ITEMS)" + " if CANDIDATE.on else ITEMS" * (self._depth > 0 or self._may_recur)
            made = altered(made, iter=expression(template, node.iter, CANDIDATE=candidate, ITEMS=made.iter))
            if may_skip_else:  # after a `break` in a job, Python's own loop only sees its items end
                template = "if not (CANDIDATE.returns and CANDIDATE.was_left()):\n  BODY"
                made.orelse = fill(template, node.orelse[0], CANDIDATE=candidate, BODY=made.orelse)
        else:
            passes = "CANDIDATE.items(CANDIDATE.passes) if CANDIDATE.on else CANDIDATE.passes"
            template = f"for {PASS} in {passes}:\n  if not TEST: break\n  BODY"
            [made] = fill(template, node, CANDIDATE=candidate, TEST=made.test, BODY=body)
            made.end_lineno = node.end_lineno
        ending = "if CANDIDATE.returns and (_pm_returned := CANDIDATE.returned()): return _pm_returned[0]"
        return [made, *(fill(ending, node, CANDIDATE=candidate) if returns else ())]

    _on_While = _on_For

    def _on_ListComp(
        self, node: Any, consumed: bool = False, filled: ast.expr | None = None, bounds: Any = None, reader: Any = None
    ) -> Any:
        """Put a hook around a comprehension, or around a generator expression that is `consumed` to its end.

        `filled` is as in `LoopSyntax`, and `bounds` as in `_consumed`.
        """
        first, *others = node.generators
        items = self.visit(first.iter)
        plain = node if items is first.iter else altered(node, generators=[altered(first, iter=items), *others])
        is_lazy = isinstance(node, ast.GeneratorExp)
        inside = altered(node, generators=[altered(first, iter=expression("_pm_items", first.iter)), *others])
        if (is_lazy and not consumed) or (bounds and others) or usage(node).binds or not _can_move(inside):
            return plain
        if isinstance(node, ast.SetComp):  # a set's order depends on how it has grown, so it gets one value at a time
            inside = ast.copy_location(ast.GeneratorExp(inside.elt, inside.generators), node)
        shape = Shape.GENERATOR if is_lazy else Shape.COMPREHENSION
        is_whole_value = node is self._value and not filled
        candidate = self._hook(
            LoopSyntax(shape, node, outermost=not self._depth, is_whole_value=is_whole_value, filled=filled)
        )
        call = (
            "stream(ITEMS, lambda _pm_items: INSIDE, BOUNDS)" if is_lazy else "gather(ITEMS, lambda _pm_items: INSIDE)"
        )
        parts = {
            "CANDIDATE": candidate,
            "ITEMS": items,
            "INSIDE": inside,
            "PLAIN": plain,
            "BOUNDS": _bounds(bounds, node),
        }
        return expression(f"CANDIDATE.{call} if {_condition(reader)} else PLAIN", node, READER=reader, **parts)

    _on_SetComp = _on_DictComp = _on_GeneratorExp = _on_ListComp

    def _consumed(
        self, node: Any, filled: ast.expr | None = None, bounds: list[ast.expr] | None = None, reader: Any = None
    ) -> Any:
        """Insert hooks in an iterable that is read to its end here.

        `bounds` are the other arguments of a `zip` around it, which stops early if one of them is shorter. `reader` is
        the function that reads it, if that can be evaluated twice.
        """
        if isinstance(node, ast.GeneratorExp):
            return self._on_ListComp(node, True, filled, bounds, reader)
        if not _may_be_lazy(node) or not node.args or any(isinstance(a, ast.Starred) for a in node.args):
            return self.visit(node)
        name, (first, *rest) = getattr(node.func, "id", ""), node.args
        if name == "map" and rest and not node.keywords:
            candidate = self._hook(LoopSyntax(Shape.MAP, node, outermost=not self._depth, filled=filled))
            parts = {"CANDIDATE": candidate, "MAP": node.func, "BOUNDS": _bounds(bounds, node)}
            return self._on_other(
                node,
                func=expression(
                    f"CANDIDATE.map(MAP, BOUNDS) if {_condition(reader)} else MAP", node, READER=reader, **parts
                ),
            )
        if name in ("enumerate", "tqdm"):
            return self._on_other(node, args=[self._consumed(first, filled, bounds, reader), *self.visit_all(rest)])
        lazy = [each for each in node.args if not _is_plain(each)]
        if name == "zip" and len(lazy) == 1:
            others = [*(bounds or ()), *(each for each in node.args if each is not lazy[0])]
            arguments = [
                self._consumed(each, filled, others, reader) if each is lazy[0] else each for each in node.args
            ]
            return self._on_other(node, args=arguments)
        return self.visit(node)

    def _kept(self, node: Any, reader: ast.expr) -> Any:
        """Insert hooks in an iterable whose values `reader` may take and keep before any code of the user's runs."""
        made = self._consumed(node, reader=reader)
        is_plain = isinstance(node, ast.Call) and isinstance(made, ast.Call) and made.func is node.func
        if not is_plain or hasattr(builtins, callee(node)) or calls.of_name(callee(node)):
            return made
        parts = {"CANDIDATE": self._hook(LoopSyntax(Shape.GENERATING, node, is_numbered=False)), "FUNCTION": node.func}
        template = "CANDIDATE.listing(FUNCTION, READER) if CANDIDATE.on else FUNCTION"
        return altered(made, func=expression(template, node, READER=reader, **parts))

    def _on_Call(self, node: ast.Call) -> Any:
        """Insert hooks in a call that applies a function many times, or that reads an iterable to its end."""
        name, effects = callee(node), calls.of_name(callee(node))
        if not effects & _REPEATS and name != _ALONG_AXIS:
            return None
        if isinstance(node.func, ast.Attribute) and Effect.APPLIES in effects and (node.args or node.keywords):
            candidate, method = self._hook(LoopSyntax(Shape.METHOD, node)), self.visit(node.func)
            return self._on_other(
                node, func=expression("CANDIDATE.method(METHOD)", node.func, CANDIDATE=candidate, METHOD=method)
            )
        if name == _ALONG_AXIS:
            parts = {
                "CANDIDATE": self._hook(LoopSyntax(Shape.METHOD, node, is_numbered=False)),
                "METHOD": self.visit(node.func),
            }
            return self._on_other(node, func=expression("CANDIDATE.method(METHOD)", node.func, **parts))
        position = int(Effect.READS_ALL_OF_SECOND in effects)
        stops_early = name == "fromiter" and (node.args[2:] or any(each.arg == "count" for each in node.keywords))
        reads_all = effects & (Effect.READS_ALL_OF_FIRST | Effect.READS_ALL_OF_SECOND) and node.args[position:]
        if not reads_all or stops_early or (name in ("min", "max") and node.args[1:]):
            return None
        filled = _receiver(node.func) if Effect.CHANGES_RECEIVER in effects else None
        reader = node.func if _is_plain(node.func) else None
        consume = functools.partial(self._consumed, filled=filled, reader=_with_callback(reader, node))
        if name in _KEEPS_VALUES and reader:
            consume = functools.partial(self._kept, reader=reader)
        arguments = [consume(each) if n == position else self.visit(each) for n, each in enumerate(node.args)]
        done: dict[str, Any] = {"args": arguments}
        has_key = getattr(node.func, "id", "") in _TAKES_KEY and any(
            each.arg == "key" and getattr(each.value, "id", "") not in SEES_FRAME for each in node.keywords
        )
        if has_key and len(node.args) == 1 and not isinstance(node.args[0], ast.Starred):
            parts = {"CANDIDATE": self._hook(LoopSyntax(Shape.MAP, node)), "CHOOSE": node.func}
            done["func"] = expression("CANDIDATE.keyed(CHOOSE) if CANDIDATE.on else CHOOSE", node, **parts)
        return self._on_other(node, **done)

    def _on_Starred(self, node: ast.Starred) -> Any:
        """Insert hooks in the operand of `*`, which is read to its end."""
        return self._on_other(node, value=self._consumed(node.value))

    def _on_Assign(self, node: ast.Assign) -> Any:
        """Insert hooks in an iterable that is unpacked, as in `a, b = map(f, xs)`."""
        unpacks = all(isinstance(target, ast.Tuple | ast.List) for target in node.targets)
        return self._on_other(node, value=self._consumed(node.value)) if unpacks else None

    def _on_AugAssign(self, node: ast.AugAssign) -> Any:
        """Insert hooks in the right side of `+=`, which a list reads to its end."""
        if not (isinstance(node.op, ast.Add) and _may_be_lazy(node.value)):
            return None
        return self._on_other(node, value=self._consumed(node.value, altered(node.target, ctx=ast.Load())))


def _may_be_lazy(node: ast.expr) -> bool:
    """Return whether an expression may make its values only as they are read, in one of the ways that get a hook."""
    name = getattr(node.func, "id", "") if isinstance(node, ast.Call) else ""
    return isinstance(node, ast.GeneratorExp) or name in ("map", "enumerate", "tqdm", "zip")


def _condition(reader: ast.expr | None) -> str:
    """Return the template of the test for whether a lazy iterable's hook is to be used."""
    return "CANDIDATE.on and CANDIDATE.suits(READER)" if reader else "CANDIDATE.on"


def _with_callback(reader: ast.expr | None, call: ast.Call) -> ast.expr | None:
    """Return the arguments for `CandidateLoop.suits`: the reader, and any function that it calls between two values.

    That function is the first argument of `reduce`, or a `key`. It is given as `...` if it cannot be evaluated twice.
    """
    keys = [each.value for each in call.keywords if each.arg == "key" and callee(call) != "sorted"]
    callback = call.args[0] if callee(call) == "reduce" else next(iter(keys), None)
    if callback is None or (isinstance(callback, ast.Call) and callee(callback) in ("itemgetter", "attrgetter")):
        return reader
    is_lambda = isinstance(callback, ast.Lambda) and not (callback.args.defaults or callback.args.kw_defaults)
    unknown = expression("...", call)
    callback = callback if is_lambda or _is_plain(callback) else unknown
    both = expression("(READER, CALLBACK)", call, READER=reader or unknown, CALLBACK=callback)
    return ast.copy_location(ast.Starred(both, ast.Load()), call)


def _receiver(method: ast.expr) -> ast.expr:
    """Return the syntax for the object whose method this is: `rows` for `rows.extend`."""
    return method.value if isinstance(method, ast.Attribute) else ast.Attribute(method, "__self__", ast.Load())


def _is_plain(node: ast.expr) -> bool:
    """Return whether the expression can be evaluated a second time without harm."""
    return all(
        isinstance(part, ast.Name | ast.Constant | ast.Attribute | ast.Load | ast.List | ast.Tuple)
        or (isinstance(part, ast.Call) and callee(part) in ("range", "len", "keys", "values"))
        for part in ast.walk(node)
    )


def _bounds(bounds: list[ast.expr] | None, at: ast.expr) -> Any:
    """Return the syntax of a lambda that gives the other arguments of a `zip`, or of None if there are none."""
    listed = ast.copy_location(ast.Tuple(bounds or [], ast.Load()), at)
    return expression("lambda: BOUNDS" if bounds else "None", at, BOUNDS=listed)
