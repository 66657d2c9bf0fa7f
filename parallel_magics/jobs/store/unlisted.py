"""Digests the state that the work can read but that its version leaves out, since that state changes as it is used.

This is the entries that a cached function already has, and the parameters and headers of an HTTP client. Each item's
record holds these digests. An entry that only one of two runs has is not compared.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from parallel_magics.jobs.store.digests import Digester, Seen
from parallel_magics.jobs.store.parts import counts_by_type
from parallel_magics.jobs.store.secrets import may_be_secret
from parallel_magics.transfer.adapters import cpython

_MOST_ENTRIES = 16  # a function with more entries remembers the answers for items, and does not load their data
# These differ from one kernel to the next, and do not affect a server's answer.
_OF_THE_CONNECTION = re.compile(
    r"user-agent|accept-encoding|connection|.*(signature|nonce|timestamp|(request|trace|session|correlation)[-_]id)",
    re.I,
)


def digests_of(seen: Seen) -> dict[str, bytes]:
    """Return the digests of the unlisted state among these objects, by names that are the same in every kernel."""
    found, counts = dict[str, bytes](), Counter[str]()
    for obj, _ in list(seen.values()):
        for name, value in _state_of(obj):
            counts[name] += 1
            found[f"{name}: {counts[name]}"] = Digester().of(value)
    return found


def _state_of(obj: Any) -> Iterator[tuple[str, object]]:
    """Yield each part of an object's unlisted state, with a name whose start, up to a colon, is shown to the user."""
    if type(obj) is cpython.CACHED_FUNCTION and obj.cache_info().currsize <= _MOST_ENTRIES:
        for key, value in cpython.cached_entries(obj).items():
            yield f"what `{obj.__name__}` has cached: {Digester().of(key).hex()}", value
    elif type(obj).__name__.endswith(("Client", "Session")) and counts_by_type(type(obj)):
        yield "a client's parameters or headers", [_settings(obj, name) for name in ("params", "headers")]


def _settings(client: object, attribute: str) -> list[tuple[str, str]]:
    """Return a client's parameters or headers, without the secrets and those that do not affect the answer."""
    with suppress(Exception):
        if isinstance(table := getattr(client, attribute), Mapping):
            pairs = ((str(name), str(value)) for name, value in table.items())
            return sorted(each for each in pairs if not (may_be_secret(*each) or _OF_THE_CONNECTION.fullmatch(each[0])))
    return []
