"""Handles a `%%parallel` that is not on a cell's first line, where IPython would say that there is no such magic."""

import re
from typing import Any, NoReturn

from IPython.core.error import UsageError

from parallel_magics.patches import Patches

_MAGIC = re.compile(r"%%parallel(\s|$)")


def install(shell: Any, patches: Patches) -> None:
    """Accept `%%parallel` below leading comments, and give a helpful error where it is below code."""
    shell.input_transformers_cleanup.append(_lift_over_comments)
    patches.on_undo(_remove_transformer, shell)
    # Below the first line, IPython reads `%%parallel` as a line magic named `%parallel`.
    shell.register_magic_function(_misplaced, magic_name="%parallel")


def _remove_transformer(shell: Any) -> None:
    if _lift_over_comments in shell.input_transformers_cleanup:
        shell.input_transformers_cleanup.remove(_lift_over_comments)


def _lift_over_comments(lines: list[str]) -> list[str]:
    """Move `%%parallel` above any leading comments and blank lines. The code keeps its line numbers."""
    first = next((n for n, line in enumerate(lines) if line.strip()[:1] not in ("", "#")), 0)
    return [lines[first], *lines[:first], *lines[first + 1 :]] if first and _MAGIC.match(lines[first]) else lines


def _misplaced(line: str) -> NoReturn:
    """%%parallel goes on the first line of its cell."""
    raise UsageError(
        "%%parallel must be the first line of its cell. Move it to the top: "
        "the statements before the loop then run as usual."
    )
