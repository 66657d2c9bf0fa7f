"""Finds the variables that must stay in the kernel (the loop's "carried" variables), and the reason for each."""

import ast
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable
from types import FunctionType, ModuleType
from typing import Any

from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.effects import Effects, Write
from parallel_magics.loops.analysis.estimators import method_called
from parallel_magics.loops.analysis.facts import UNKNOWN, Facts, is_dataframe
from parallel_magics.loops.analysis.usage import CURRENT_AXES, callee, calls_in, remembered, usage, walk
from parallel_magics.transfer.adapters import duckdb_
from parallel_magics.transfer.attributes import CONTAINERS
from parallel_magics.transfer.callees import changes_itself
from parallel_magics.transfer.names import EVALUATORS, names_in, words
from parallel_magics.transfer.origin import code_of, is_users
from parallel_magics.transfer.tracking.memory import Extents, arrays_among
from parallel_magics.transfer.tracking.state import has_identity

OWN_GLOBAL = "of which each thread has its own"  # ends the reason about a global that the loop assigns
_PYPLOT = ("matplotlib.pyplot", "pylab", "seaborn")


class Uses:
    """Finds the variables that code uses indirectly, through the functions that it calls.

    Using a function counts as using every variable that the function reads or assigns.
    """

    def __init__(self, body: list[ast.stmt], facts: Facts, bound: Collection[str]) -> None:
        self._facts, self._bound = facts, bound
        self.skipped: set[str] = set()  # containers that the loop fills; they may be huge, and hold no code
        # The variables read by functions that the loop defines.
        self._later: defaultdict[str, set[str]] = defaultdict(set)
        for call in (each for each in calls_in(*body) if callee(each) in EVALUATORS):  # as in `frame.query(text)`
            for name in usage(*call.args).reads:
                self._later[name].update(words(text) if isinstance(text := facts.value(name), str) else ())
        for node in walk(*body):
            if isinstance(node, ast.Assign | ast.NamedExpr | ast.FunctionDef | ast.ClassDef):
                found = usage(node)
                for name in found.binds:
                    self._later[name] |= found.later

    def _surveyed(self, name: str) -> bool:
        """Return whether this variable's value is known before the loop, and is to be searched for functions."""
        return name not in self.skipped and (name not in self._bound or name in self._facts.first)

    def reach(self, names: Iterable[str]) -> dict[str, str]:
        """Map each variable that `names` use, directly or not, to the one of `names` through which it is used."""
        found = {name: name for name in sorted(names)}
        queue = list(found)
        for name in queue:
            further = set(self._later.get(name, ()))
            if self._surveyed(name):
                further |= self._facts.survey(name).reads | self._facts.survey(name).writes
            queue += (new := sorted(each for each in further if each not in found))
            found.update(dict.fromkeys(new, found[name]))
        return found

    def rebinds(self, names: Iterable[str]) -> set[str]:
        """Return the variables that the functions reached from `names` assign with `global`.

        The planner counts them as assigned by the statement that uses `names`, though its syntax does not show that.
        """
        return set().union(*(self._facts.survey(name).writes for name in self.reach(names) if self._surveyed(name)))

    def surveyed(self, names: Iterable[str]) -> list[str]:
        """Return the variables reached from `names` whose values can be inspected with `Facts.survey`."""
        return [name for name in self.reach(names) if self._surveyed(name)]


class Objects:
    """A set of objects that also matches any view of the arrays in it."""

    def __init__(self, objects: Iterable[Any] = ()) -> None:
        self.by_id = {id(obj): obj for obj in objects if obj is not UNKNOWN and has_identity(obj)}
        self._extents = Extents((array, 0) for array in arrays_among(self.by_id.values()))

    def match(self, objects: Collection[Any]) -> Any:
        """Return a list with one of `objects` that is in the set, or an empty list if none is."""
        if common := self.by_id.keys() & map(id, objects):
            return [self.by_id[common.pop()]]
        arrays = arrays_among(objects) if self._extents else []
        return next(([array] for array in arrays if self._extents.overlapping(array)), [])


