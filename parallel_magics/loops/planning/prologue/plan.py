"""The classes that describe a loop's prologue, and what may go into one."""

import ast
from dataclasses import dataclass, field
from typing import Any

from parallel_magics.loops.analysis.carried import Uses
from parallel_magics.loops.analysis.draws import SourcePosition
from parallel_magics.loops.analysis.effects import Effects
from parallel_magics.loops.analysis.facts import Facts

ENDED = "_pm_ended"  # the variable that the prologue sets at a `break`
UNTIL = "_pm_until"  # the variable that holds the last line that the prologue may run


@dataclass(kw_only=True)
class ProloguePlan:
    """A loop's body, divided into its prologue (`body`) and the `rest`."""

    body: list[ast.stmt] = field(default_factory=list)
    rest: list[ast.stmt] = field(default_factory=list)
    values: list[str] = field(default_factory=list)  # names of the prologue's values that are sent with the item
    variables: set[str]  # variables that outlive an iteration, and that only the prologue changes
    readers: set[str]  # those among them, such as files, that only the prologue uses
    draws: dict[SourcePosition, Any]  # the position of each random draw, with its generator
    reads: set[str] = field(default_factory=set)  # the calls that read from `readers`, as text
    refitted: set[str] = field(default_factory=set)  # estimators, of which each iteration fits a copy
    depths: dict[str, int] = field(default_factory=dict)  # how many levels deep the prologue changes each variable
    texts: dict[str, str] = field(default_factory=dict)  # the user's text for each generated expression
    lines: dict[int, bool] = field(default_factory=dict)  # the prologue's lines; False if it runs only a part


@dataclass
class PrologueChoices:
    """The variables, reads and random draws that may go into a prologue, and the analysis of the loop."""

    facts: Facts
    effects: Effects
    uses: Uses
    variables: set[str]
    readers: set[str]
    draws: dict[SourcePosition, Any]
    barred: set[str]  # the kernel's own variables, which the prologue must not read
