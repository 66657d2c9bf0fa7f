"""The messages between the kernel and the relay in a Dask worker."""

import functools
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from parallel_magics.pool.members import Remains
from parallel_magics.telemetry.stacks import Frame
from parallel_magics.transfer.origin import OUR_FOLDER

LEASE_SECONDS = 30.0  # after this much silence, the kernel or the relay takes the other to be gone


@functools.cache
def release() -> int:
    """Return a checksum of this package's source. Both sides must run the same code, whatever its version number."""
    files = sorted(Path(OUR_FOLDER).rglob("*.py"))
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


class Welcome(NamedTuple):
    """A relay's answer to the greeting."""

    release: int
    machine: str


class RemoteStart(NamedTuple):
    """Start a worker."""

    serial: int
    number: int
    preload: list[str]


class Stop(NamedTuple):
    """End a worker, and report nothing more about it."""

    serial: int


class RemoteSend(NamedTuple):
    """Pass a message on to a worker."""

    serial: int
    body: bytes
    job: int | None  # the job whose shared data goes with the message, if any
    contents: list[Any]  # the contents of the message's other shared-memory segments


class Assign(NamedTuple):
    """Make a lane ready for the chunk that follows."""

    serial: int
    lane: int
    job: int
    stop: int


class RemoteTrim(NamedTuple):
    """Let no block of a lane start at or after `limit`."""

    serial: int
    lane: int
    limit: int


class RemoteInterrupt(NamedTuple):
    """Stop the item that runs in a lane."""

    serial: int
    lane: int


class RemoteExpire(NamedTuple):
    """Take the stack of an item that has passed its timeout."""

    serial: int
    lane: int


class RemoteKill(NamedTuple):
    """Kill a worker on purpose, and report its exit."""

    serial: int


class Forget(NamedTuple):
    """Free a job's shared data."""

    job: int


class Wake(NamedTuple):
    """End the poll that is waiting."""


Command = (
    RemoteStart | Stop | RemoteSend | Assign | RemoteTrim | RemoteInterrupt | RemoteExpire | RemoteKill | Forget | Wake
)


class Message(NamedTuple):
    """A message that a worker has sent, forwarded to the kernel."""

    serial: int
    body: bytes
    content: bytes | None


class RemoteTrimmed(NamedTuple):
    """The answer to `RemoteTrim`."""

    serial: int
    lane: int
    chunk: int  # the lane's count of chunks, since the answer may come after that chunk has ended
    limit: int
    running: int


class Expired(NamedTuple):
    """The answer to `RemoteExpire`."""

    serial: int
    frames: list[Frame]


class RemoteExited(NamedTuple):
    """The news that a worker has exited."""

    serial: int
    cause: str
    chunks: list[int]
    remains: list[Remains]
    last_words: str


class RemoteState(NamedTuple):
    """A copy of a worker's lanes, and now and then its figures for the monitor."""

    serial: int
    chunks: list[int]
    lanes: list[bytes]
    figures: dict[str, Any] | None  # about once a second


News = Message | RemoteTrimmed | Expired | RemoteExited | RemoteState


class PollReply(NamedTuple):
    """The answer to a poll."""

    time: float  # by the relay's clock
    news: list[News]
