"""Two optimistic assumptions that let more of a loop run in workers. Both are checked while the loop runs.

One is that each worker can have its own copy of a config that the body only assigns to. The other is that a test which
skips an iteration gives the same answer on copies from before the loop.
"""

import ast
import copy
import itertools
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from parallel_magics.loops.analysis import early
from parallel_magics.loops.analysis.copying import replaced
from parallel_magics.loops.analysis.effects import Effects, Write
from parallel_magics.loops.analysis.facts import UNKNOWN, Facts, is_bulk, is_dataframe
from parallel_magics.loops.analysis.usage import calls_in, usage, walk
from parallel_magics.transfer.origin import own_file

Parts = list[tuple[Any, str | None]]  # each is an object and its attribute, or a dict and None

_serial = itertools.count()


def may_apply(body: list[ast.stmt]) -> bool:
    """Return whether either assumption could apply. This quick test saves most loops from being planned twice."""
    after_assignments = next((each for each in body if not isinstance(each, ast.Assign)), None)
    targets = (target for node in walk(*body) if isinstance(node, ast.Assign) for target in node.targets)
    is_setting = (
        isinstance(each, ast.Attribute) or isinstance(getattr(each, "slice", None), ast.Constant) for each in targets
    )
    return isinstance(after_assignments, ast.If) or any(is_setting)


def only_assigned(writes: Mapping[str, list[Write]], effects: Effects) -> dict[str, Parts]:
    """Return the variables that the body changes only as in `config.lr = lr`, with the parts that it assigns.

    Each worker may have its own copy of those. No parts are listed for a module or `os.environ`, since workers detect
    such changes by themselves.
    """
    found = {name: [_part_set_by(each, effects) for each in some] for name, some in writes.items()}
    return {name: [part for each in some if each for part in each] for name, some in found.items() if None not in some}


def _part_set_by(write: Write, effects: Effects) -> Parts | None:
    """Return the attribute or dict that a write assigns to, or None if it is not such a plain assignment."""
    if not (write.direct and isinstance(effects.index.parents.get(write.node), ast.Assign)):
        return None
    match write.node, effects.objects(write):
        case ast.Subscript(_, ast.Constant()), [owner] if type(owner) is dict or owner is os.environ:
            return [] if owner is os.environ else [(owner, None)]
        case ast.Attribute(), [ModuleType() as owner]:
            return [] if own_file(owner) else None
        case ast.Attribute(_, name, ast.Store()), [owner] if owner is not UNKNOWN and not is_bulk(owner):
            return [(owner, name)] if name in getattr(owner, "__dict__", ()) else None
    return None


@dataclass
class Skip:
    """A test at the top of the body that may skip the iteration. Workers evaluate it on copies from before the loop."""

    statements: list[ast.stmt]  # the assignments above the test
    test: ast.expr
    stand_ins: dict[str, str]  # the name of each variable's copy
    copies: dict[str, Any]  # by variable


def with_guessed_skip(
    body: list[ast.stmt], facts: Facts, effects: Effects, carried: Collection[str]
) -> tuple[list[ast.stmt], Skip | None]:
    """Return the body with its opening test rewritten to read copies, and the `Skip`; or the same body and None.

    The kernel repeats the test before each iteration, so neither the test nor a line above it may have side effects.
    """

    def only_computes(node: ast.AST) -> bool:
        is_quick = early.is_quick(node, effects, (), ()) and all(map(effects.is_pure_call, calls_in(node)))
        return is_quick and not effects.writes(node)

    above = list(itertools.takewhile(lambda each: isinstance(each, ast.Assign) and only_computes(each), body))
    match body[len(above) :]:
        case [ast.If(test, [*_, ast.Continue()], []), *_] | [ast.If(test)] if facts.first and only_computes(test):
            values = {name: facts.value(name) for name in sorted(usage(test).reads & {*carried})}
        case _:
            return body, None
    can_copy = all(is_dataframe(each) or type(each) in early.PLAIN_CONTAINERS for each in values.values())
    is_apart = values.keys().isdisjoint(usage(*body).binds) and not (usage(*above).reads | usage(*above).binds) & {
        *carried
    }
    if not (values and can_copy and is_apart) or usage(test).binds:
        return body, None
    stand_ins = {name: f"_pm_before{next(_serial)}_" for name in values}
    names = [node for node in walk(test) if isinstance(node, ast.Name) and node.id in values]
    renamed: dict[ast.AST, ast.expr] = {
        node: ast.copy_location(ast.Name(stand_ins[node.id], ast.Load()), node) for node in names
    }
    copies = {name: each.copy() if is_dataframe(each) else copy.copy(each) for name, each in values.items()}
    return replaced(body, renamed), Skip(above, test, stand_ins, copies)
