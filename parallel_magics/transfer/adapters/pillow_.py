"""Sends and tracks images that Pillow has opened. Pillow's own pickle decodes them, and drops their tags."""

import io
import mmap
import pickle
import sys
import weakref
import zlib
from contextlib import suppress
from typing import Any

from parallel_magics.transfer.recipes import Recipe, Refused, call
from parallel_magics.transfer.reducers import whole

CLOSED = ("closed",)  # what `mark` returns for an image that has been closed
_UNCHANGED = "_marks_of_the_file"  # our attribute on a received image: the `_mark` values that mean it is unchanged
_NOT_SENT = {_UNCHANGED, "load_end", "im", "_im", "pyaccess", "palette", "info", "tile", "readonly", "_size", "_mode"}


def _is_undecoded(image: Any) -> bool:
    """Return whether the pixels are not loaded yet.

    Only then can `thumbnail` decode a JPEG at a smaller size, which gives different pixels.
    """
    return vars(image).get("_im", vars(image).get("im")) is None


def reduce_file(image: Any) -> Recipe | None:
    """Send an image that has not been decoded as the bytes of its file."""
    if getattr(image, "is_animated", False):  # its pickle holds one frame
        raise Refused("an image file with several frames")
    if not _is_undecoded(image) or vars(image).get("decoderconfig") or not (file := getattr(image, "fp", None)):
        return None
    position = file.tell()
    file.seek(0)
    data, _ = file.read(), file.seek(position)
    return _open, (type(image), data, image.filename, call(dict, tuple(image.info.items())), _given_to(image))


def _given_to(image: Any) -> tuple[tuple[str, Any], ...]:
    """Return the image's picklable attributes that may have been set by the user."""
    pairs = whole.own_attributes(image).items()
    return tuple((name, value) for name, value in pairs if name not in _NOT_SENT and _pickled(value) is not None)


def _open(cls: Any, data: bytes, filename: Any, info: dict[Any, Any], attributes: tuple[tuple[str, Any], ...]) -> Any:
    """Reopen an image from its file's bytes, and arrange that decoding it does not count as a change."""
    image = cls(io.BytesIO(data))
    vars(image).update(dict(attributes) | vars(image), filename=filename, info=info)
    vars(image)[_UNCHANGED] = {_mark(image)}
    held = weakref.ref(image)

    def note_decoding() -> None:
        """Stand in for Pillow's `load_end` once, to record the freshly decoded pixels as unchanged."""
        decoded: Any = held()
        del decoded.load_end
        is_unchanged = (decoded.mode, decoded.size, _checksum(decoded.info)) in vars(decoded)[_UNCHANGED]
        decoded.load_end()
        if is_unchanged:
            vars(decoded)[_UNCHANGED].add(_mark(decoded))

    image.load_end = note_decoding
    return image


class _WithoutFiles(pickle.Pickler):
    """A pickler that replaces open files with None, since a decoded image no longer needs its file."""

    def reducer_override(self, obj: object) -> Any:
        return (type(None), ()) if isinstance(obj, io.IOBase | mmap.mmap) else NotImplemented


def _pickled(value: object) -> bytes | None:
    """Return the value's pickle with open files left out, or None if it cannot be pickled."""
    with suppress(Exception):
        _WithoutFiles(file := io.BytesIO(), 5).dump(value)
        return file.getvalue()
    return None


def reduce_decoded(image: Any) -> Recipe:
    """Send an image by Pillow's own pickle, plus the picklable attributes, such as tags, that it drops."""
    recipe = image.__reduce_ex__(5)
    parts = {name: _pickled(value) for name, value in vars(image).items() if name not in _NOT_SENT}
    return whole.with_attributes(recipe, {name: call(pickle.loads, data) for name, data in parts.items() if data})


def _checksum(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def _mark(image: Any) -> tuple[object, ...]:
    """Return the image's mode, size and checksums, without decoding it. Return `CLOSED` if its pixels are gone."""
    outline = image.mode, image.size, _checksum(image.info)
    if _is_undecoded(image):
        return outline
    try:
        pixels = sys.modules["PIL.Image"].Image()._new(image.im).tobytes()  # `image.tobytes` would call `load`
    except ValueError:  # it has been closed
        return CLOSED
    return *outline, zlib.crc32(pixels), _checksum(image.palette and image.palette.getdata()[1])


def mark(image: Any) -> object:
    """Return a value that changes when the image does. Decoding an image that was sent does not count."""
    return None if (now := _mark(image)) in vars(image).get(_UNCHANGED, ()) else now


def content(image: Any) -> Any:
    """Return the image's pixels and metadata, in the form that `overwrite` takes."""
    return sys.modules["PIL.Image"].Image.__getstate__(image)


def overwrite(image: Any, state: Any) -> None:
    """Give an image the `content` of another in place, and stop it from decoding its own file later."""
    vars(image).pop("load_end", None)
    image.tile = []
    sys.modules["PIL.Image"].Image.__setstate__(image, state)
