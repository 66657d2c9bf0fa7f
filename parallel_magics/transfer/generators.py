"""Which objects are random generators, and whether the user has seeded one."""

import linecache
import random
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from parallel_magics.transfer.adapters import ipython_
from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.origin import module_dict, own_file

GLOBAL_SOURCES: dict[str, Callable[[Any], Any]] = {
    "random": lambda module: module.random.__self__,
    "numpy.random": lambda module: module.rand.__self__,
    "torch": lambda module: module.default_generator,
}
_SEEDING = re.compile(r"([\w.]*seed\w*)\(\s*(\)|None\b)?", re.IGNORECASE)
_OF_ANOTHER_LIBRARY = re.compile(r"(np|numpy|torch|tf)\.|SeedSequence")
_CHOSEN_BITS = 64  # a seed from the operating system has more


def global_source(module: str) -> Any:
    """The generator behind a module's functions; None until the module is imported."""
    return GLOBAL_SOURCES[module](sys.modules[module]) if module in sys.modules else None


def is_generator(obj: object) -> bool:
    kinds = random.Random, *loaded("numpy.random", "RandomState", "Generator"), *loaded("torch", "Generator")
    return issubclass(type(obj), kinds) and not isinstance(obj, random.SystemRandom)


def is_seeded(generator: Any) -> bool:
    """Whether it has serial numbers that people could compare. In doubt it has."""
    if generator is global_source("random"):  # which keeps no trace of a seed
        calls = (call for text in _users_sources() for call in _SEEDING.finditer(text))
        ours = [call for call in calls if not _OF_ANOTHER_LIBRARY.match(call[1])]
        return bool(ours) and not (ours[-1][2] and ours[-1][1] == "random.seed")
    if generator is global_source("numpy.random"):
        return getattr(sys.modules["numpy.random"].get_bit_generator(), "seed_seq", None) is None
    if generator is global_source("torch"):
        return bool(generator.initial_seed() < 1 << 32)
    entropy = getattr(getattr(getattr(generator, "bit_generator", None), "seed_seq", None), "entropy", None)
    if isinstance(entropy, int) and entropy >> _CHOSEN_BITS:
        return any(str(entropy) in text or f"{entropy:x}" in text for text in _users_sources())
    return True


def _users_sources() -> Iterator[str]:
    """The user's modules, the script, and then the cells as they were run."""
    files = [*map(own_file, list(sys.modules.values())), module_dict(sys.modules["__main__"]).get("__file__")]
    yield from ("".join(linecache.getlines(file)) for file in files if file)
    yield from ("".join(lines) for _, lines in ipython_.cells())
