"""Compares a mended cell with the one whose loop it goes on with."""

import ast

from parallel_magics.errors import ParallelError
from parallel_magics.loops.analysis.usage import callee
from parallel_magics.loops.planning.remainder import blocks
from parallel_magics.loops.planning.sites import Site


class _WithoutBars(ast.NodeTransformer):
    """Takes tqdm off an iterable, since it gives the same items."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return self.visit(node.args[0]) if callee(node) == "tqdm" and node.args else self.generic_visit(node)


def _source(site: Site) -> str:
    return ast.unparse(_WithoutBars().visit(ast.parse(ast.unparse(site.loop.iter), mode="eval")))


def _is_like(site: Site, other: Site) -> bool:
    return (_source(site), site.container, site.one_each) == (_source(other), other.container, other.one_each)


def counterpart(earlier: list[Site], number: int, mended: list[Site]) -> int:
    """Which of the mended cell's loops is the earlier cell's loop `number`: it reads the same, and makes the same.

    The items that are left come from the earlier input, so another iterable would be ignored without a word.
    """
    stopped = earlier[number]
    twins = [n for n, site in enumerate(earlier) if _is_like(site, stopped)]
    found = [n for n, site in enumerate(mended) if _is_like(site, stopped)]
    if len(found) == len(twins):
        return found[twins.index(number)]
    if len(found) == 1:
        return found[0]
    form = "`for` loop" if stopped.container is None else f"{stopped.container.__name__} comprehension"
    form += " with one element for each item" * stopped.one_each
    trouble = f"{len(found)} such, so it cannot tell which" if found else "none"
    raise ParallelError(
        f"--resume goes on with the last loop, a {form} over `{_source(stopped)}`, and this cell has {trouble}.\n"
        "Mend the body alone, or leave --resume out to run the cell from its top."
    )


def statements_above(block: list[ast.stmt], site: Site, runner: str) -> list[ast.stmt]:
    """Those that end above the loop, but for other loops, which have calls of `runner` in their place."""
    found = []
    for statement in block:
        if statement.lineno >= site.statement.lineno:
            break
        if (statement.end_lineno or 0) >= site.statement.lineno:
            found += [each for inner in blocks(statement) for each in statements_above(inner, site, runner)]
        elif not any(getattr(node, "id", None) == runner for node in ast.walk(statement)):
            found.append(statement)
    return found


def changed_above(earlier: list[ast.stmt], mended: list[ast.stmt]) -> list[int]:
    """The lines at which the mended cell has a statement that the earlier one lacked."""
    known = set(map(ast.dump, earlier))
    return [statement.lineno for statement in mended if ast.dump(statement) not in known]
