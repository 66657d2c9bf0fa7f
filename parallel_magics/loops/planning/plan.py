"""How one loop is to run."""

import ast
from dataclasses import dataclass, field
from typing import Any

from parallel_magics.loops.analysis.carried import Objects
from parallel_magics.loops.analysis.columns import ReadColumns
from parallel_magics.loops.analysis.facts import Path
from parallel_magics.loops.analysis.guesses import Parts, Skip
from parallel_magics.loops.analysis.slots import Slots
from parallel_magics.loops.analysis.usage import jumps
from parallel_magics.loops.planning.prologue.plan import ProloguePlan
from parallel_magics.loops.planning.steps import Step

FORCED = "--ordered names it"


@dataclass
class Plan:
    """How one loop is to run: what workers do, the kernel's steps, and what the guards must watch."""

    loop: ast.For
    body: list[ast.stmt]  # the worker's, with `Step` nodes where it records a step
    steps: list[Step]
    carried: dict[str, str]
    sent_targets: list[str]  # the loop's targets that workers get, and then the slots
    whole_item: bool  # workers get the item as it is
    slots: Slots
    bound: set[str]
    rebound: set[str]  # those that the body assigns
    private: set[str]
    handed_over: list[str]  # variables that go to the kernel at the end of each iteration that assigns them
    temporaries: list[str]  # those whose last value is fetched when the loop ends
    deleted: set[str]
    incidental: list[str] = field(default_factory=list)  # the temporaries, even where they are handed over
    changed: dict[str, Objects] = field(default_factory=dict)  # no item may hold these
    paths: dict[str, list[Path]] = field(default_factory=dict)  # that lead to them
    dataframes: list[tuple[str, Any]] = field(default_factory=list)  # that the kernel may change, by variable
    careful: bool = False  # the worker may change a value after recording it
    risky: bool = False  # the kernel may change the item
    hides_changes: bool = False  # the kernel makes calls whose effect we do not know
    quiet: bool = True  # the kernel's steps show nothing
    cost: int = 0  # how many parts of those steps could be slow
    work: int = 0  # and how many of the worker's
    makes_calls: bool = True  # the worker's side may make one that we do not know to be quick
    uses: set[str] = field(default_factory=set)  # the variables from outside, also through functions
    kernel_uses: set[str] = field(default_factory=set)  # those that its steps and its first stage use
    columns: list[ReadColumns] = field(default_factory=list)
    skip: Skip | None = None
    scratch: dict[str, Parts] = field(default_factory=dict)  # the variables that it sets in each worker
    stand_ins: dict[str, str] = field(default_factory=dict)  # names for those and for own entries, with their texts
    ahead: ProloguePlan | None = None  # the first stage. `loop` then has the rest of the body

    def texts(self) -> dict[str, str]:
        """What stands in its code for each value that the kernel sends, and that as the user wrote it."""
        return self.slots.texts() | self.stand_ins | (self.ahead.texts if self.ahead else {})

    def copies(self) -> dict[str, Any]:
        """What workers get of the variables that the loop changes, under the names that its code has for those."""
        for_skip = {self.skip.stand_ins[name]: each for name, each in self.skip.copies.items()} if self.skip else {}
        return for_skip | {each.stand_in: each.copy for each in self.columns}

    def workers_side(self) -> list[ast.AST]:
        return [*self.body, *(part for step in self.steps for part in step.workers_part())]

    @property
    def breaks(self) -> list[ast.Break]:
        """Those that are seen only when later iterations may have started."""
        return [jump for jump in jumps(self.loop.body) if isinstance(jump, ast.Break)]
