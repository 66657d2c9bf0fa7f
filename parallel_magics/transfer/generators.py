"""Recognises random generators, and finds out whether the user has seeded them."""

import ast
import functools
import linecache
import pickle
import random
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from parallel_magics.patches import Patches
from parallel_magics.transfer.adapters import cpython, ipython_
from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.origin import is_library, module_dict, own_file, own_module_names, package_of

# By module name: how to get the generator behind that module's functions.
GLOBAL_SOURCES: dict[str, Callable[[Any], Any]] = {
    "random": lambda module: module.random.__self__,
    "numpy.random": lambda module: module.rand.__self__,
    "torch": lambda module: module.default_generator,
}
_OF_ANOTHER_LIBRARY = re.compile(r"(np|numpy|torch|tf)\.|SeedSequence")
_CHOSEN_BITS = 64  # a seed with more bits than this probably came from the operating system
_SYSTEM_BITS = 128  # NumPy takes no more than this from the operating system
_SIGNS_OF_SEED = "getrandbits(", "bit_generator.state"  # code that may draw a large seed, or restore a state
_SIGNS_OF_HASH = "digest(", "uuid"  # code that may compute a seed as large as the system's
# Hashes of the latest entropy that came from the operating system. The bytes are not kept, since some may be secrets.
_from_system = deque[int](maxlen=4096)
_patches = Patches()
_chosen = WeakKeyDictionary[Any, bool]()  # whether the latest seed of each `random.Random` was the user's choice
# The user's code as it was when `watch_seeding` began.
_earlier_sources: list[str] = []
# Packages that are not searched for generators of their own.
_WITHOUT_OWN = {*sys.stdlib_module_names, "numpy", "pandas", "scipy", "sklearn", "torch", "IPython", "parallel_magics"}
_searched: set[str] = set()  # the modules that have already been searched for generators
# The module and variable name of each generator that was found.
_in_libraries: list[tuple[str, str]] = []


def global_source(module: str) -> Any:
    """Return the generator behind a module's functions, or None if the module has not been imported."""
    return GLOBAL_SOURCES[module](sys.modules[module]) if module in sys.modules else None


def is_generator(obj: object) -> bool:
    kinds = random.Random, *loaded("numpy.random", "RandomState", "Generator"), *loaded("torch", "Generator")
    return issubclass(type(obj), kinds) and not isinstance(obj, random.SystemRandom)


def of_libraries() -> dict[int, tuple[str, str]]:
    """Return the module and name of each generator that a library keeps for itself (as Faker does), by its id.

    A worker uses its own library's generator in place of a copy, and is sent only the state.
    """
    if len(_searched) != len(sys.modules):
        kinds = {random.Random, *loaded("numpy.random", "RandomState", "Generator")}
        modules = dict(sys.modules)
        for name in [name for name in modules if name not in _searched and package_of(name) not in _WITHOUT_OWN]:
            variables = dict(module_dict(modules[name]))
            if not kinds.isdisjoint(map(type, variables.values())) and is_library(modules[name]):
                _in_libraries.extend((name, key) for key, value in variables.items() if type(value) in kinds)
        _searched.intersection_update(modules)
        _searched.update(modules)
    found = ((module_dict(sys.modules.get(module)).get(name), (module, name)) for module, name in _in_libraries[::-1])
    usual = [global_source(module) for module in GLOBAL_SOURCES] if _in_libraries else ()
    return {id(each): place for each, place in found if is_generator(each) and each not in usual}


def watch_seeding() -> None:
    """Start recording which generators get seeded. Earlier seeding is inferred from source code."""
    if not _patches.are_applied:
        _chosen.clear()
        _earlier_sources[:] = _users_sources()
        cpython.watch_seeding(_patches, note_seeding)
        cpython.watch_entropy(_patches, _SYSTEM_BITS // 8, lambda data: _from_system.append(hash(data)))


def note_seeding(generator: object, is_explicit: bool) -> None:
    """Record whether the user chose the latest seed of a `random.Random`, for `is_seeded`."""
    with suppress(TypeError):  # a subclass may have no hash
        _chosen[generator] = is_explicit


@functools.cache
def _has_seeding(source: str) -> bool:
    """Return whether the source has a call that may seed `random`. Code that does not parse cannot have run."""
    with suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(source)) if "seed" in source.lower() or "setstate" in source else ():
            name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
            seeds_random = re.search(r"(?i)(seed\w*|setstate)$", name) and not _OF_ANOTHER_LIBRARY.match(name)
            if seeds_random and ast.unparse(node) not in ("random.seed()", "seed()"):
                return True
    return False


def is_seeded(generator: Any) -> bool:
    """Return whether the user has seeded the generator, and so may expect a serial run's numbers. True if unsure."""
    if isinstance(generator, random.Random):
        watch_seeding()
        if (known := _chosen.get(generator)) is not None or generator is not global_source("random"):
            return known is not False
        return any(map(_has_seeding, _earlier_sources))
    if generator is global_source("numpy.random"):
        is_chosen = getattr(sys.modules["numpy.random"].get_bit_generator(), "seed_seq", None) is None
        return is_chosen or _cells_mention("set_state(")
    if generator is global_source("torch"):
        return generator.initial_seed() < 1 << 32 or any("manual_seed(" in text for text in _users_sources())
    entropy = getattr(getattr(getattr(generator, "bit_generator", None), "seed_seq", None), "entropy", None)
    if isinstance(entropy, int) and entropy >> _CHOSEN_BITS:
        if entropy >> _SYSTEM_BITS:
            return True
        is_systems = hash(entropy.to_bytes(_SYSTEM_BITS // 8)) in _from_system
        signs = str(entropy), f"{entropy:x}", *_SIGNS_OF_SEED, *(() if is_systems else _SIGNS_OF_HASH)
        return any(sign in text for text in _users_sources() for sign in signs)
    return True


def _cells_mention(words: str) -> bool:
    """Return whether any cell has these words. It is quicker than a search of `_users_sources`."""
    return any(words in line for _, lines in ipython_.cells() for line in lines)


def _users_sources() -> Iterator[str]:
    """Yield the source of the user's modules, of the script, and then of the cells in the order that they ran.

    They are searched for signs of seeding, where a generator's state cannot show it.
    """
    modules = map(sys.modules.get, own_module_names())
    files = [*map(own_file, modules), module_dict(sys.modules["__main__"]).get("__file__")]
    yield from ("".join(linecache.getlines(file)) for file in files if file)
    yield from ("".join(lines) for _, lines in ipython_.cells())


def with_state_of(generator: Any, copy: Any) -> Any:
    """Give the receiver's generator the state of the sender's, which has arrived pickled in `copy`."""
    other = pickle.loads(copy)
    if isinstance(generator, random.Random):
        generator.setstate(other.getstate())
    elif hasattr(generator, "set_state"):
        generator.set_state(other.get_state(legacy=False))
    else:
        generator.bit_generator.state = other.bit_generator.state
    return generator
