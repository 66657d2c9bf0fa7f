"""Lets workers fill a container entry that the iteration itself has made, as by `history[k] = []`.

The body is rewritten to use a temporary variable in the entry's place, and to store that variable in the container.
"""

import ast
from collections import OrderedDict, defaultdict
from collections.abc import Collection
from typing import Any

from parallel_magics.loops.analysis.copying import copied, rewritten
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import DEFINITIONS, bound_by, callee, index_of, placed, walk

_KEY_SYNTAX = (ast.Name, ast.Constant, ast.Tuple, ast.BinOp, ast.JoinedStr, ast.FormattedValue, ast.operator, ast.Load)
_MAKES_CONTAINER = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp, ast.Constant, ast.Call)
_MOST_TRIES = 64  # each attempt scans the rest of a block, so their number is limited


def with_own_entries(
    body: list[ast.stmt], facts: Facts, containers: Collection[str], carried: Collection[str]
) -> tuple[list[ast.stmt], dict[str, str]]:
    """Return the body with temporaries in place of the entries that it makes, and each temporary's original text.

    The caller ensures that no function and no other variable reaches any of the `containers`.
    """
    index, texts = index_of(*body), dict[str, str]()
    plain = {name for name in containers if type(facts.value(name)) in (dict, defaultdict, OrderedDict, list)}
    plain = {name for name in plain if len(index.mentions[name]) > 1}
    module, tries = ast.Module(copied(body) if plain else [], []), 0  # a copy, since its blocks are changed
    for holder in (holders := list[ast.AST]([module])):
        block: list[ast.stmt] = getattr(holder, "body", [])
        for position in reversed(range(len(block))):
            match block[position]:
                case ast.Assign([ast.Subscript(ast.Name(name)) as entry], value) if name in plain:
                    is_tried = isinstance(value, _MAKES_CONTAINER) and (tries := tries + 1) <= _MOST_TRIES
                    if is_tried and _is_only_way_in(entry, block[position + 1 :], carried):
                        texts[temporary := f"_pm_entry{len(texts)}"] = ast.unparse(entry)
                        block[position:] = _renamed(block[position:], texts[temporary], temporary)
        holders += [each for each in ast.iter_child_nodes(holder) if not isinstance(each, ast.expr)]
    return copied(module.body) if texts else body, texts


def _is_only_way_in(entry: Any, rest: list[ast.stmt], carried: Collection[str]) -> bool:
    """Return whether the later statements use this entry, and use its container in no other way except in `len`."""
    nodes, key, text = walk(*rest), walk(entry.slice), ast.unparse(entry)
    names = {part.id for part in key if isinstance(part, ast.Name)}
    if not all(isinstance(part, _KEY_SYNTAX) for part in key) or not names or names & {*bound_by(nodes), *carried}:
        return False
    own = [node for node in nodes if isinstance(node, ast.Subscript) and ast.unparse(node) == text]
    stores: set[ast.expr] = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    stores |= {node.targets[0] for node in nodes if isinstance(node, ast.Assign) and len(node.targets) == 1}
    lengths = [node.args[0] for node in nodes if isinstance(node, ast.Call) and callee(node) == "len" and node.args]
    known = {*(node.value for node in own if isinstance(node.ctx, ast.Load) or node in stores), *lengths}
    known -= set(walk(*(node for node in nodes if isinstance(node, (*DEFINITIONS, ast.GeneratorExp)))))
    return bool(own) and known.issuperset(index_of(*rest).mentions[entry.value.id])


def _renamed(statements: list[ast.stmt], entry: str, temporary: str) -> list[ast.stmt]:
    """Put the temporary in place of the entry, and store it in the entry after each assignment."""

    def rename(node: Any) -> Any:
        is_entry = isinstance(node, ast.Subscript) and ast.unparse(node) == entry
        return ast.copy_location(ast.Name(temporary, node.ctx), node) if is_entry else None

    def store(node: Any) -> Any:
        target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
        is_assigned = getattr(target, "id", "") == temporary
        return [node, placed(ast.parse(f"{entry} = {temporary}").body[0], node)] if is_assigned else None

    return rewritten(rewritten(statements, rename), store)
