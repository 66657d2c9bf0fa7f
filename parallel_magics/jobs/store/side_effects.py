"""Notices when items that run in the kernel or its threads change what they share.

A record holds no such change, so a job that skipped those items would leave other values than plain Python does.
"""

import queue
from typing import Any

from parallel_magics.jobs.store.versions import Version
from parallel_magics.transfer.generators import is_generator
from parallel_magics.transfer.kinds import loaded, same_value
from parallel_magics.transfer.tracking.changes import Budget, Watch

_UNSET = object()


class SideEffects:
    """Watches the objects of a version, and the global variables that its functions assign."""

    def __init__(self, version: Version) -> None:
        # Draws have rules of their own, and the state of a library's client is no part of a version.
        skip = version.opaque | {key for key, (obj, _) in version.seen.items() if is_generator(obj)}
        self._watch, self._budget = Watch(version.seen, skip), Budget()
        for name, value in sorted(version.values.items(), key=lambda pair: callable(pair[1])):
            self._watch.add([value], name)
        queues: tuple[type[Any], ...] = (queue.Queue, queue.SimpleQueue, *loaded("asyncio", "Queue"))
        self._queues = [(name, it, it.qsize()) for name, it in version.values.items() if isinstance(it, queues)]
        self._assigned = [(home, name, home.get(name, _UNSET)) for home, name in version.assigned]

    def changed_part(self, force: bool) -> str | None:
        """Return the name of a part that has changed, or None. Without `force`, look only if a check is due."""
        if not self._budget.begin(force):
            return None
        names = [name for home, name, first in self._assigned if not same_value(home.get(name, _UNSET), first)]
        # Only growth counts, since a queue that lends out connections is shorter while they are in use.
        names += [name for name, each, size in self._queues if each.qsize() > size]
        names += [str(label) for _, label in self._watch.changed()]
        self._budget.end()
        return names[0] if names else None
