"""The system's resource limits (`ulimit`), so that an error message can name the limit that may have caused it."""

import sys
from typing import NamedTuple


class _Limit(NamedTuple):
    """One resource limit, with the phrases that appear in errors when it is reached."""

    resource: str
    what: str
    flag: str
    signs: tuple[str, ...]
    unit: str = ""


_LIMITS = (
    _Limit(resource="RLIMIT_NOFILE", what="open files", flag="-n", signs=("too many open files",)),
    _Limit(resource="RLIMIT_FSIZE", what="file size", flag="-f", signs=("file too large",), unit=" bytes"),
    _Limit(
        resource="RLIMIT_AS",
        what="address space",
        flag="-v",
        signs=("memoryerror", "cannot allocate memory", "can't start new thread", "failed to map segment"),
        unit=" bytes",
    ),
    _Limit(
        resource="RLIMIT_NPROC",
        what="processes",
        flag="-u",
        signs=("resource temporarily unavailable", "can't start new thread"),
    ),
)


def behind(words: str) -> str:
    """Return a sentence for each limit that is set and could explain the error message `words`."""
    found: list[str] = []
    if sys.platform != "win32":
        import resource

        for limit in (each for each in _LIMITS if any(sign in words.lower() for sign in each.signs)):
            if (most := resource.getrlimit(getattr(resource, limit.resource))[0]) != resource.RLIM_INFINITY:
                found.append(f"The limit on {limit.what} (ulimit {limit.flag}) is {most:,}{limit.unit}.")
    return " ".join(found)
