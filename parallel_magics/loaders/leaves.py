"""Splits a sample or batch into its leaves (tensors, arrays, images, numbers, strings) and fingerprints them."""

import math
import random
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from parallel_magics.transfer.adapters import torch_
from parallel_magics.transfer.kinds import ATOMS, loaded

_DEPTH = 6


def leaves(value: Any, path: str = "", depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """Yield each leaf of a nested value with its path. Tensors and images are converted to NumPy arrays."""
    if type(value) in ATOMS:
        yield path, value
    elif isinstance(value, loaded("torch", "Tensor")):
        if (array := torch_.as_array(value.cpu())) is None and value.is_floating_point():  # such as bfloat16
            array = torch_.as_array(value.cpu().float())
        yield from () if array is None else [(path, array)]
    elif isinstance(value, loaded("numpy", "ndarray", "generic") + loaded("PIL.Image", "Image")):
        import numpy as np

        array = np.asarray(value)
        yield from leaves(array.tolist(), path, depth - 1) if array.dtype.hasobject else [(path, array)]
    elif depth > 0 and isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(part, f"{path}[{key!r}]", depth - 1)
    elif depth > 0:
        for name, part in list(getattr(value, "__dict__", {}).items()):
            yield from leaves(part, f"{path}.{name}", min(depth - 1, 2))


def digest(leaf: Any) -> int:
    """Return a 64-bit checksum of a leaf's contents."""
    data = repr(leaf).encode() if type(leaf) in ATOMS else leaf.tobytes()
    return zlib.crc32(data) << 32 | zlib.adler32(data)


def is_varied(leaf: Any) -> bool:
    """Return whether the leaf is an array whose first 64 rows are not all equal.

    If two workers give the same such array, they are probably repeating each other. Constant data proves less.
    """
    return type(leaf) not in ATOMS and leaf.ndim > 0 and len({row.tobytes() for row in leaf[:64]}) > 1


def _is_finite(leaf: Any) -> bool:
    """Return whether a leaf is free of NaN and infinity, so that `pm.diagnose` can point to one that is not."""
    if type(leaf) in ATOMS:
        return type(leaf) is not float or math.isfinite(leaf)
    import numpy as np

    return leaf.dtype.kind not in "fc" or bool(np.isfinite(leaf).all())


class Fingerprint(NamedTuple):
    """The checksums of one sample's leaves, by which samples are compared."""

    key: Any  # the sample's index in the dataset, or None where that is not known
    digests: tuple[int, ...]
    not_finite: str | None  # the path of the first part that holds NaN or infinity


def fingerprint_of(sample: object, key: object = None) -> Fingerprint:
    """Summarize a sample, so that `pm.diagnose` can compare it with the same sample from another pass."""
    parts = list(leaves(sample))
    bad = next((path for path, leaf in parts if not _is_finite(leaf)), None)
    return Fingerprint(key=key, digests=tuple(digest(leaf) for _, leaf in parts), not_finite=bad)


def fingerprints_of(samples: object) -> list[Fingerprint]:
    """Return the fingerprints of a batch's samples. This is used as a `collate_fn`."""
    return [fingerprint_of(sample) for sample in (samples if isinstance(samples, list | tuple) else [samples])]


def reseed() -> None:
    """Give the global generators one fixed state, so that a sample gets the same noise in every process."""
    import numpy as np

    random.seed(0)
    np.random.seed(0)
    sys.modules["torch"].default_generator.manual_seed(0)


def fingerprints_then_reseed(samples: object) -> list[Fingerprint]:
    """Return a batch's fingerprints, then call `reseed` so that the next batch starts from the same random state."""
    try:
        return fingerprints_of(samples)
    finally:
        reseed()
