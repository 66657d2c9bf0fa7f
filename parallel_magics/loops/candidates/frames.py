"""Copies the variables of a running function for a loop inside it, and writes back what the loop has assigned."""

import builtins
import inspect
import re
import sys
import traceback
from collections.abc import Collection
from types import FrameType

from parallel_magics.loops.runtime.variables import Variables
from parallel_magics.transfer.adapters import cpython


class FrameVariables(Variables):
    """The variables of one entry into a candidate loop.

    The locals of its function, and the globals of its module if that is not the notebook, are copied as the loop's own.
    A worker has a single namespace, so such a variable is renamed if the notebook has one of the same name.
    """

    def __init__(self, frame: FrameType, used: Collection[str], assigned: Collection[str]) -> None:
        code, home = frame.f_code, frame.f_globals
        self._frame, self._assigned, self.home = frame, assigned, (code.co_name, code.co_qualname)
        super().__init__(namespace := home if home.get("__name__") == "__main__" else vars(sys.modules["__main__"]))
        in_function = code.co_flags & inspect.CO_OPTIMIZED
        self.local = {*code.co_varnames, *code.co_cellvars, *code.co_freevars} & set(used) if in_function else set()
        self.outer = self.local.intersection(code.co_freevars)  # those of the functions around this one
        self.of_module: set[str] = set()
        if home is not namespace:
            self.of_module = {n for n in used if n not in self.local and (n in home or n in namespace or n in assigned)}
        own, suffix = cpython.locals_of(frame) if self.local else {}, "".join(filter(str.isalnum, code.co_name))
        self.names: dict[str, str] = {}  # the new name of each renamed variable
        for name in sorted(self.local | self.of_module):
            other = name
            while other in namespace or hasattr(builtins, other) or (other != name and other in used):
                other = self.names[name] = f"{other}_of_{suffix}"
            self.declare(other)
            for scope in (own,) if name in self.local else (vars(builtins), home):
                if name in scope:
                    self[other] = scope[name]

    def as_written(self, words: str) -> str:
        """Put the user's own names for the variables into a message."""
        for name, other in self.names.items():
            words = re.sub(rf"\b{other}\b", name, words)
        return words

    def unbound_local(self, error: NameError) -> UnboundLocalError | None:
        """Return the error that the function itself would have raised if `error` is about its local, or else None.

        A job holds the function's locals as globals or closure variables, for which Python raises a plain `NameError`.
        """
        name = self.as_written(error.name or "")
        is_local = name in self.local - self.outer and type(error) is NameError
        if not is_local or traceback.extract_tb(error.__traceback__)[-1].name != self.home[0]:
            return None
        made = UnboundLocalError(f"cannot access local variable {name!r} where it is not associated with a value")
        vars(made).update(vars(error))
        return made.with_traceback(error.__traceback__)

    def write_back(self) -> None:
        """Copy the variables that the loop may assign back into the running function and its module."""
        own = self._frame.f_locals if self.local else {}
        for name in (self.local | self.of_module).intersection(self._assigned):
            scope, other = own if name in self.local else self._frame.f_globals, self.names.get(name, name)
            if other in self:
                scope[name] = self[other]
            elif type(scope) is dict:
                scope.pop(name, None)
        if self.local:
            cpython.store_locals(self._frame)
