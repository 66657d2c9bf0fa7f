"""Records every change that the kernel makes to another library, to IPython or to builtins, so that it can be undone.

Workers make patches with it too, but need not undo them all, since their changes end with their process.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_MISSING = object()


@dataclass(eq=False)
class _Replacement:
    """One attribute, or one entry of a dict, that has been given a value of ours."""

    group: "Patches"
    owner: Any
    name: str
    before: Any
    ours: Callable[[], Any]  # returns our value, or None once it has been replaced and garbage collected
    is_wanted: bool = True  # False once its group is undone, though a later patch may delay its removal


# Both dicts are in the order of patching. Removing from a dict is atomic, so any thread may undo.
_replacements: dict[_Replacement, bool] = {}
_callbacks: dict[Callable[[], object], "Patches"] = {}


def _reference(value: Any) -> Callable[[], Any]:
    """Return a weak reference to the value, or a strong one if its type does not support that."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _read(owner: Any, name: str) -> Any:
    """Return the owner's own value, and not one that it inherits."""
    return (owner if isinstance(owner, dict) else vars(owner)).get(name, _MISSING)


def _write(owner: Any, name: str, value: Any) -> None:
    """Set an attribute or a dict's entry, or delete it if the value is `_MISSING`."""
    if not isinstance(owner, dict):
        delattr(owner, name) if value is _MISSING else setattr(owner, name, value)
    elif value is _MISSING:
        del owner[name]
    else:
        owner[name] = value


class Patches:
    """A group of changes that are undone together. The group can be used again afterwards.

    If someone else has since patched the same attribute, `undo` leaves their patch in place. Theirs may still call
    ours, so a wrapper must remain safe to call. Ours is removed by a later undo, once theirs has gone.
    """

    @property
    def are_applied(self) -> bool:
        """Whether this group has made any change since its last `undo`."""
        return self in list(_callbacks.values()) or any(it.group is self and it.is_wanted for it in list(_replacements))

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of `owner`, or an entry if it is a dict.

        A group patches each attribute once. If its earlier patch is still there, even under another, that one stays.
        """
        current = _read(owner, name)
        for earlier in list(_replacements):
            if earlier.group is self and earlier.owner is owner and earlier.name == name:
                if current is not earlier.before and earlier.ours() is not None:
                    earlier.is_wanted = True
                    return
                _replacements.pop(earlier, False)
        _replacements[_Replacement(self, owner, name, current, _reference(value))] = True
        _write(owner, name, value)

    def wrap(self, owner: Any, name: str, make_wrapper: Callable[[Any], Any]) -> None:
        """Replace a function with `make_wrapper(function)`, which gets its name and docstring."""
        usual = owner[name] if isinstance(owner, dict) else getattr(owner, name)
        self.set(owner, name, functools.wraps(usual)(make_wrapper(usual)))

    def on_undo(self, function: Callable[..., object], *arguments: Any) -> None:
        """Have `undo` make this call, to reverse a change such as registering a callback."""
        _callbacks[functools.partial(function, *arguments)] = self

    def undo(self) -> None:
        """Reverse this group's changes. Also remove patches that an earlier undo had to leave, where possible."""
        for callback, group in reversed(list(_callbacks.items())):
            if group is self and _callbacks.pop(callback, None) is not None:
                callback()
        for each in reversed(list(_replacements)):
            if each.group is self:
                each.is_wanted = False
            if (ours := each.ours()) is None:
                _replacements.pop(each, False)
            elif not each.is_wanted and _read(each.owner, each.name) is ours and _replacements.pop(each, False):
                _write(each.owner, each.name, each.before)


def undo_all() -> None:
    """Undo every group, as unloading the extension does."""
    for group in reversed([*(each.group for each in list(_replacements)), *list(_callbacks.values())]):
        group.undo()
