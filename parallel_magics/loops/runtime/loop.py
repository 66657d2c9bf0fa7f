"""What lasts from one run of a loop to the next."""

import ast
import enum
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from parallel_magics.errors import ParallelError
from parallel_magics.loops.analysis.usage import target_names
from parallel_magics.loops.planning import programs
from parallel_magics.loops.runtime import finals
from parallel_magics.loops.runtime.feed import LoopFeed
from parallel_magics.loops.runtime.stage import Checkpoint
from parallel_magics.loops.runtime.tape import Tape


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
    tape: Tape = field(default_factory=Tape)
    stopped_at: tuple[Checkpoint, Checkpoint] | None = (
        None  # its first stage: before that iteration, and as it was left
    )

    def take_back_stage(self) -> None:
        """The iteration that was stopped runs again from its first line, so it must not count or draw twice."""
        if self.stopped_at and self.stopped_at[1].is_current(self.namespace):
            self.stopped_at[0].restore(self.namespace)
        self.stopped_at = None

    def check_tape(self, reads: Collection[str]) -> None:
        """What was read ahead must go to a run that makes these reads."""
        for call in sorted(self.tape.owed - set(reads)):
            raise ParallelError(
                f"The loop had read ahead with `{call}`, and what that gave would now be lost. "
                "Keep that call and the options as they were, or run the cell from its top."
            )

    def targets_of(self, item: object) -> dict[str, Any]:
        variables = {"_pm_item": item}
        exec(programs.binding_code(self.syntax, self.filename), {}, variables)
        return {name: variables[name] for name in target_names(self.syntax.target)}
