"""The receiving side of a transfer: where rebuilt definitions and reopened handles belong."""

import sys
from collections.abc import Callable, Container
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple


class Attachment(NamedTuple):
    """A value that the kernel has put on an imported module or class."""

    module: str
    path: tuple[str, ...]  # from the module to the class, if any
    name: str
    value: Any
    is_table: bool = False  # add the value's entries to the existing container, instead of replacing it


@dataclass
class Scope:
    """The context for unpickling: the namespace to fill, and what must be undone or closed afterwards."""

    namespace: dict[str, Any]  # the globals of notebook functions
    reuse_classes: bool = False  # reuse an earlier job's classes, since state that outlives a job holds instances
    kept: Container[str] = ()  # variables that must not be overwritten
    kept_classes: Container[type] = ()  # classes whose attributes must not be overwritten
    received: dict[str, Any] = field(default_factory=dict)  # the variables that have been set
    closers: list[Callable[[], object]] = field(default_factory=list)  # each closes a handle that may hold a lock
    attachments: list[Attachment] = field(default_factory=list)


current: ContextVar[Scope] = ContextVar("scope")  # set while a parcel is opened


def namespace() -> dict[str, Any]:
    """Return the globals for the notebook functions that are being unpickled."""
    return current.get().namespace


def set_variable(name: str, value: object) -> None:
    """Set a variable in the receiver's namespace during unpickling, unless the scope says to keep it."""
    if name not in (scope := current.get()).kept:
        scope.namespace[name] = scope.received[name] = value


def _call(function: Callable[[], Any]) -> Any:
    """Supply the code that `call_from` runs with other globals."""
    return function()


def call_from(variables: dict[str, Any], load: Callable[[], Any]) -> Any:
    """Call `load`, from a frame whose globals are `variables` if statsmodels is imported.

    statsmodels evaluates a model's formula again while unpickling it, with the globals of the caller of `load`.
    """
    return FunctionType(_call.__code__, variables)(load) if "statsmodels" in sys.modules else load()
