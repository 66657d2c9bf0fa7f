"""What libraries choose once, as they are imported, and what would so be the same in every worker."""

import os
from collections.abc import Callable
from typing import Any


def _number_dummies(symbols: Any) -> None:
    """Two of SymPy's `Dummy` symbols are equal if they have the same number."""
    symbols.Dummy._base_dummy_index = int.from_bytes(os.urandom(7))


def _seed_opencv(cv2: Any) -> None:
    cv2.setRNGSeed(int.from_bytes(os.urandom(3)))


MAKE_OWN: dict[str, Callable[[Any], None]] = {"sympy.core.symbol": _number_dummies, "cv2": _seed_opencv}
