"""Renews the state that libraries choose once at import, which would otherwise be the same in every forked worker."""

import os
from collections.abc import Callable
from typing import Any


def _number_dummies(symbols: Any) -> None:
    """Give SymPy's `Dummy` symbols a new starting number, since two with the same number compare equal."""
    symbols.Dummy._base_dummy_index = int.from_bytes(os.urandom(7))


def _seed_opencv(cv2: Any) -> None:
    cv2.setRNGSeed(int.from_bytes(os.urandom(3)))


# By module name: the function that renews that module's state after a fork.
RENEWED_AFTER_FORK: dict[str, Callable[[Any], None]] = {"sympy.core.symbol": _number_dummies, "cv2": _seed_opencv}
