"""What the kernel and the relay in a Dask worker say to each other."""

import functools
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from parallel_magics.pool.members import Remains
from parallel_magics.telemetry.stacks import Frame
from parallel_magics.transfer.origin import OUR_FOLDER

LEASE_SECONDS = 30.0  # of silence, after which either side gives the other up


@functools.cache
def release() -> int:
    """Both sides must run the same code, whatever its version says."""
    files = sorted(Path(OUR_FOLDER).rglob("*.py"))
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


class Welcome(NamedTuple):
    release: int
    machine: str


class Start(NamedTuple):
    serial: int
    number: int
    preload: list[str]


class Stop(NamedTuple):
    serial: int


class Send(NamedTuple):
    serial: int
    body: bytes
    job: int | None  # whose shared data goes with it
    contents: list[Any]  # of its other segments


class Assign(NamedTuple):
    serial: int
    lane: int
    job: int
    stop: int


class Trim(NamedTuple):
    serial: int
    lane: int
    limit: int


class Interrupt(NamedTuple):
    serial: int
    lane: int


class Expire(NamedTuple):
    serial: int
    lane: int


class Kill(NamedTuple):
    serial: int


class Forget(NamedTuple):
    job: int


class Wake(NamedTuple):
    """End the poll that is waiting."""


Command = Start | Stop | Send | Assign | Trim | Interrupt | Expire | Kill | Forget | Wake


class Message(NamedTuple):
    serial: int
    body: bytes
    content: bytes | None


class Trimmed(NamedTuple):
    serial: int
    lane: int
    chunk: int  # how many that lane had been assigned: the answer may come after the chunk's end
    limit: int
    running: int


class Expired(NamedTuple):
    serial: int
    frames: list[Frame]


class Exited(NamedTuple):
    serial: int
    cause: str
    chunks: list[int]
    remains: list[Remains]
    last_words: str


class State(NamedTuple):
    serial: int
    chunks: list[int]
    lanes: list[bytes]
    figures: dict[str, Any] | None  # about once a second


News = Message | Trimmed | Expired | Exited | State


class Reply(NamedTuple):
    time: float  # by the relay's clock
    news: list[News]
