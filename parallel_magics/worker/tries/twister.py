"""Jumps a Mersenne Twister far ahead without generating the numbers in between. Requires NumPy.

The state is a linear recurrence over GF(2). So the state n words later is a sum of the next 19,937 states, with the
coefficients of x**n modulo the recurrence's polynomial. A polynomial is an int here, with one bit for each power.
"""

import functools
from typing import Any

WORDS, _MIDDLE, _TWIST, _DEGREE = 624, 397, 0x9908B0DF, 19937
LEAST_POWER = 10  # for fewer than 2**10 states, drawing is quicker than jumping


@functools.cache
def _multiples() -> dict[int, int]:
    """Return the multiple of the recurrence's polynomial that clears each possible byte above its degree."""
    factor = polynomial = 1 << WORDS | 1 << _MIDDLE
    for bit in range(31):
        polynomial = polynomial << WORDS - 1 ^ polynomial << _MIDDLE - 1 ^ factor * (_TWIST >> bit & 1)
    multiples = [0]
    for bit in range(8):
        multiples += [each ^ (polynomial ^ 1) << bit for each in multiples]
    return {each >> _DEGREE: each for each in multiples}


@functools.cache
def _polynomial(power: int) -> int:
    """Return the polynomial that jumps 2**power states ahead."""
    if not power:
        return 1 << WORDS
    square, multiples = int("0".join(f"{_polynomial(power - 1):b}"), 2), _multiples()
    while (excess := square.bit_length() - _DEGREE) > 0:
        shift = max(0, excess - 8)
        square ^= multiples[square >> _DEGREE + shift] << shift
    return square


def jumped(key: Any, states: int) -> Any:
    """Return the state array `key` as it will be `states` twists later.

    The low bits of the first word are wrong, but the next twist ignores them. A worker uses it to skip the random draws
    of the items that other workers run.
    """
    import numpy as np

    key, step = np.array(key, np.uint32), WORDS - _MIDDLE
    for power in (each for each in range(states.bit_length()) if states >> each & 1):
        words = np.concatenate([key, np.zeros(_DEGREE + step, np.uint32)])
        for at in range(0, _DEGREE, step):
            mixed = words[at : at + step] & 0x80000000 | words[at + 1 : at + step + 1] & 0x7FFFFFFF
            twisted = mixed >> 1 ^ (mixed & 1) * np.uint32(_TWIST)
            words[at + WORDS : at + WORDS + step] = words[at + _MIDDLE : at + WORDS] ^ twisted
        coefficients = np.frombuffer(_polynomial(power).to_bytes(_DEGREE // 8 + 1, "little"), np.uint8)
        starts = np.flatnonzero(np.unpackbits(coefficients, bitorder="little"))
        windows, key = np.lib.stride_tricks.sliding_window_view(words, WORDS), np.zeros(WORDS, np.uint32)
        for at in range(0, len(starts), 128):
            key ^= np.bitwise_xor.reduce(windows[starts[at : at + 128]])
    return key
