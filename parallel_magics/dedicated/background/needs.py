"""Works out what some statements may use, so that they wait only for the background cells that they need."""

import ast
import functools
import sys
from collections.abc import Callable
from typing import Any

from parallel_magics.dedicated.background.objects import Key, Opaque, reach
from parallel_magics.dedicated.sending import needed_names
from parallel_magics.loops.analysis.draws import may_draw
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import callee, calls_in, usage, walk
from parallel_magics.transfer.callees import Callees, callees
from parallel_magics.transfer.names import names_in, words_of_code

_HIDE_NAMES = ("eval", "exec", "globals", "get_ipython")  # through these, code can use a variable without naming it
_OF_JOB = ("last_job", "peek", "cancel", "wait")  # calls that only find or control a job
_LIST_NAMES = ("vars", "dir", "locals")  # these expose every variable when called without an argument


class Needs:
    """The variables and objects that some statements may use, directly or through the notebook's functions.

    A pending background cell's `Claims` are compared with this, to decide whether the statements must wait for it.
    """

    def __init__(self, body: list[ast.stmt], namespace: dict[str, Any], may_use_anything: bool = False) -> None:
        """Analyse the statements. `may_use_anything` means that they may use any variable, as some magics do."""
        self._body, self._namespace = body, namespace
        nodes, own = walk(*body), needed_names(body)
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        own |= {
            word for text in texts for word in words_of_code(text, bool(attributes & {"query", "eval", "evaluate"}))
        }
        self._roots = [namespace[name] for name in own if name in namespace]
        self.callees: Callees = callees([each for each in self._roots if not isinstance(each, Opaque)], attributes)
        self.names, self.words = set(own), own | self.callees.words
        self.makes_calls = any(callee(call) not in _OF_JOB for call in calls_in(*body))
        for code, variables in self.callees.scopes:
            read = names_in(code).read
            self.names |= read if variables is namespace else set()
            self._roots += [variables[name] for name in read if name in variables]
            self._roots += [] if variables is namespace else [sys.modules.get(str(variables.get("__name__")))]
        lists = any(callee(call) in _LIST_NAMES and not call.args for call in calls_in(*body))
        hides = any(name in self.names and (name == "get_ipython" or name not in namespace) for name in _HIDE_NAMES)
        self.may_use_anything = (
            may_use_anything or lists or hides or "__main__" in self.callees.words | self.callees.strings
        )

    def again(self) -> "Needs":
        """Analyse the same statements again, since a background cell's results have changed the variables."""
        return Needs(self._body, self._namespace, self.may_use_anything)

    @functools.cached_property
    def objects(self) -> dict[Key, Any]:
        """Every object that the statements can reach. They must wait for a background cell that may change one."""
        return reach(self._roots, self._namespace)

    @functools.cached_property
    def may_draw(self) -> bool:
        """Whether the statements may draw from a global generator, even through a method such as `fit`.

        They must then wait for a background cell that draws too, so that seeded numbers come in the serial order.
        """
        return bool(calls_in(*self._body)) and may_draw(self._body, Facts(self._namespace))

    def variable_that_holds(self, is_wanted: Callable[[dict[Any, Any]], bool]) -> str | None:
        """Return the name of a variable whose reachable objects satisfy `is_wanted`, if there is one.

        The message that says why the statements wait names this variable.
        """
        namespace = self._namespace
        names = (name for name in sorted(self.names) if name in namespace)
        return next((name for name in names if is_wanted(reach([namespace[name]], namespace))), None)


def surely_assigned(body: list[ast.stmt]) -> set[str]:
    """Return the variables that these statements are sure to assign or delete if they complete.

    An earlier background cell that ends later must not overwrite those with its own values.
    """
    used = usage(*body)
    return used.sure | used.deletes
