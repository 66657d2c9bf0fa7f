"""Pauses the garbage collector while a large graph is copied or walked."""

import gc


class Paused:
    """A context manager that switches the garbage collector off.

    Creating millions of objects that all stay alive would trigger collections that take most of the time.
    """

    def __enter__(self) -> None:
        self._was_on = gc.isenabled()
        if self._was_on:  # otherwise leave it alone: another thread may just have switched it back on
            gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._was_on:
            gc.enable()
