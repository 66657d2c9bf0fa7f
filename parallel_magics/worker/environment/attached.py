"""Applies and undoes, in a worker, the values that the kernel has set on imported modules and classes."""

import functools
from contextlib import ExitStack
from typing import Any

from parallel_magics.transfer.reducers.rebuild import set_class_attribute
from parallel_magics.transfer.scope import Attachment
from parallel_magics.transfer.tracking.changes import same_content
from parallel_magics.worker.environment.imports import importer

_ABSENT = object()


def attach(attachment: Attachment, undo: ExitStack) -> None:
    """Apply an `Attachment` now, or once its module is imported."""
    if attachment.is_table:  # let the library register its own entries first
        importer.when_package_imported(attachment.module, functools.partial(_add_entries, attachment))
    else:
        importer.when_imported(attachment.module, functools.partial(_attach, attachment, undo))


def _add_entries(attachment: Attachment, module: object) -> None:
    """Add the kernel's entries to a module's dict, set or list, in place, since the library may have other references.

    The entries stay after the job, because a module that was imported to register them would not do so again.
    """
    table: Any = functools.reduce(getattr, (*attachment.path, attachment.name), module)
    entries = attachment.value
    if isinstance(table, dict | set):
        table.update(entries)
    elif not same_content(table, entries):
        table[:] = [*entries, *(each for each in table if not any(same_content(each, new) for new in entries))]


def _attach(attachment: Attachment, undo: ExitStack, module: object) -> None:
    """Set the attachment's attribute on its module or class, until `undo` is closed."""
    owner = functools.reduce(getattr, attachment.path, module)
    before = vars(owner).get(attachment.name, _ABSENT)
    if not same_content(before, attachment.value):  # else keep the object that the module's own code holds
        _put(owner, attachment.name, attachment.value)
        undo.callback(_put, owner, attachment.name, before)


def _put(owner: Any, name: str, value: object) -> None:
    """Set an attribute of a module or class, or delete it if `value` is `_ABSENT`."""
    if value is _ABSENT:
        if name in vars(owner):
            delattr(owner, name)
    elif isinstance(owner, type):
        set_class_attribute(owner, name, value)
    else:
        vars(owner)[name] = value
