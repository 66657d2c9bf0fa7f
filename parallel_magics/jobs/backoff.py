"""Decides how long a failed item waits before a retry. Recognises HTTP libraries' errors without importing them."""

import math
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC
from types import SimpleNamespace
from typing import Any

from parallel_magics.errors import ItemTimeout, WorkerDied

LONGEST_PAUSE = 900.0  # seconds; if a server asks for a longer pause, the job stops
_FIRST, _LONGEST = 0.5, 30.0  # the first and the longest delay after a transient error, in seconds
_FIRST_OTHER, _LONGEST_OTHER = 0.05, 1.0  # the same, after any other error
_STATUS = ("status_code", "status", "code", "http_status")
_OF_CONNECTION = frozenset(
    {"ConnectionError", "TimeoutError", "gaierror", "SSLError", "IncompleteRead"}  # the standard library; requests
    | {"TransportError", "Timeout", "ChunkedEncodingError", "APIConnectionError"}  # httpx; requests; API clients
    | {"ClientConnectionError", "ClientPayloadError", "MaxRetryError", "ProtocolError"}  # aiohttp; urllib3
    | {"RetryError", "HTTPClientError", "IncompleteReadError"}  # requests, once out of retries; botocore
)
# AWS error codes that call for a retry. Most come with HTTP status 400, so the status alone would miss them.
_AMAZONS_CODES = re.compile(
    r"Throttl|LimitExceeded|TooManyRequests|ThroughputExceeded|SlowDown|RequestTimeout|InProgress"
)
_USED_UP_LIMIT = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)")  # RateLimit header: no quota left for t seconds

_jitter = random.SystemRandom().uniform  # leaves the state of the user's `random` generator alone


def _carriers(error: BaseException) -> Iterator[Any]:
    """Yield the objects that may hold an HTTP status or headers: the error, its causes, and their responses."""
    cause: Any = error
    for _ in range(5):
        response = _attribute(cause, "response")
        yield from (each for each in (cause, _of_botocore(response) or response) if each is not None)
        cause = getattr(cause, "__cause__", None) or _attribute(cause, "reason")
        if not isinstance(cause, BaseException):
            return


def _of_botocore(response: Any) -> SimpleNamespace | None:
    """Convert botocore's response dict to an object with `status` and `headers`. Return None for any other."""
    match response:
        case {"Error": dict(error)}:
            facts = response.get("ResponseMetadata", {})
            status = 429 if _AMAZONS_CODES.search(str(error.get("Code"))) else facts.get("HTTPStatusCode")
            return SimpleNamespace(status=status, headers=facts.get("HTTPHeaders", {}))
    return None


def _attribute(obj: object, name: str) -> Any:
    """Return the attribute, or None if it is missing or reading it raises."""
    try:
        return getattr(obj, name, None)
    except Exception:  # a property may raise anything
        return None


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status code of the error, its causes or their responses, if there is one."""
    values = (_attribute(each, name) for each in _carriers(error) for name in _STATUS)
    return next((int(value) for value in values if isinstance(value, int) and 100 <= value <= 599), None)


def is_transient(error: BaseException) -> bool:
    """Return whether the error is a connection or server problem that may go away with time."""
    if status := status_of(error):
        return status in (408, 429) or status >= 500
    return any(cls.__name__ in _OF_CONNECTION for each in _carriers(error) for cls in type(each).__mro__)


def retry_after(error: BaseException) -> float | None:
    """Return the seconds that the server asks us to wait, if the error is transient and its headers say so."""
    for each in _carriers(error) if is_transient(error) else ():
        for name, read in _HEADERS.items():
            with suppress(Exception):  # the header is missing or malformed
                headers = {key.lower(): value for key, value in each.headers.items()}
                return max(0.0, read(headers[name], headers.get("date")))
    return None


def _seconds(text: Any, today: str | None) -> float:
    """Convert a Retry-After value, a number or an HTTP date, to seconds from now.

    A date is compared with the server's own date, `today`, since the two clocks may differ.
    """
    with suppress(ValueError):
        if not math.isnan(float(text)):
            return float(text)
    return _moment(text) - (_moment(today) if today else time.time())


def _moment(date: str) -> float:
    """Convert an HTTP date to a Unix timestamp."""
    from email.utils import parsedate_to_datetime

    parsed = parsedate_to_datetime(date)
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


_HEADERS: dict[str, Callable[[Any, str | None], float]] = {  # the most exact first
    "retry-after-ms": lambda text, today: _seconds(float(text), today) / 1000,
    "retry-after": _seconds,
    "ratelimit": lambda text, _: max(map(float, _USED_UP_LIMIT.findall(text))),
}


def delay(error: BaseException, attempt: int) -> float:
    """Return the seconds to wait after attempt number `attempt`, counted from 0, has failed.

    The delay doubles with each attempt, up to a limit, and varies at random by 25% either way.
    """
    if is_transient(error):
        return min(_LONGEST, _FIRST * 2.0 ** min(attempt, 16)) * _jitter(0.75, 1.25)
    if not attempt or isinstance(error, WorkerDied | ItemTimeout):
        return 0.0
    return min(_LONGEST_OTHER, _FIRST_OTHER * 2.0 ** min(attempt - 1, 16)) * _jitter(0.75, 1.25)
