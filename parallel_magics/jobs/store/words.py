"""The messages about a store that users see."""

from collections.abc import Callable

FORMAT = "the format"  # the name of a part that every version of format 2 has
SEED = "the random seed"  # the name of the part that holds a version's random seeds
WRAPPERS = "a decorator's settings"  # the name of the part that holds the settings of libraries' wrappers
_MOST_NAMED = 4


def cannot_write(folder: str, error: OSError) -> str:
    """Return the warning that the store's folder can no longer be written to."""
    return f"No further results are kept, since {folder!r} cannot be written to: {error.strerror}. The job goes on."


def damaged(folder: str, files: int) -> str:
    """Return the message that this many of the store's files are damaged."""
    count = "A file" if files == 1 else f"{files} files"
    return f"{count} in {folder!r} {'is' if files == 1 else 'are'} damaged. The items that were lost have run again."


def side_effect(changed: str) -> str:
    """Return the warning that the items being stored change something that they share."""
    return (
        f"The items change {changed}, and such a change is not kept. So they will run again next time.\n"
        "To skip them, return the values instead, or pass `--reuse` (`reuse=True`) and do without those changes."
    )


def _were(count: int) -> str:
    """Return a count with its verb, such as "1 was" or "2 were"."""
    return f"{count:,} {'was' if count == 1 else 'were'}"


class StoreTally:
    """Counts what one run has found in the store and what it could not store, and writes the messages about both."""

    def __init__(self, describe: Callable[[str], str], changed: list[str]) -> None:
        """Start the counts. `changed` names the parts in which the closest other version differs."""
        self._describe, self._changed = describe, changed
        self._overlooked: dict[str, None] = {}  # the changes in spite of which results were reused
        self._has_found = False
        self.missing = self.reused = self.unkept = 0
        self.unusable = ""  # why a record that was found could not be used
        self._why_unkept = ""

    def note_use(self, changed: list[str] | None) -> None:
        """Record that a version's records were used. For a reused version, `changed` names the parts that differ."""
        self._has_found = True
        self._overlooked |= dict.fromkeys(changed or ())

    def note_unkept(self, why: str) -> None:
        """Count an item that could not be stored, and remember the first reason."""
        self.unkept, self._why_unkept = self.unkept + 1, self._why_unkept or why

    def _have_changed(self, parts: list[str]) -> str:
        """Return a clause that names the changed parts, such as "`f` and `rate` have changed"."""
        described = list(dict.fromkeys(part if part in (SEED, WRAPPERS) else self._describe(part) for part in parts))
        names = described[:_MOST_NAMED] + [f"{len(described) - _MOST_NAMED} more"] * (len(described) > _MOST_NAMED)
        return f"{', '.join(names[:-1])} and {names[-1]} have changed" if names[1:] else f"{names[0]} has changed"

    @property
    def _why_none(self) -> str:
        """A sentence that says why stored items were not used, or an empty string."""
        if self.missing and self.unusable:
            return f"Kept items ran again: {self.unusable.rstrip('.')}."
        if self.missing and self._changed and not self._has_found:
            return f"Nothing that was kept is used: {self._have_changed(self._changed)}."
        return ""

    @property
    def hint(self) -> str:
        """Text for the end of the progress bar that says why stored items are not used, or an empty string."""
        return self._why_none and f". {self._why_none}"

    def remark(self, kept: int) -> str:
        """Return the closing line's sentences about the store."""
        sentences = [f"{_were(kept)} kept from before."] if kept else []
        if self.reused and self._overlooked:
            sentences.append(f"{_were(self.reused)} reused although {self._have_changed(list(self._overlooked))}.")
        return "".join(f" {each}" for each in (*sentences, self._why_none) if each)

    def about_unkept(self) -> str:
        """Return the warning that says how many items could not be stored, and why."""
        count = "1 item was" if self.unkept == 1 else f"{self.unkept:,} items were"
        return f"{count} not kept, and will run again: {self._why_unkept.rstrip('.')}."
