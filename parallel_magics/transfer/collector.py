"""Pauses the garbage collector while a large graph is copied or walked."""

import gc


class Paused:
    """Making millions of objects that all stay alive sets off collections that take most of the time."""

    def __enter__(self) -> None:
        self._was_on = gc.isenabled()
        gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._was_on:
            gc.enable()
