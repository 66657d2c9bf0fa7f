"""Detects changes to SciPy's sparse matrices, which sort and merge their entries in place even when only read."""

import weakref
import zlib
from typing import Any

from parallel_magics.transfer.adapters import numpy_
from parallel_magics.transfer.kinds import loaded

_unsorted: dict[int, object] = {}  # by id, the matrices that were not in canonical format when first seen


def sorting_types() -> tuple[Any, ...]:
    """Return the sparse classes that may sort their entries in place, if SciPy has been imported.

    A `Watch` compares these by `mark`, so that such sorting does not count as a change.
    """
    kinds = [f"{layout}_{kind}" for layout in ("bsr", "coo", "csc", "csr") for kind in ("array", "matrix")]
    return loaded("scipy.sparse", *kinds)


def _arrays(matrix: Any) -> tuple[Any, ...]:
    """Return the arrays that `mark` must check: the matrix's values, and then their positions."""
    if matrix.format == "coo":
        return matrix.data, *(getattr(matrix, "coords", None) or (matrix.row, matrix.col))
    return matrix.data, matrix.indices, matrix.indptr


def mark(matrix: Any) -> object:
    """Return a value that changes when the matrix's entries do, whatever order it stores them in."""
    if id(matrix) not in _unsorted:
        if matrix.has_canonical_format:
            return matrix.shape, *map(numpy_.mark, _arrays(matrix))
        _unsorted[id(matrix)] = weakref.finalize(matrix, _unsorted.pop, id(matrix))
    canonical = matrix.copy()
    canonical.sum_duplicates()
    data, *places = _arrays(canonical)
    return matrix.shape, data.dtype.str, zlib.crc32(data.tobytes()), *(zlib.crc32(p.astype("i8")) for p in places)
