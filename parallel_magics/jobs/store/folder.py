"""A store's folder, and the names of its files."""

import errno
import os
import re
import time
from contextlib import suppress
from typing import NamedTuple

from parallel_magics.errors import ParallelError

FORMAT = 2
_NAME = f"parallel-magics-store-{FORMAT}.txt"
_MARKER = re.compile(r"parallel-magics-store-(\d+)\.txt")
_SEGMENT = re.compile(r"(map|loop)-([0-9a-f]{8})-([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{8}\.kept")
_OF_THE_SYSTEM = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|\.nfs\w+|\.fuse_hidden\w+|lost\+found")
_OF_TOOLS = (".ipynb_checkpoints", ".gitignore", ".gitkeep")
_ABOUT = "parallel_magics keeps finished items here. Delete the folder to clear them. Trust it as you would a pickle.\n"


class RecordFile(NamedTuple):
    """A file of records, with the fields that its name encodes."""

    path: str
    kind: str
    work: str  # a digest of the name of the function or loop
    version: str
    time: str


def new_record_file(folder: str, kind: str, work: str, version: str) -> str:
    """Return the path for a new file of records."""
    return os.path.join(folder, f"{kind}-{work}-{version}-{time.time_ns():016x}-{os.urandom(4).hex()}.kept")


def private(path: str, flags: int) -> int:
    """Open a file, creating it so that only the user may read it. This is an `opener` for `open`."""
    return os.open(path, flags, 0o600)


def claim(folder: str) -> list[RecordFile]:
    """Make the folder a store, unless it is one, and return its files of records, the oldest first."""
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        names = os.listdir(folder)
        _check(folder, names)
        if not any(map(_MARKER.fullmatch, names)):
            _mark(folder)
        elif _NAME not in names:
            with suppress(OSError):  # a store of an earlier format may be read-only
                _mark(folder)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # a full disk is reported at the first write
            why = "it is a file" if os.path.isfile(folder) else error.strerror
            raise ParallelError(f"Results cannot be kept in {folder!r}: {why}.") from None
        return []
    matches = filter(None, map(_SEGMENT.fullmatch, names))
    found = (RecordFile(os.path.join(folder, match[0]), *match.groups()) for match in matches)
    return sorted(found, key=lambda segment: segment.time)


def _check(folder: str, names: list[str]) -> None:
    """Raise `ParallelError` if the folder has a newer format, or holds files that are not a store's."""
    for marker in filter(None, map(_MARKER.fullmatch, names)):
        if int(marker[1]) > FORMAT:
            raise ParallelError(
                f"The store {folder!r} has format {marker[1]}, from a later version of parallel_magics. "
                f"This one reads format {FORMAT}. Upgrade it, or name another folder."
            )
    for name in sorted(names):
        if not (name in _OF_TOOLS or any(each.fullmatch(name) for each in (_SEGMENT, _MARKER, _OF_THE_SYSTEM))):
            raise ParallelError(
                f"Results cannot be kept in {folder!r}, which holds other files, such as {name!r}. "
                "Name a new or an empty folder."
            )


def _mark(folder: str) -> None:
    """Make the folder private, and write the file that marks it as a store."""
    try:
        os.chmod(folder, 0o700)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):  # a mounted drive may have no modes
            raise
    with open(os.path.join(folder, _NAME), "w", opener=private) as file:
        file.write(_ABOUT)
