"""How long an item waits before its next try. It reads the errors of HTTP libraries, and imports none of them."""

import math
import random
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC
from typing import Any

from parallel_magics.errors import ItemTimeout, WorkerDied

LONGEST_PAUSE = 900.0  # that a server may ask for
_FIRST, _LONGEST = 0.5, 30.0  # after trouble with a server
_FIRST_OTHER, _LONGEST_OTHER = 0.05, 1.0
_STATUS = ("status_code", "status", "code", "http_status")
_OF_CONNECTION = frozenset(
    {"ConnectionError", "TimeoutError", "gaierror", "SSLError", "IncompleteRead"}  # the standard library; requests
    | {"TransportError", "Timeout", "ChunkedEncodingError", "APIConnectionError"}  # httpx; requests; API clients
    | {"ClientConnectionError", "ClientPayloadError", "MaxRetryError", "ProtocolError"}  # aiohttp; urllib3
)

_jitter = random.SystemRandom().uniform  # the user's own generator must not move


def _carriers(error: BaseException) -> Iterator[Any]:
    """The error, those that it was raised from, and their responses."""
    cause: Any = error
    for _ in range(5):
        yield from (each for each in (cause, _attribute(cause, "response")) if each is not None)
        cause = getattr(cause, "__cause__", None) or _attribute(cause, "reason")
        if not isinstance(cause, BaseException):
            return


def _attribute(obj: object, name: str) -> Any:
    try:
        return getattr(obj, name, None)
    except Exception:  # a property may raise anything
        return None


def status_of(error: BaseException) -> int | None:
    values = (_attribute(each, name) for each in _carriers(error) for name in _STATUS)
    return next((int(value) for value in values if isinstance(value, int) and 100 <= value <= 599), None)


def is_passing(error: BaseException) -> bool:
    """Whether it is a connection's or a server's trouble, which time may mend."""
    if status := status_of(error):
        return status in (408, 429) or status >= 500
    return any(cls.__name__ in _OF_CONNECTION for each in _carriers(error) for cls in type(each).__mro__)


def retry_after(error: BaseException) -> float | None:
    """The seconds that the response asks us to wait, if it is a refusal that says so."""
    for each in _carriers(error) if is_passing(error) else ():
        with suppress(Exception):  # it has no headers, or one that is neither seconds nor a date
            headers = {name.lower(): value for name, value in each.headers.items()}
            return max(0.0, _seconds(headers["retry-after"], headers.get("date")))
    return None


def _seconds(text: Any, today: str | None) -> float:
    """A date counts from the server's own, since the two clocks may differ."""
    with suppress(ValueError):
        if not math.isnan(float(text)):
            return float(text)
    return _moment(text) - (_moment(today) if today else time.time())


def _moment(date: str) -> float:
    from email.utils import parsedate_to_datetime

    parsed = parsedate_to_datetime(date)
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


def delay(error: BaseException, attempt: int) -> float:
    """Before the try that follows this one, of which the first is 0. It doubles, and varies by a half."""
    if is_passing(error):
        return min(_LONGEST, _FIRST * 2.0 ** min(attempt, 16)) * _jitter(0.75, 1.25)
    if not attempt or isinstance(error, WorkerDied | ItemTimeout):
        return 0.0
    return min(_LONGEST_OTHER, _FIRST_OTHER * 2.0 ** min(attempt - 1, 16)) * _jitter(0.75, 1.25)
