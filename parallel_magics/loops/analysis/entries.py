"""The iteration's own entry, as in `history[k] = []`, becomes a temporary, so that a worker can fill it."""

import ast
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Collection
from typing import Any

from parallel_magics.loops.analysis.copying import copied
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import DEFINITIONS, bound_by, callee, placed

_KEY_SYNTAX = (ast.Name, ast.Constant, ast.Tuple, ast.BinOp, ast.JoinedStr, ast.FormattedValue, ast.operator, ast.Load)
_MAKES_CONTAINER = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp, ast.Constant, ast.Call)


def with_own_entries(
    body: list[ast.stmt], facts: Facts, containers: Collection[str], carried: Collection[str]
) -> tuple[list[ast.stmt], dict[str, str]]:
    """A copy of the body, and the text that each new temporary stands for.

    No function, and no other variable, reaches one of the `containers`.
    """
    module, texts = ast.Module(copied(body), []), dict[str, str]()
    plain = {name for name in containers if type(facts.value(name)) in (dict, defaultdict, OrderedDict, list)}
    for node in ast.walk(module):
        block = getattr(node, "body", None)
        for position in reversed(range(len(block))) if isinstance(block, list) else ():
            assert block is not None
            match block[position]:
                case ast.Assign([ast.Subscript(ast.Name(name)) as entry], value) if name in plain:
                    rest, temporary = block[position + 1 :], f"_pm_entry{len(texts)}"
                    if isinstance(value, _MAKES_CONTAINER) and _is_only_way_in(entry, rest, carried):
                        texts[temporary] = ast.unparse(entry)
                        block[position:] = _Renamer(entry, temporary).visit(ast.Module(block[position:], [])).body
    return ast.fix_missing_locations(module).body, texts


def _is_only_way_in(entry: Any, rest: list[ast.stmt], carried: Collection[str]) -> bool:
    """Whether the statements after the store use that entry, and cannot put another in its place."""
    nodes = list(itertools.chain.from_iterable(map(ast.walk, rest)))
    key, text = list(ast.walk(entry.slice)), ast.unparse(entry)
    names = {part.id for part in key if isinstance(part, ast.Name)}
    if not all(isinstance(part, _KEY_SYNTAX) for part in key) or not names or names & {*bound_by(nodes), *carried}:
        return False
    own = [node for node in nodes if isinstance(node, ast.Subscript) and ast.unparse(node) == text]
    stores: list[ast.expr] = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    stores += [node.targets[0] for node in nodes if isinstance(node, ast.Assign) and len(node.targets) == 1]
    lengths = [node.args[0] for node in nodes if isinstance(node, ast.Call) and callee(node) == "len" and node.args]
    known = [*(node.value for node in own if isinstance(node.ctx, ast.Load) or node in stores), *lengths]
    late = [part for node in nodes if isinstance(node, (*DEFINITIONS, ast.GeneratorExp)) for part in ast.walk(node)]
    mentions = (node for node in nodes if isinstance(node, ast.Name) and node.id == entry.value.id)
    return bool(own) and all(node in known and node not in late for node in mentions)


class _Renamer(ast.NodeTransformer):
    """Puts the temporary in place of the entry, and stores it after each assignment."""

    def __init__(self, entry: ast.Subscript, temporary: str) -> None:
        self._text, self._temporary = ast.unparse(entry), temporary

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.Subscript) and ast.unparse(node) == self._text:
            return ast.copy_location(ast.Name(self._temporary, node.ctx), node)
        node = self.generic_visit(node)
        target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
        if getattr(target, "id", "") != self._temporary:
            return node
        return [node, placed(ast.parse(f"{self._text} = {self._temporary}").body[0], node)]
