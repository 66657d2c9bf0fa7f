"""Applies the changes that a dedicated process has sent back to the notebook's variables and objects."""

import os
import sys
from collections.abc import Container, Sequence
from typing import Any

from parallel_magics.dedicated.messages import DELETED, Results, Sent
from parallel_magics.errors import ParallelError, headline
from parallel_magics.transfer import references, tokens
from parallel_magics.transfer.pickling import Parcel, unpack
from parallel_magics.transfer.scope import Scope
from parallel_magics.transfer.segment import Segment
from parallel_magics.transfer.tracking.changes import apply_delta
from parallel_magics.worker.environment.context import current_folder


def open_parcel(
    parcel: Parcel, segment: Segment, namespace: dict[str, Any], objects: Sequence[Any]
) -> tuple[Any, list[Any]]:
    """Unpickle a parcel, and return its value and the new objects in it. It may refer to the originals, `objects`."""
    try:
        return unpack(parcel, segment.map(), Scope(namespace), references.resolver(objects))
    except (Exception, SystemExit) as error:
        raise ParallelError(
            f"The results of a rank or a background cell cannot be rebuilt in the kernel: {headline(error)}"
        ) from error
    finally:
        tokens.make_own()


def open_results(
    sent: Sent, segment: Segment, namespace: dict[str, Any], objects: Sequence[Any]
) -> tuple[Results, list[Any]]:
    """Unpickle a process's `Results`, and return them with the new objects that they contain.

    In the returned `replaced`, each reference number is resolved to the original object.
    """
    sys.path += [each for each in sent.path if each not in sys.path]
    results, brought = open_parcel(sent.parcel, segment, namespace, objects)
    resolve = references.resolver(objects)
    return results._replace(replaced=[(resolve(number), new) for number, new in results.replaced]), brought


def apply(results: Results, namespace: dict[str, Any], kept: Container[str] = ()) -> list[str]:
    """Apply the results to the notebook, leaving the variables named in `kept` as they are.

    Return messages for the user about objects whose changes were lost or came back as a copy.
    """
    for delta in results.deltas:
        apply_delta(*delta)
    for owner, attribute, value in results.assignments:
        delattr(owner, attribute) if value is DELETED else setattr(owner, attribute, value)
    copies = {id(old): new for old, new in results.replaced}
    copied = {name: copies[id(value)] for name, value in namespace.items() if id(value) in copies}
    namespace.update(copied | {name: value for name, value in results.bindings.items() if name not in kept})
    for name in results.deleted:
        if name not in kept:
            namespace.pop(name, None)
    _change_modules(results)
    _change_process(results)
    lines = [f"The changes to `{name}` could not be brought back: {why}" for name, why in results.unchanged.items()]
    return lines + [f"{listed(list(copied))} could not be updated in place, and came back as a copy."] * bool(copied)


def _change_modules(results: Results) -> None:
    """Update the variables of the user's modules, refilling lists, dicts and sets that were changed in place."""
    for (module, name), (value, is_in_place) in results.of_modules.items():
        variables = vars(sys.modules[module]) if module in sys.modules else {}
        old: Any = variables.get(name)
        if is_in_place and type(old) is type(value) and type(value) in (list, dict, set):
            old.clear()
            old.extend(value) if type(value) is list else old.update(value)
        else:
            variables[name] = value


def _change_process(results: Results) -> None:
    """Apply changes to the environment and the working folder, unless a later cell has changed them meanwhile."""
    for name, (before, after) in results.environment.items():
        if os.environ.get(name) == before:
            os.environ.pop(name, None)
            os.environ.update({} if after is None else {name: after})
    before, after = results.folders
    if after and before != after and current_folder() == before and os.path.isdir(after):
        os.chdir(after)


def listed(names: Sequence[str]) -> str:
    """Join names with commas, each in backticks."""
    return ", ".join(f"`{name}`" for name in names)
