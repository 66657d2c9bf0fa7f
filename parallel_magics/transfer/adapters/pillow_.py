"""Sends and tracks Pillow's images. Pillow's own pickle decodes them, and drops their tags."""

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
_UNCHANGED = "_marks_of_the_file"  # our attribute on a received image: the summaries that mean it is unchanged
_NOT_SENT = {_UNCHANGED, "load_end", "im", "_im", "pyaccess", "palette", "info", "tile", "readonly", "_size", "_mode"}
# The attributes in which Pillow keeps its own state as it parses and decodes a file.
_OF_DECODING = _NOT_SENT | {"fp", "map", "png", "decoderconfig", "tag", "tag_v2", "ifd", "private_chunks", "dispose"}
_OF_DECODING |= {"app", "applist", "layer", "icclist", "quantization", "huffman_ac", "huffman_dc"}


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
    given = [(name, value) for name, value in pairs if name not in _NOT_SENT and _pickled(value) is not None]
    return (*given, *(_tags_to_send(image).items() if edited_tags(image) else ()))


def attributes(image: Any) -> dict[str, Any]:
    """Return the attributes of an opened image that only the user's code changes, such as `format`."""
    return {name: value for name, value in vars(image).items() if name[0] != "_" and name not in _OF_DECODING}


def edited_tags(image: Any) -> str:
    """Describe how the EXIF tags that `getexif` returns differ from those of the image's file or `info`.

    Pillow reads each tag on first use, so they are compared with a second reading. The text is empty if they agree.
    """
    if (tags := vars(image).get("_exif")) is None or _read_so_far(tags) in vars(image).get(_UNCHANGED, ()):
        return ""
    vars(twin := object.__new__(type(image))).update(vars(image), _exif=None, fp=getattr(tags, "fp", None))
    try:
        first = sys.modules["PIL.Image"].Image.getexif(twin)
        pairs = [(sorted(tags), sorted(first)), *((value, first.get(key)) for key, value in tags._data.items())]
        pairs += [(group, first.get_ifd(key)) for key, group in tags._ifds.items()]
    except Exception:  # the file is closed or damaged
        return ascii((sorted(tags.items()), {key: group for key, group in tags._ifds.items() if group}))
    return "".join(ascii(now) for now, before in pairs if now != before and ascii(now) != ascii(before))


def _read_so_far(tags: Any) -> str:
    """Return a text that changes when an EXIF tag is first read or is edited, and is quicker than a second reading."""
    return ascii((len(tags), tags._data, tags._ifds))


def _tags_to_send(image: Any) -> dict[str, Any]:
    """Return the attribute that holds the image's EXIF tags, in a form that can be pickled, if they have been read."""
    if (tags := vars(image).get("_exif")) is None:
        return {}
    file = tags.fp if isinstance(getattr(tags, "fp", None), io.BytesIO) else None
    vars(copy := type(tags)()).update(vars(tags), _data=dict(tags), fp=file)
    if tags._info is not None:  # its tags are in `_data` now, but Pillow needs it to read the other groups of tags
        copy._info = type(tags._info)(tags.head)
        copy._info.next = tags._info.next
    return {"_exif": call(pickle.loads, pickle.dumps(copy, 5))}


def reduce_image(image: Any) -> Recipe:
    """Send an image that has no file by Pillow's own pickle, plus the attributes and EXIF tags that it drops."""
    return whole.with_attributes(whole.reduce(image) or image.__reduce_ex__(5), _tags_to_send(image))


def _open(cls: Any, data: bytes, filename: Any, info: dict[Any, Any], given: tuple[tuple[str, Any], ...]) -> Any:
    """Reopen an image from its file's bytes, and arrange that decoding it does not count as a change."""
    image = cls(io.BytesIO(data))
    opened = dict(vars(image))
    tags = opened.pop("_exif", None)  # opening a JPEG reads some of them
    vars(image).update(dict(given) | opened, filename=filename, info=info)
    vars(image)[_UNCHANGED] = {_mark(image), *([] if tags is None else [_read_so_far(tags)])}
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
    dropped = {name: call(pickle.loads, data) for name, data in parts.items() if data}
    return whole.with_attributes(recipe, dropped | _tags_to_send(image))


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
    info, *rest = sys.modules["PIL.Image"].Image.__getstate__(image)
    return [dict(info), *rest]  # the dict itself would go back as a reference to the unchanged original


def overwrite(image: Any, state: Any) -> None:
    """Give an image the `content` of another in place, and stop it from decoding its own file later."""
    vars(image).pop("load_end", None)
    image.tile, tags = [], vars(image).get("_exif") if edited_tags(image) else None
    sys.modules["PIL.Image"].Image.__setstate__(image, state)
    image._exif = tags
