"""How long an item waits before its next try. It reads the errors of HTTP libraries, and imports none of them."""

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

LONGEST_PAUSE = 900.0  # that a server may ask for
_FIRST, _LONGEST = 0.5, 30.0  # after trouble with a server
_FIRST_OTHER, _LONGEST_OTHER = 0.05, 1.0
_STATUS = ("status_code", "status", "code", "http_status")
_OF_CONNECTION = frozenset(
    {"ConnectionError", "TimeoutError", "gaierror", "SSLError", "IncompleteRead"}  # the standard library; requests
    | {"TransportError", "Timeout", "ChunkedEncodingError", "APIConnectionError"}  # httpx; requests; API clients
    | {"ClientConnectionError", "ClientPayloadError", "MaxRetryError", "ProtocolError"}  # aiohttp; urllib3
    | {"RetryError", "HTTPClientError", "IncompleteReadError"}  # requests, once its own tries are used up; botocore
)
# Amazon's services give most of these the status 400.
_AMAZONS_CODES = re.compile(
    r"Throttl|LimitExceeded|TooManyRequests|ThroughputExceeded|SlowDown|RequestTimeout|InProgress"
)
_USED_UP_LIMIT = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)")  # in a RateLimit header: none remains, for t seconds

_jitter = random.SystemRandom().uniform  # the user's own generator must not move


def _carriers(error: BaseException) -> Iterator[Any]:
    """The error, those that it was raised from, and their responses."""
    cause: Any = error
    for _ in range(5):
        response = _attribute(cause, "response")
        yield from (each for each in (cause, _of_botocore(response) or response) if each is not None)
        cause = getattr(cause, "__cause__", None) or _attribute(cause, "reason")
        if not isinstance(cause, BaseException):
            return


def _of_botocore(response: Any) -> SimpleNamespace | None:
    """Its response is a dict."""
    match response:
        case {"Error": dict(error)}:
            facts = response.get("ResponseMetadata", {})
            status = 429 if _AMAZONS_CODES.search(str(error.get("Code"))) else facts.get("HTTPStatusCode")
            return SimpleNamespace(status=status, headers=facts.get("HTTPHeaders", {}))
    return None


def _attribute(obj: object, name: str) -> Any:
    try:
        return getattr(obj, name, None)
    except Exception:  # a property may raise anything
        return None


def status_of(error: BaseException) -> int | None:
    values = (_attribute(each, name) for each in _carriers(error) for name in _STATUS)
    return next((int(value) for value in values if isinstance(value, int) and 100 <= value <= 599), None)


def is_transient(error: BaseException) -> bool:
    """Whether it is a connection's or a server's trouble, which time may mend."""
    if status := status_of(error):
        return status in (408, 429) or status >= 500
    return any(cls.__name__ in _OF_CONNECTION for each in _carriers(error) for cls in type(each).__mro__)


def retry_after(error: BaseException) -> float | None:
    """The seconds that the response asks us to wait, if it is a refusal that says so."""
    for each in _carriers(error) if is_transient(error) else ():
        for name, read in _HEADERS.items():
            with suppress(Exception):  # it has no such header, or one that cannot be read
                headers = {key.lower(): value for key, value in each.headers.items()}
                return max(0.0, read(headers[name], headers.get("date")))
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


_HEADERS: dict[str, Callable[[Any, str | None], float]] = {  # the most exact first
    "retry-after-ms": lambda text, today: _seconds(float(text), today) / 1000,
    "retry-after": _seconds,
    "ratelimit": lambda text, _: max(map(float, _USED_UP_LIMIT.findall(text))),
}


def delay(error: BaseException, attempt: int) -> float:
    """Before the try that follows this one, of which the first is 0. It doubles, and varies by a half."""
    if is_transient(error):
        return min(_LONGEST, _FIRST * 2.0 ** min(attempt, 16)) * _jitter(0.75, 1.25)
    if not attempt or isinstance(error, WorkerDied | ItemTimeout):
        return 0.0
    return min(_LONGEST_OTHER, _FIRST_OTHER * 2.0 ** min(attempt - 1, 16)) * _jitter(0.75, 1.25)
