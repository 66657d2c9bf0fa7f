"""Puts the kernel's attachments on a worker's modules and classes, and takes them off again."""

import functools
from contextlib import ExitStack
from typing import Any

from parallel_magics.transfer.reducers.rebuild import set_class_attribute
from parallel_magics.transfer.scope import Attachment
from parallel_magics.transfer.tracking.changes import same_content
from parallel_magics.worker.environment.imports import importer

_ABSENT = object()


def attach(attachment: Attachment, undo: ExitStack) -> None:
    importer.when_imported(attachment.module, functools.partial(_attach, attachment, undo))


def _attach(attachment: Attachment, undo: ExitStack, module: object) -> None:
    owner = functools.reduce(getattr, attachment.path, module)
    before = vars(owner).get(attachment.name, _ABSENT)
    if not same_content(before, attachment.value):  # else keep the object that the module's own code holds
        _put(owner, attachment.name, attachment.value)
        undo.callback(_put, owner, attachment.name, before)


def _put(owner: Any, name: str, value: object) -> None:
    if value is _ABSENT:
        if name in vars(owner):
            delattr(owner, name)
    elif isinstance(owner, type):
        set_class_attribute(owner, name, value)
    else:
        vars(owner)[name] = value
