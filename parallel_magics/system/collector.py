"""Pauses the garbage collector while a large graph is copied or walked."""

import gc


class Paused:
    """Switches the collector off inside its block.

    Making millions of objects that all stay alive sets off collections that take most of the time.
    """

    def __enter__(self) -> None:
        self._was_on = gc.isenabled()
        if self._was_on:  # else another thread may have switched it on again by now, and nobody would after us
            gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._was_on:
            gc.enable()
