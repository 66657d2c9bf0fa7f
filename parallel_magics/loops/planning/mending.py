"""Compares a mended cell with the one whose loop it goes on with."""

import ast

from parallel_magics.errors import ParallelError
from parallel_magics.loops.analysis.copying import rewritten
from parallel_magics.loops.analysis.effects import Effects
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import callee, target_names, usage, walk_scope
from parallel_magics.loops.planning.remainder import blocks
from parallel_magics.loops.planning.sites import Site


def _without_bar(node: ast.AST) -> ast.AST | None:
    """Take tqdm off an iterable, since it gives the same items."""
    is_bar = isinstance(node, ast.Call) and callee(node) == "tqdm"
    return next(iter(rewritten(getattr(node, "args", [])[:1], _without_bar)), None) if is_bar else None


def _source(site: Site) -> str:
    return ast.unparse(rewritten([site.loop.iter], _without_bar)[0])


def _is_like(site: Site, other: Site) -> bool:
    return (_source(site), site.container) == (_source(other), other.container)


def outputs(site: Site) -> set[str]:
    """The variables in which a loop gathers its results, as far as its syntax shows."""
    if site.container:
        return usage(site.statement).binds
    body = site.loop.body
    effects = Effects(body, Facts({}), (), ())
    changed = {write.root for statement in body for write in effects.writes(statement) if write.direct}
    assignments = (usage(node) for node in walk_scope(*body) if isinstance(node, ast.Assign | ast.withitem))
    return changed.difference(target_names(site.loop.target), *(each.binds - each.reads for each in assignments))


def _check_outputs(earlier: set[str], mended: set[str]) -> None:
    if earlier and mended and earlier.isdisjoint(mended):
        raise ParallelError(
            f"--resume goes on with the last loop, which fills `{min(earlier)}`. This one fills `{min(mended)}`, which "
            "would lack the earlier items.\nLeave --resume out to run the cell from its top."
        )


def has_like(stopped: Site, sites: list[Site]) -> bool:
    return any(_is_like(site, stopped) for site in sites)


def has_same(stopped: Site, sites: list[Site]) -> bool:
    """Whether one of these loops reads the same as the stopped one, and also fills the same, if either fills any."""
    filled = outputs(stopped)
    return any(_is_like(site, stopped) and (filled & outputs(site) or filled == outputs(site)) for site in sites)


def counterpart(earlier: list[Site], number: int, mended: list[Site]) -> int:
    """Which of the mended cell's loops is the earlier cell's loop `number`: it reads the same, and makes the same.

    The items that are left come from the earlier input, so another iterable would be ignored without a word.
    """
    stopped = earlier[number]
    twins = [n for n, site in enumerate(earlier) if _is_like(site, stopped)]
    found = [n for n, site in enumerate(mended) if _is_like(site, stopped)]
    if len(found) in (len(twins), 1):
        chosen = found[twins.index(number) if len(found) > 1 else 0]
        _check_outputs(outputs(stopped), outputs(mended[chosen]))
        return chosen
    form = "`for` loop" if stopped.container is None else f"{stopped.container.__name__} comprehension"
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
        elif not any(getattr(node, "id", "").startswith((runner, "_pm_search")) for node in ast.walk(statement)):
            found.append(statement)
    return found


def changed_above(earlier: list[ast.stmt], mended: list[ast.stmt]) -> list[int]:
    """The lines at which the mended cell has a statement that the earlier one lacked."""
    known = set(map(ast.dump, earlier))
    return [statement.lineno for statement in mended if ast.dump(statement) not in known]