def changed_by(writes: Iterable[list[Any]]) -> Objects:
    """Return all objects that some writes may change. Each write is given as a list of its possible targets.

    The planner looks for these objects in other variables, which must then stay in the kernel too.
    """
    return Objects(each for objects in writes for obj in objects for each in calls.changed_with(obj))


def is_pyplot(value: object) -> bool:
    """Return whether the value is pyplot, pylab or seaborn, or one of their functions, which share a current figure."""
    if isinstance(value, ModuleType):
        return value.__name__ in _PYPLOT
    return isinstance(value, FunctionType) and str(value.__module__).startswith(_PYPLOT)


class Carried:
    """Works out which variables must stay in the kernel.

    `reasons` maps each such variable to the reason. `changed` holds the objects that the loop changes, by variable.
    The `exempt` variables are private to each worker, so a change to one does not keep it in the kernel.
    """

    def __init__(
        self, body: list[ast.stmt], facts: Facts, effects: Effects, uses: Uses, exempt: Collection[str]
    ) -> None:
        self.reasons: dict[str, str] = {}
        self.writes: defaultdict[str, list[Write]] = defaultdict(list)
        self.aliases: dict[str, str] = {}  # maps a variable to a changed one with which it shares an object
        for write in (write for statement in body for write in effects.writes(statement)):
            if effects.is_outside(write.root) and write.root not in exempt and write.root not in facts.scratch:
                self.writes[write.root].append(write)
                self.reasons.setdefault(write.root, f"line {write.node.lineno} changes it")
        self.changed = {
            name: changed_by({w.path: effects.objects(w) for w in writes}.values())
            for name, writes in self.writes.items()
        }
        uses.skipped |= {name for name in self.writes if type(facts.value(name)) in CONTAINERS}
        # The variables with known values that the loop uses, directly or through functions.
        self.names = [name for name in uses.surveyed(usage(*body).reads) if name not in exempt]
        for name in {*self.names, *self.writes}:
            survey = facts.survey(name) if name not in uses.skipped else None
            objects = survey.objects if survey else [facts.value(name)]
            for other in self._changed_among(objects, 0, len(self.changed)):
                if other != name:
                    self.aliases[name] = other
                    self.reasons.setdefault(name, f"it shares an object with `{other}`, which the loop changes")
            if survey and survey.obstacle:
                self.reasons[name] = survey.obstacle
            for own in (
                sorted(filter(effects.is_bound, survey.reads | survey.writes)) if survey and facts.in_threads else ()
            ):
                self.reasons.setdefault(name, f"it uses the global `{own}`, {OWN_GLOBAL}")
        if facts.in_threads:
            self._carry_holders_of_changed_items(body, facts, effects)
        helpers = [each for each in facts.callees.functions if each.__name__ != "__init__"] if facts.in_threads else []
        stored = set[str]().union(*(names_in(code_of(each)).stored_attributes for each in helpers))
        for node in walk(*body):
            match node:
                case ast.Attribute(ast.Name(name), word) if duckdb_.kernel_state((), [(name, word)], facts.namespace):
                    self.reasons[name] = duckdb_.WHY
                case ast.Attribute(ast.Name(name), word, ast.Load()) if word in stored and effects.is_outside(name):
                    if is_users(type(facts.value(name))) and name not in exempt:
                        self.reasons.setdefault(name, f"a call sets `{name}.{word}`, which line {node.lineno} reads")
        # The variables through which the loop may draw on pyplot's current figure.
        self.pyplot = [name for name in self.names if name == CURRENT_AXES or is_pyplot(facts.value(name))]
        if self.pyplot and (facts.in_threads or not self._makes_own_figure(body, facts)):
            self.reasons.update(dict.fromkeys(self.pyplot, "the iterations draw on one figure"))

    def _carry_holders_of_changed_items(self, body: list[ast.stmt], facts: Facts, effects: Effects) -> None:
        """Keep in the kernel any item that the loop changes, and the variables through which it also reads that item.

        A thread changes its item at once, so another thread must not read that item through a variable.
        """
        writes = [write for statement in body for write in effects.writes(statement) if write.root in facts.first]
        changed = {write.root: effects.objects(write) for write in writes}
        for name, method in map(method_called, effects.index.calls):
            if name in facts.first and changes_itself(type(facts.value(name)), method):
                changed[name] = [facts.value(name)]
        for name in self.names if changed else ():
            parents = [effects.index.parents.get(each) for each in effects.index.mentions[name]]
            is_only_measured = parents and all(isinstance(each, ast.Call) and callee(each) == "len" for each in parents)
            for target, objects in () if is_only_measured or name in facts.first else changed.items():
                if Objects(objects).match(facts.survey(name).objects):
                    self.reasons.setdefault(name, f"it holds `{target}`, which the loop changes")
                    self.reasons.setdefault(target, f"the loop changes it, and reads it through `{name}`")

    def _changed_among(self, objects: list[Any], start: int, stop: int) -> list[str]:
        """Return the variables of `changed`, from `start` to `stop`, whose changes affect any of `objects`.

        The search halves the range, to avoid testing each variable.
        """
        names, changed = self._changed_in(start, stop)
        if not (found := changed.match(objects)) or len(names) == 1:
            return names if found else []
        middle = (start + stop) // 2
        return self._changed_among(objects, start, middle) + self._changed_among(objects, middle, stop)

    @remembered
    def _changed_in(self, start: int, stop: int) -> tuple[list[str], Objects]:
        """Return the variables of `changed` from `start` to `stop`, and all their changed objects as one set."""
        names = list(self.changed)[start:stop]
        if len(names) == 1:
            return names, self.changed[names[0]]
        return names, Objects(obj for name in names for obj in self.changed[name].by_id.values())

    def unshared(self, facts: Facts, excluded: Collection[str]) -> list[str]:
        """Return the changed variables that have no alias, and that no function uses.

        The loop's own lines show every use of these. So the planner may give workers just the part that an item needs,
        such as `cache[key]` or one column, and the lines that read it need not run in the kernel.
        """
        used_by_functions = set().union(*(facts.survey(name).reads for name in self.names))
        shared = {*excluded, *self.aliases, *self.aliases.values(), *used_by_functions}
        return [name for name in self.writes if name not in shared]

    def dataframes(self, facts: Facts) -> list[tuple[str, Any]]:
        """Return the dataframes that stay in the kernel or that the loop changes, each with its variable's name.

        If the loop's iterable reads from one of them, the run checks for writes to rows that it has yet to reach.
        """
        inside = [(name, obj) for name, objects in self.changed.items() for obj in objects.by_id.values()]
        named = [(name, facts.value(name)) for name in self.reasons]
        return [(name, obj) for name, obj in named + inside if is_dataframe(obj)]

    def _makes_own_figure(self, body: list[ast.stmt], facts: Facts) -> bool:
        """Return whether each iteration appears to draw on a pyplot figure of its own."""
        mentioned = {name for name in self.pyplot if isinstance(facts.value(name), FunctionType)}
        for node in walk(*body):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in self.pyplot:
                mentioned.add(node.attr)
        for name in self.names:
            if name not in self.reasons and facts.survey(name).reads.intersection(self.pyplot):
                mentioned |= facts.survey(name).mentions
        pyplot = sys.modules.get("matplotlib.pyplot")
        prepared = pyplot is not None and pyplot.get_fignums()  # the first iteration would draw on that one
        wanted = Effect.MAKES_FIGURE if prepared else Effect.MAKES_FIGURE | Effect.ENDS_FIGURE
        return any(calls.of_name(word) & wanted for word in mentioned)
