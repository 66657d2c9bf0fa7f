"""Compares the samples that a loader gives with workers against those that it gives without, for `pm.diagnose`."""

from collections import Counter
from typing import Any, NamedTuple

from parallel_magics.loaders.diagnosis.probes import Pass
from parallel_magics.loaders.leaves import Fingerprint


class Differences(NamedTuple):
    """The counts of samples that workers have duplicated, lost or changed, compared with a reference pass."""

    compared: int
    duplicated: int = 0
    missing: int = 0
    different: int = 0
    first_key: Any = None  # the key of the first sample that differs

    @property
    def any(self) -> bool:
        return bool(self.duplicated or self.missing or self.different)


def random_parts(first: Pass, second: Pass) -> set[int]:
    """Return the positions of the leaves that differ between two passes, and so are random.

    The order of the samples is ignored, since an iterable dataset may shuffle.
    """
    count = min(len(first.fingerprints), len(second.fingerprints))
    passes = first.fingerprints[:count], second.fingerprints[:count]
    width = max((len(each.digests) for fingerprints in passes for each in fingerprints), default=0)
    counts = [
        [Counter(each.digests[n : n + 1] for each in fingerprints) for fingerprints in passes] for n in range(width)
    ]
    return {n for n, (one, other) in enumerate(counts) if one != other}


def _marks(fingerprints: list[Fingerprint], random: set[int]) -> list[tuple[int, ...]]:
    """Return each sample's digests, without those of its random leaves."""
    return [tuple(digest for n, digest in enumerate(each.digests) if n not in random) for each in fingerprints]


def compare(reference: Pass, other: Pass, random: set[int], is_iterable: bool) -> Differences | None:
    """Return how `other` differs from `reference`, or None if every part of a sample is random."""
    wanted, given = _marks(reference.fingerprints, random), _marks(other.fingerprints, random)
    if not any(wanted):
        return None
    if not is_iterable:
        known = {repr(each.key): mark for each, mark in zip(reference.fingerprints, wanted, strict=True)}
        pairs = [
            (each.key, mark) for each, mark in zip(other.fingerprints, given, strict=True) if repr(each.key) in known
        ]
        wrong = [key for key, mark in pairs if known[repr(key)] != mark]
        missing = len(known.keys() - {repr(key) for key, _ in pairs}) if other.complete else 0
        return Differences(
            compared=len(pairs), duplicated=0, missing=missing, different=len(wrong), first_key=next(iter(wrong), None)
        )
    expected, found = Counter(wanted), Counter(given)
    surplus = found - expected
    duplicated = sum(count for mark, count in surplus.items() if mark in expected)
    if reference.complete:
        missing = (expected - found).total() if other.complete else 0
        return Differences(
            compared=len(given), duplicated=duplicated, missing=missing, different=surplus.total() - duplicated
        )
    unique = len(expected) == len(wanted)  # otherwise the dataset itself may contain repeats
    return Differences(compared=len(given), duplicated=duplicated if unique else 0)
