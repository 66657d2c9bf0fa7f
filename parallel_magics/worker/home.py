"""Preserves the state that a pool's initializer sets up in a worker. Later jobs run in the initializer's namespace."""

import logging
from typing import Any

from parallel_magics.transfer.tracking.changes import Watch
from parallel_magics.worker.changes import watch_variables
from parallel_magics.worker.environment.imports import importer
from parallel_magics.worker.session import PersistentNamespace, Session

INITIALIZER, ARGUMENTS = "initializer", "initargs"  # their labels in the shared data


class Home:
    """Runs a pool's initializer, and keeps what it has set from being overwritten by later jobs."""

    def __init__(self, session: Session, serial: int) -> None:
        """Run the initializer, and note what it changes."""
        # The session keeps the objects that were sent alive.
        self._session, self._namespace = session, session.namespace
        before = {name: value for name, value in self._namespace.items() if name != "__builtins__"}
        watch = watch_variables(Watch(session.shared), before).add([session.roots[INITIALIZER]], INITIALIZER)
        ours, logging.root.handlers = logging.root.handlers, []  # so that `basicConfig` takes effect
        session.generators.begin(serial)
        try:
            session.roots[INITIALIZER](*session.roots[ARGUMENTS])
        finally:
            session.generators.end()
            logging.root.handlers = logging.root.handlers or ours
        changed = watch.changed()
        kept = {name for name, value in self._namespace.items() if name not in before or before[name] is not value}
        kept |= {str(label) for obj, label in changed if not isinstance(obj, type)} | set(session.task.local)
        touched = {id(obj) for obj, _ in changed}
        kept |= {name for name, value in before.items() if id(value) in touched}
        self.seeded = session.generators.drawn  # generators that the initializer used, which jobs do not seed again
        self.persistent = PersistentNamespace(
            module=session.module, kept=kept, kept_classes={obj for obj, _ in changed if isinstance(obj, type)}
        )
        self.hooks = importer.waiting_hooks()
        self._own = self._others()  # the values that are restored after each job

    def _others(self) -> dict[str, Any]:
        """Return the variables that the initializer has not set or changed."""
        return {name: value for name, value in self._namespace.items() if name not in self.persistent.kept}

    def restore_variables(self, session: Session) -> None:
        """Switch the namespace to a job's own variables, leaving those that the initializer set. Jobs may alternate."""
        wanted = self._own | session.away
        self._namespace.update(wanted)
        for name in self._others().keys() - wanted.keys():
            del self._namespace[name]
        session.inherit(self._own)

    def save_variables(self, session: Session) -> None:
        """Save a job's own variables in its session, and restore the values from just after the initializer."""
        session.away = self._others()
        self._namespace.update(self._own)
