"""Makes changed copies of syntax. The planner never changes a node, so what it has learnt about one stays true."""

import ast
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

from parallel_magics.loops.analysis.usage import children, placed

T = TypeVar("T")


def altered(node: T, **fields: Any) -> T:
    """Return a new node with these fields, which shares its other fields with `node`."""
    made = type(node).__new__(type(node))
    vars(made).update(vars(node), **fields)
    return made


def rewritten(nodes: Iterable[Any], change: Callable[[Any], Any]) -> list[Any]:
    """Return the nodes with some of their parts replaced. Unchanged subtrees are shared with the original.

    `change` is called on the parts in source order. It returns a node or a list of statements to put in a part's place,
    or None to look inside the part.
    """
    nodes, new, entered = list(nodes), dict[Any, Any](), []
    stack = nodes[::-1]
    while stack:
        if (replacement := change(node := stack.pop())) is not None:
            new.update({} if replacement is node else {node: replacement})
        else:
            entered.append((node, inside := children(node)))
            stack += reversed(inside)

    def updated(value: Any) -> Any:
        if not isinstance(value, list):
            return new.get(value, value)
        return [part for each in map(updated, value) for part in (each if isinstance(each, list) else [each])]

    for node, inside in reversed(entered):
        if not new.keys().isdisjoint(inside):
            new[node] = altered(node, **{name: updated(value) for name, value in ast.iter_fields(node)})
    return list(updated(nodes))


def replaced(nodes: Iterable[Any], replacements: Mapping[ast.AST, ast.expr]) -> list[Any]:
    """Return the nodes with each key of `replacements` replaced by a copy of its value."""
    new = {old: placed(copied(each), old) for old, each in replacements.items()}
    return rewritten(nodes, new.get) if new else list(nodes)


def called(function: str, argument: ast.expr) -> ast.expr:
    """Return the syntax of `function(argument)`, at the source position of `argument`.

    The planner uses it to pass a value through one of our helpers, such as `_pm_unwrap`.
    """
    return ast.copy_location(ast.Call(placed(ast.Name(function, ast.Load()), argument), [argument], []), argument)


def substituted(node: ast.expr, values: Mapping[str, ast.expr]) -> ast.expr:
    """Return the expression with each variable in `values` replaced by the expression given for it.

    After `j = i + 1`, for example, it turns `a[j]` into `a[i + 1]`, which can be worked out from the item alone.
    """
    [found] = rewritten([node], lambda part: values.get(part.id) if isinstance(part, ast.Name) else None)
    return cast(ast.expr, found)


def copied(syntax: T) -> T:
    """Return a deep copy of a node, or of a list of nodes.

    `deepcopy` will not do. The parser shares one `Load` among all trees, and IPython's tracebacks give it a parent,
    which leads to the whole syntax of some other file.
    """
    queue: list[Any] = []

    def copy(value: Any) -> Any:
        if isinstance(value, ast.AST) and (value._fields or value._attributes):
            queue.append(value := altered(value))
        return list(map(copy, value)) if isinstance(value, list) else value

    made: T = copy(syntax)
    for node in queue:
        vars(node).update({name: copy(value) for name, value in ast.iter_fields(node)})
    return made
