"""Compares an edited cell with the earlier version whose stopped loop `--resume` continues."""

import ast

from parallel_magics.errors import ParallelError
from parallel_magics.loops.analysis.copying import rewritten
from parallel_magics.loops.analysis.effects import Effects
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import callee, target_names, usage, walk_scope
from parallel_magics.loops.planning.remainder import blocks
from parallel_magics.loops.planning.sites import Site


def _without_bar(node: ast.AST) -> ast.AST | None:
    """Take tqdm off an iterable, since it gives the same items. This is a callback for `rewritten`."""
    is_bar = isinstance(node, ast.Call) and callee(node) == "tqdm"
    return next(iter(rewritten(getattr(node, "args", [])[:1], _without_bar)), None) if is_bar else None


def _source(site: Site) -> str:
    """Return the source text of the loop's iterable, without any tqdm around it."""
    return ast.unparse(rewritten([site.loop.iter], _without_bar)[0])


def _is_like(site: Site, other: Site) -> bool:
    """Return whether two loops have the same iterable, and are both `for` loops or the same kind of comprehension."""
    return (_source(site), site.container) == (_source(other), other.container)


def outputs(site: Site) -> set[str]:
    """Return the variables in which a loop collects its results, as far as its syntax shows.

    They show whether an edited loop is still the stopped one, and whether a new cell discards that one's results.
    """
    if site.container:
        return usage(site.statement).binds
    body = site.loop.body
    effects = Effects(body, Facts({}), (), ())
    changed = {write.root for statement in body for write in effects.writes(statement) if write.direct}
    assignments = (usage(node) for node in walk_scope(*body) if isinstance(node, ast.Assign | ast.withitem))
    return changed.difference(target_names(site.loop.target), *(each.binds - each.reads for each in assignments))


def _check_outputs(earlier: set[str], mended: set[str]) -> None:
    """Raise `ParallelError` if both versions of the loop collect results, but in no common variable."""
    if earlier and mended and earlier.isdisjoint(mended):
        raise ParallelError(
            f"--resume goes on with the last loop, which fills `{min(earlier)}`. This one fills `{min(mended)}`, which "
            "would lack the earlier items.\nLeave --resume out to run the cell from its top."
        )


def has_like(stopped: Site, sites: list[Site]) -> bool:
    """Return whether any of `sites` is the same kind of loop as the stopped one, over the same iterable.

    If several loops have stopped and `has_same` fits none, `--resume` chooses among them by this.
    """
    return any(_is_like(site, stopped) for site in sites)


def has_same(stopped: Site, sites: list[Site]) -> bool:
    """Return whether any of `sites` is like the stopped loop and shares an output with it, or neither has outputs.

    A cell with such a loop resumes the stopped one under `--resume`, and otherwise replaces it.
    """
    filled = outputs(stopped)
    return any(_is_like(site, stopped) and (filled & outputs(site) or filled == outputs(site)) for site in sites)


def counterpart(earlier: list[Site], number: int, mended: list[Site]) -> int:
    """Return the index of the edited cell's loop that matches the earlier cell's loop `number`.

    Raise `ParallelError` if none matches in its iterable and its outputs. The remaining items come from the earlier
    input, so a different iterable would be silently ignored.
    """
    stopped = earlier[number]
    twins = [n for n, site in enumerate(earlier) if _is_like(site, stopped)]
    found = [n for n, site in enumerate(mended) if _is_like(site, stopped)]
    if len(found) in (len(twins), 1):
        chosen = found[twins.index(number) if len(found) > 1 else 0]
        _check_outputs(outputs(stopped), outputs(mended[chosen]))
        return chosen
    form = "`for` loop" if stopped.container is None else f"{stopped.container.__name__} comprehension"
    trouble = f"{len(found)} such, so it cannot tell which" if found else "no such loop"
    raise ParallelError(
        f"--resume goes on with the last loop, a {form} over `{_source(stopped)}`, and this cell has {trouble}.\n"
        "Mend the body alone, or leave --resume out to run the cell from its top."
    )


def statements_above(block: list[ast.stmt], site: Site, runner: str) -> list[ast.stmt]:
    """Return the statements that end above the loop, except other loops, which now call `runner` or a hook."""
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
    """Return the lines at which the edited cell has a statement that the earlier one lacked.

    A resume skips those statements, so the user is told of them.
    """
    known = set(map(ast.dump, earlier))
    return [statement.lineno for statement in mended if ast.dump(statement) not in known]
