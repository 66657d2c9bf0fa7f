"""What lasts from one run of a loop to the next."""

import ast
import enum
from dataclasses import dataclass, field
from typing import Any

from parallel_magics.loops.analysis.usage import target_names
from parallel_magics.loops.planning import programs
from parallel_magics.loops.runtime import finals
from parallel_magics.loops.runtime.feed import LoopFeed


class Ending(enum.Enum):
    """Whether a loop has come to an end, and how."""

    NOT_YET = "Further iterations are due."
    INPUT = "It has come to the end of its input. Only iterations that were left out can still run."
    BREAK = "An iteration has left it."
    REFUSED = "A guard has found that it would not give the serial answer."


@dataclass(kw_only=True)
class Loop:
    """One loop of a cell, with what its earlier runs have left for the next."""

    syntax: ast.For
    filename: str
    namespace: dict[str, Any]
    feed: LoopFeed
    ending: Ending = Ending.NOT_YET
    first: list[Any] = field(default_factory=list)  # holds the first item, by which the planner judges the others
    program: object = None  # what the records in the ledger were made by
    waiting: dict[str, finals.Final] = field(default_factory=dict)  # the temporaries that go with those records
    half_applied: int | None = None  # the iteration that the kernel's side was stopped in

    def targets_of(self, item: object) -> dict[str, Any]:
        variables = {"_pm_item": item}
        exec(programs.binding_code(self.syntax, self.filename), {}, variables)
        return {name: variables[name] for name in target_names(self.syntax.target)}
