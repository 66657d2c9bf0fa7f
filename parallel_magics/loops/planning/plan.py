"""The `Plan`, which says which parts of a loop run in workers and which in the kernel."""

import ast
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from parallel_magics.loops.analysis.carried import Objects
from parallel_magics.loops.analysis.columns import ReadColumns
from parallel_magics.loops.analysis.facts import Path
from parallel_magics.loops.analysis.guesses import Parts, Skip
from parallel_magics.loops.analysis.slots import Slots
from parallel_magics.loops.analysis.usage import jumps
from parallel_magics.loops.planning.comprehensions import are_elements
from parallel_magics.loops.planning.prologue.plan import ProloguePlan
from parallel_magics.loops.planning.steps import Step

FORCED = "--ordered names it"  # the reason in `Plan.carried` for a variable that the user keeps in the kernel


@dataclass
class Plan:
    """How one loop is to run: what workers do, the kernel's steps, and what must be checked while it runs."""

    loop: ast.For
    body: list[ast.stmt]  # the worker's code, with a `Step` node wherever it records a step
    steps: list[Step]
    carried: dict[str, str]  # the variables that stay in the kernel, each with the reason
    sent_targets: list[str]  # the loop's targets that workers get, then the values read or computed for them
    whole_item: bool  # workers get the item as it is
    slots: Slots  # the container elements, such as `a[i]`, and the files that each item reads and writes
    bound: set[str]  # the iteration's variables: `rebound`, `private`, the targets and the values sent with them
    rebound: set[str]  # the variables that the body assigns
    private: set[str]  # the variables that --private names
    handed_over: list[str]  # variables that go to the kernel at the end of each iteration that assigns them
    temporaries: list[str]  # variables whose last value is fetched from workers when the loop ends
    deleted: set[str]  # the variables that the body may delete
    # All temporaries, including those that threads move to `handed_over`.
    incidental: list[str] = field(default_factory=list)
    # The objects that the loop changes; no item may hold them.
    changed: dict[str, Objects] = field(default_factory=dict)
    paths: dict[str, list[Path]] = field(default_factory=dict)  # the lookups from each variable to those objects
    dataframes: list[tuple[str, Any]] = field(default_factory=list)  # those that the kernel may change, by variable
    careful: bool = False  # the worker may change a value after recording it
    risky: bool = False  # the kernel may change the item
    hides_changes: bool = False  # the kernel makes calls whose effect we do not know
    quiet: bool = True  # the kernel's steps print and display nothing
    cost: int = 0  # how many parts of those steps could be slow
    work: int = 0  # how many parts of the worker's code could be slow
    makes_calls: bool = True  # the worker's code may make a call that is not known to be quick
    uses: set[str] = field(default_factory=set)  # the outer variables that the loop uses, directly or through functions
    kernel_uses: set[str] = field(default_factory=set)  # the variables that the steps and the prologue use
    # Patterns for the paths that steps write directly and for those that they read, if a worker's calls follow them.
    kernel_files: tuple[Sequence[str], Sequence[str]] = (), ()
    columns: list[ReadColumns] = field(default_factory=list)  # dataframe columns of which workers read copies
    skip: Skip | None = None  # a test that skips iterations, which workers make on copies and the kernel repeats
    # Variables whose attributes or entries each worker sets for itself.
    scratch: dict[str, Parts] = field(default_factory=dict)
    # Maps generated names of copies and entries to the user's text.
    stand_ins: dict[str, str] = field(default_factory=dict)
    prologue: ProloguePlan | None = None  # the prologue; `loop` then holds only the rest of the body

    def texts(self) -> dict[str, str]:
        """Map each generated name or expression in the plan's code to the text that the user wrote, for messages."""
        return self.slots.texts() | self.stand_ins | (self.prologue.texts if self.prologue else {})

    def copies(self) -> dict[str, Any]:
        """Return the copies that workers get of variables that the loop changes, under their generated names."""
        for_skip = {self.skip.stand_ins[name]: each for name, each in self.skip.copies.items()} if self.skip else {}
        return for_skip | {each.stand_in: each.copy for each in self.columns}

    @property
    def only_gathers(self) -> bool:
        """Whether the loop is a plain comprehension: workers list the elements, and the kernel collects them.

        Such a loop gets simpler code in workers, and the kernel can add many elements to the result at once.
        """
        match self.body:
            case [ast.For(_, elements, [Step(subexpressions=[])])]:
                return are_elements(elements) and self.whole_item and not (self.prologue or self.handed_over)
        return False

    def workers_side(self) -> list[ast.AST]:
        """Return all the code that a worker runs, including its part of each step.

        Checks search it for calls and variables that would be unsafe in a worker.
        """
        return [*self.body, *(part for step in self.steps for part in step.workers_part())]

    def around_first_step(self) -> tuple[list[ast.AST], list[ast.AST]]:
        """Return the code of the workers and the prologue that is due before the first ordered statement, and the rest.

        The rest runs before that statement all the same, and so misses its changes.
        """
        early: list[ast.AST] = [*itertools.takewhile(lambda each: not _steps_in([each]), self.body)]
        late: list[ast.AST] = [*self.body[len(early) :]]
        if late and isinstance(late[0], Step):
            early += late.pop(0).workers_part()  # type: ignore[attr-defined]
        late += [part for step in _steps_in(late) for part in step.workers_part()]
        for each in self.prologue.body if self.prologue else ():
            (late if self.steps and (each.end_lineno or 0) >= self.steps[0].lineno else early).append(each)
        return early, late

    @property
    def breaks(self) -> list[ast.Break]:
        """The `break` statements that end the loop only after later iterations may already have started."""
        return [jump for jump in jumps(self.loop.body) if isinstance(jump, ast.Break)]


def _steps_in(nodes: list[Any]) -> list[Step]:
    return [node for each in nodes for node in ast.walk(each) if isinstance(node, Step)]
