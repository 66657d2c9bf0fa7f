"""Rewrites each kind of candidate loop as a `for` loop, so that a single planner can handle them all."""

import ast
from collections.abc import Mapping
from typing import Any

from parallel_magics.errors import UnsafeLoop
from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.copying import copied, rewritten
from parallel_magics.loops.analysis.usage import DEFINITIONS, callee, usage, walk, walk_scope
from parallel_magics.loops.planning.forms import PASS, LoopSyntax, Shape
from parallel_magics.loops.planning.sites import Site, find_sites
from parallel_magics.loops.planning.templates import fill
from parallel_magics.transfer.names import EVALUATORS, words_of_code

FUNCTION = "the_function"  # the variable for the function that a `map` or a library's loop calls
RETURNED = "the_returned_value"  # the variable that holds the value of a `return` inside the loop, as a 1-tuple
_KEEPS_FUNCTION = {"partial", "map", "filter", "dict"}  # calls that may keep a function argument, to call it later


def site_of(form: LoopSyntax, names: Mapping[str, str]) -> Site:
    """Return a candidate loop as a `Site`, with its variables renamed as `names` says."""
    node = form.node
    if form.shape in (Shape.MAP, Shape.METHOD):
        [node] = fill(f"[{FUNCTION}(_pm_argument) for _pm_argument in ()]", node)
    elif form.shape is Shape.LOOP:
        node = _as_for(copied(node))
    else:
        node = copied(node)
        element = ast.Tuple([node.key, node.value], ast.Load()) if isinstance(node, ast.DictComp) else node.elt
        node = ast.copy_location(ast.Expr(ast.copy_location(ast.ListComp(element, node.generators), node)), node)
    _rename(node, names)
    site = next(find_sites([ast.fix_missing_locations(node)]))
    site.one_each = False  # its values are handed on as they come
    return site


def _as_break(node: ast.AST) -> Any:
    """Turn a `return` into an assignment to `RETURNED` and a `break`. This is a callback for `rewritten`."""
    if isinstance(node, ast.Return):
        return fill(f"{RETURNED} = (VALUE,); break", node, VALUE=node.value or ast.Constant(None))
    return node if isinstance(node, DEFINITIONS) else None


def _as_for(node: ast.For | ast.While) -> ast.stmt:
    """Return a loop as a `for` loop, in which each `return` stores its value in `RETURNED` and breaks."""
    [node] = rewritten([node], _as_break)
    if isinstance(node, ast.For):
        return node
    test = "" if getattr(node.test, "value", None) in (True, 1) else "if not TEST: break\n  "
    [loop] = fill(f"for {PASS} in ():\n  {test}BODY", node, TEST=node.test, BODY=node.body)
    return loop


def _rename(tree: ast.AST, names: Mapping[str, str]) -> None:
    """Rename variables in place. Raise `UnsafeLoop` if a string, such as a pandas query, names one of them."""
    nodes = list(ast.walk(tree)) if names else []
    evaluates = any(isinstance(node, ast.Call) and callee(node) in EVALUATORS for node in nodes)
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            if named := names.keys() & words_of_code(node.value, evaluates):
                raise UnsafeLoop(
                    f"A string on line {node.lineno} names `{min(named)}`, which is a global too. Rename the local."
                )
        elif isinstance(node, ast.alias):
            node.asname = names.get(node.asname or node.name, node.asname)
        elif isinstance(node, ast.keyword):
            if (
                node.arg
                and node.arg in names
                and any(type(each) is ast.arg and each.arg in (node.arg, names[node.arg]) for each in nodes)
            ):
                raise UnsafeLoop(
                    f"`{node.arg}` on line {node.lineno} is a parameter, a local and a global. Rename one."
                )
        else:
            for field in ("id", "arg", "name", "rest"):
                if getattr(node, field, None) in names:
                    setattr(node, field, names[getattr(node, field)])


def variables_of(form: LoopSyntax) -> tuple[set[str], set[str]]:
    """Return the variables that a candidate loop uses, and those among them that it assigns.

    A job copies the first from the running function, and writes the second back to it afterwards.
    """
    if form.shape in (Shape.MAP, Shape.METHOD):
        return {FUNCTION}, set()
    found = usage(_as_for(form.node) if form.shape is Shape.LOOP else form.node)
    return found.reads | found.binds, found.binds - {PASS}


def check_closures(form: LoopSyntax, function: ast.AST | None, local: set[str]) -> None:
    """Raise `UnsafeLoop` if the loop shares a variable with a closure in a way that a job would break.

    While a loop runs as a job, its variables are separate from those that its function's closures see.
    """
    (used, assigned), inside = variables_of(form), set(walk_scope(form.node))
    nodes: list[Any] = list(dict.fromkeys(walk_scope(*getattr(function, "body", ()), form.node)))
    for node in nodes:
        clash = set[str]()
        if isinstance(node, ast.Nonlocal):
            clash = assigned.intersection(node.names)
        elif isinstance(node, (*DEFINITIONS, ast.GeneratorExp)):
            parts, is_generator = walk(node), isinstance(node, ast.GeneratorExp)
            clash = used & {name for part in parts if isinstance(part, ast.Nonlocal) for name in part.names}
            if node in inside:
                clash |= set() if node is form.node or _is_used_at_once(node, nodes) else usage(node).later & local
            elif not (is_generator and _is_used_at_once(node, nodes)):
                own = {part.arg for part in parts if isinstance(part, ast.arg)}
                own |= {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
                clash |= assigned & {part.id for part in parts if isinstance(part, ast.Name)} - own
        if clash:
            raise UnsafeLoop(f"The loop shares `{min(clash)}` with another function, on line {node.lineno}.")


def _is_used_at_once(node: ast.AST, around: list[ast.AST]) -> bool:
    """Return whether a lambda or generator is passed straight to a call that is not expected to keep it."""

    def keeps(name: str) -> bool:
        """Return whether a call of this name may keep the lambda or generator, to use it later."""
        effects = calls.of_name(name)
        uses = Effect.CONSUMES in effects if isinstance(node, ast.GeneratorExp) else name == "sort"
        return not uses and (name in _KEEPS_FUNCTION or Effect.CHANGES_RECEIVER in effects)

    made = (each for each in around if isinstance(each, ast.Call) and not keeps(callee(each)))
    return any(node in (*call.args, *(keyword.value for keyword in call.keywords)) for call in made)


def carried_name(form: LoopSyntax) -> str | None:
    """Return a variable that each iteration assigns from its own earlier value, as in `x = step(x)`, or None.

    The user is told this name, as the reason why the loop has stayed in the kernel.
    """
    body = form.node.body if isinstance(form.node, ast.For | ast.While) else []
    own = (usage(each).reads & usage(each).sure for each in body if isinstance(each, ast.Assign))
    return min(set[str]().union(*own) & usage(*body).reads, default=None)
