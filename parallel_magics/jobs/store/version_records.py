"""The records of one version of a function or loop in a store, and how that version differs from the others."""

import functools
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from parallel_magics.jobs.store import folder, records
from parallel_magics.jobs.store.digests import digest
from parallel_magics.jobs.store.words import FORMAT

_MOST_COMPARED = 50  # only this many of the latest other versions are compared
_reused: set[tuple[str, str]] = set()  # the folder and name digest of each function or loop that has run with `reuse`


class Other(NamedTuple):
    """Another version of the same function or loop."""

    changed: list[str]  # the names of the parts that differ
    paths: list[str]  # its segment files


class VersionRecords:
    """Reads and writes the records of one version."""

    def __init__(
        self, path: str, segments: list[folder.RecordFile], kind: str, name: str, parts: dict[str, bytes]
    ) -> None:
        self._folder, self._kind, self._work = path, kind, digest(name.encode(errors="replace")).hex()[:8]
        self._parts = {part: parts[part].hex() for part in sorted(parts)}
        about = json.dumps(self._parts).encode()
        self._version, self._segments = digest(about).hex(), [each for each in segments if each.kind == kind]
        self.reader = records.RecordReader(each.path for each in self._segments if each.version == self._version)
        new_path = functools.partial(folder.new_record_file, path, kind, self._work, self._version)
        self.writer = records.Writer(new_path, about)

    def others(self, for_reuse: bool) -> list[Other]:
        """Return the other versions of this function or loop, the most similar first, and then the latest.

        With `for_reuse`, if the store holds only one function or loop, that is taken to be this one under an earlier
        name, unless it has itself run with `reuse` in this process.
        """
        works = {each.work for each in self._segments}
        work = self._work
        if for_reuse:
            _reused.add((self._folder, work))
            if len(works) == 1 and (self._folder, min(works)) not in _reused:  # it has been renamed
                work = min(works)
        paths = defaultdict[str, list[str]](list)
        for segment in reversed(self._segments):
            if segment.work == work and segment.version != self._version:
                paths[segment.version].insert(0, segment.path)
        found = list(self._compared(list(paths.values())[:_MOST_COMPARED]))
        return sorted(found, key=lambda other: len(other.changed))

    def _compared(self, versions: list[list[str]]) -> Iterator[Other]:
        """Yield an `Other` for each version, given as its files, with the parts in which it differs from this one."""
        for paths in versions:
            if about := next(filter(None, map(records.about, paths)), None):
                theirs, ours = json.loads(about), self._parts
                changed = [name for name in ours if name in theirs and ours[name] != theirs[name]]
                yield Other(changed or sorted((ours.keys() ^ theirs.keys()) - {FORMAT}), paths)
