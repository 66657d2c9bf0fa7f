"""The public functions `pm.per_worker` and `pm.current_worker`.

Workers import this module too, so it must not import the kernel's half of the package at the top level.
"""

from collections.abc import Callable
from typing import TypeVar

from parallel_magics.worker import resident

T = TypeVar("T")


def per_worker(factory: Callable[[], T]) -> Callable[[], T]:
    """A callable that runs `factory` once in each process, and then returns that object.

    Use it for what cannot be sent or is slow to make, such as a connection or a model::

        session = pm.per_worker(requests.Session)
        pm.map(lambda url: session().get(url).status_code, urls)

    The object is made again once the factory, a variable or a file that it reads, or the current folder has changed.
    """
    if not callable(factory):
        raise TypeError(f"per_worker takes a function that makes the object, not a {type(factory).__name__}")
    return resident.PerWorker(factory, _digest)


def _digest(factory: object) -> bytes:
    """Return a digest of the factory and what it reads, which shows when its object must be made again."""
    from parallel_magics.jobs.store.versions import digest_of_inputs

    return digest_of_inputs(factory)


def current_worker() -> resident.Worker | None:
    """In a worker, an object with its `index` among `count` workers, and its `gpu`. Elsewhere None.

    `gpu` is the GPU's number in a job with `gpus`, and otherwise None.
    """
    return resident.identity
