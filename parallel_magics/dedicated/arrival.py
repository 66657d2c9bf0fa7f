"""Makes the changes to a notebook's variables and objects that a dedicated process has sent back."""

import os
import sys
from collections.abc import Container, Sequence
from typing import Any

from parallel_magics.dedicated.messages import Results
from parallel_magics.errors import ParallelError, headline
from parallel_magics.transfer import references, tokens
from parallel_magics.transfer.pickling import Parcel, unpack
from parallel_magics.transfer.scope import Scope
from parallel_magics.transfer.segment import Segment
from parallel_magics.transfer.tracking.changes import apply_delta


def open_parcel(
    parcel: Parcel, segment: Segment, namespace: dict[str, Any], objects: Sequence[Any]
) -> tuple[Any, list[Any]]:
    """Return what was sent back, and the new objects in it. `objects` are the originals that it may refer to."""
    try:
        return unpack(parcel, segment.map(), Scope(namespace), references.resolver(objects))
    except (Exception, SystemExit) as error:
        raise ParallelError(f"What another process has sent back cannot be rebuilt: {headline(error)}") from error
    finally:
        tokens.make_own()


def apply(results: Results, namespace: dict[str, Any], kept: Container[str] = ()) -> None:
    """Change the objects in place, and assign the variables, except those that are to be `kept` as they are."""
    for delta in results.deltas:
        apply_delta(*delta)
    namespace.update({name: value for name, value in results.bindings.items() if name not in kept})
    for name in results.deleted:
        if name not in kept:
            namespace.pop(name, None)
    for (module, name), value in results.of_modules.items():
        if module in sys.modules:
            setattr(sys.modules[module], name, value)
    for name, text in results.environment.items():
        if text is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = text
    if results.folder and os.path.isdir(results.folder):
        os.chdir(results.folder)


def listed(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def remarks(results: Results) -> list[str]:
    """Say which of the notebook's objects are not as the code has left its copies of them."""
    lines = [f"The changes to `{name}` could not be brought back: {why}" for name, why in results.unchanged.items()]
    if results.copied:
        lines.append(f"{listed(results.copied)} cannot be changed in place from outside, and came back as a copy.")
    return lines
