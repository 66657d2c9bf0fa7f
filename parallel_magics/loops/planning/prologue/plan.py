"""What a first stage is, and what may go into one."""

import ast
from dataclasses import dataclass, field
from typing import Any

from parallel_magics.loops.analysis.carried import Uses
from parallel_magics.loops.analysis.draws import Place
from parallel_magics.loops.analysis.effects import Effects
from parallel_magics.loops.analysis.facts import Facts

ENDED = "_pm_ended"  # the stage sets it at a `break`
UNTIL = "_pm_until"  # and runs no statement below this line


@dataclass(kw_only=True)
class ProloguePlan:
    """A loop's first stage, and the rest of its body."""

    body: list[ast.stmt] = field(default_factory=list)
    rest: list[ast.stmt] = field(default_factory=list)
    values: list[str] = field(default_factory=list)  # the stage's variables that go with the item
    variables: set[str]  # the carried ones that only the stage changes
    readers: set[str]  # those among them that the rest never sees
    draws: dict[Place, Any]  # with their generators
    reads: set[str] = field(default_factory=set)  # the calls of those, as text
    refitted: set[str] = field(default_factory=set)  # estimators, of which each iteration fits a copy
    depths: dict[str, int] = field(default_factory=dict)  # how far down the stage changes a variable's containers
    texts: dict[str, str] = field(default_factory=dict)  # each value, as the user wrote it
    lines: dict[int, bool] = field(default_factory=dict)  # those that it has a part in; True if it has the whole
    breaks: bool = False


@dataclass
class PrologueChoices:
    """What may go ahead, and what the rest of the loop is like."""

    facts: Facts
    effects: Effects
    uses: Uses
    variables: set[str]
    readers: set[str]
    draws: dict[Place, Any]
    barred: set[str]  # the kernel's own variables, which the stage must not read
