"""Gives each block of items its own random numbers, which do not depend on the worker that runs it."""

import ctypes
import functools
import hashlib
import os
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any

from parallel_magics import system
from parallel_magics.transfer.adapters import cpython, numpy_
from parallel_magics.transfer.adapters.instances import attribute_values
from parallel_magics.transfer.generators import GLOBAL_SOURCES, global_source, is_seeded
from parallel_magics.transfer.kinds import ATOMS, loaded
from parallel_magics.transfer.tracking import state
from parallel_magics.worker.messages import Entropy

_GOLDEN = 0x9E3779B97F4A7C15  # odd, so a job's seeds differ even in their low 32 bits


@dataclass(kw_only=True)
class Generator:
    """A uniform interface to the random generators of `random`, NumPy and torch."""

    source: Any
    seed: Callable[[int], object]
    draw: Callable[[], object]
    state: Callable[[], object]  # quick to read, and only good for comparing
    save: Callable[[], object]
    restore: Callable[[Any], object]
    words: Callable[[int], bytes]  # draws this many raw words
    spare: Callable[[], object] = lambda: None  # what `state` omits: a cached normal value, or the number of spawns

    def mark(self) -> int:
        """Return a checksum of the state, which is the same in every process and is never 0."""
        state = self.state()
        return 1 + zlib.crc32(
            ascii(self.spare()).encode(), _hash(state if type(state) is bytes else _text(state)) >> 32
        )


def _text(state: Any) -> bytes:
    """Return the bytes of a state, for comparing and hashing."""
    return b"".join(map(_text, state.values())) if type(state) is dict else pickle.dumps(state)


def adapt(source: Any) -> Generator | None:
    """Wrap a random generator in a `Generator`. Return None if `source` is not of a supported type."""
    if isinstance(source, random.Random) and not isinstance(source, random.SystemRandom):
        return Generator(
            source=source,
            seed=source.seed,
            draw=source.random,
            state=cpython.random_state(source),
            save=source.getstate,
            restore=source.setstate,
            words=lambda count: source.randbytes(4 * count),
            spare=lambda: vars(source).get("gauss_next"),
        )
    if isinstance(source, loaded("numpy.random", "RandomState")):
        return Generator(
            source=source,
            seed=lambda seed: source.seed(seed & 0xFFFFFFFF),
            draw=source.random,
            state=numpy_.random_state(source),
            save=lambda: source.get_state(legacy=False),
            restore=source.set_state,
            words=lambda count: numpy_.bit_generator(source).random_raw(count).tobytes(),
            spare=lambda: _cached_normal(source.get_state(legacy=False)),
        )
    if isinstance(source, loaded("numpy.random", "Generator")):
        bits = source.bit_generator  # seeding by `__init__` also resets the seed sequence that `spawn` uses
        return Generator(
            source=source,
            seed=bits.__init__,
            draw=source.random,
            state=lambda: _comparable(bits.state),
            save=bits.__getstate__,
            restore=bits.__setstate__,
            words=lambda count: bits.random_raw(count).tobytes(),
            spare=lambda: getattr(bits.seed_seq, "n_children_spawned", 0),
        )
    if isinstance(source, loaded("torch", "Generator")):
        return Generator(
            source=source,
            seed=source.manual_seed,
            draw=lambda: _torch_draw(source),
            state=lambda: _torch_state(source),
            save=source.get_state,
            restore=source.set_state,
            words=lambda count: _torch_words(source, count),
        )
    return None


def _comparable(state: dict[str, Any]) -> object:
    """Return a bit generator's state in a form that `==` can compare, since some states hold arrays."""
    return state if state["bit_generator"].startswith("PCG") else _text(state)


def _cached_normal(state: dict[str, Any]) -> float | None:
    """Return the normal value that NumPy has drawn ahead, if any. Using it up changes no other part of the state."""
    return float(state["gauss"]) if state["has_gauss"] else None


def _torch_words(source: Any, count: int) -> bytes:
    """Draw `count` 32-bit words from a torch generator, and return their bytes."""
    torch = sys.modules["torch"]
    words = torch.empty(count, dtype=torch.int32, device="cpu").random_(generator=source)
    return ctypes.string_at(words.data_ptr(), words.nbytes)


def _torch_draw(source: Any) -> object:
    return sys.modules["torch"].randint(1 << 62, (), generator=source, device=source.device).item()


def _torch_state(source: Any) -> bytes:
    saved = source.get_state()
    return ctypes.string_at(saved.data_ptr(), saved.nbytes)


@functools.cache
def global_generator(module: str) -> Generator:
    """Return the `Generator` behind the module-level random functions of `random`, NumPy or torch."""
    generator = adapt(global_source(module))
    assert generator is not None
    return generator


class GeneratorStates:
    """The states of some generators, by default the global ones, for finding out later which have been drawn from."""

    def __init__(self, generators: Iterable[Generator] | None = None) -> None:
        imported = (global_generator(name) for name in GLOBAL_SOURCES if global_source(name) is not None)
        self._states = [(each, each.state()) for each in (imported if generators is None else generators)]

    def drawn_from(self) -> list[Generator]:
        """Return the seeded generators whose state has changed."""
        return [each for each, before in self._states if each.state() != before and is_seeded(each.source)]


@contextmanager
def restoring_globals() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch on exit. torch must already be imported.

    This keeps `pm.diagnose`, or setting up a loader's worker again, from changing the random numbers that come next.
    """
    import numpy as np

    torch = sys.modules["torch"]
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _digest(value: object) -> int:
    return _hash(value if isinstance(value, bytes) else pickle.dumps(value))


@functools.lru_cache(maxsize=8)  # from one job to the next, a generator's state is often the same
def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha1(data, usedforsecurity=False).digest()[:8])


def mix(entropy: int, salt: int) -> int:
    """Derive a new 64-bit seed from two numbers, so that, for example, each retry of an item draws other numbers."""
    return _digest((entropy, salt))


def kernel_entropy(seed: int | None) -> dict[str, int]:
    """Return a base seed for each module's global generator, from `seed` or else its state. No generator advances."""
    if seed is not None:
        return {module: _digest((module, seed)) for module in GLOBAL_SOURCES}
    return {
        module: _digest(global_generator(module).state()) if module in sys.modules else int.from_bytes(os.urandom(8))
        for module in GLOBAL_SOURCES
    }


def named_generators(roots: Iterable[object], depth: int = 4) -> Iterator[Generator]:
    """Yield the generators that code can reach by name, such as `rng`, `model.rng` or a default argument.

    Generators inside lists and dicts are not found.
    """
    inner: list[object] = []
    for obj in roots:
        if type(obj) in ATOMS or (read := state.reader_for(type(obj))) is None:
            continue
        if isinstance(obj, FunctionType):
            inner += [
                *(obj.__defaults__ or ()),
                *(obj.__kwdefaults__ or {}).values(),
                *(obj.__closure__ or ()),
            ]
        elif isinstance(obj, functools.partial):
            inner += [obj.func, *obj.args, *obj.keywords.values()]
        elif isinstance(obj, MethodType | BuiltinMethodType | CellType | type):
            inner += read(obj, ()).parts
        elif generator := adapt(obj):
            yield generator
        else:
            inner += [*attribute_values(obj), type(obj)]
    if depth and inner:
        yield from named_generators({id(obj): obj for obj in inner}.values(), depth - 1)


def generators_of(variables: Mapping[str, object], roots: Iterable[object]) -> Iterator[Generator]:
    """Yield a job's generators in the same order in every process, since with `seed` each is seeded by its position."""
    return named_generators([*(variables[name] for name in sorted(variables)), *roots])


class ItemGenerators:
    """Seeds the generators for each block of one job, in one process, and notes which of them the items drew from."""

    def __init__(self, entropy: Entropy) -> None:
        self.drawn: set[str | int] = set()
        self.ids: set[int] = set()
        self._entropy = entropy
        self._generators: dict[str | int, tuple[Generator, int]] = {}
        self._index: int | None = None
        self._seeded: dict[str | int, object] = {}  # the state after seeding, of each generator not yet drawn from

    def add_global(self, module: str, _: object = None) -> None:
        """Start seeding a module's global generator."""
        self._add(module, global_generator(module), self._entropy.modules[module])

    def add_named(self, reference: int, generator: Generator) -> None:
        """Start seeding a generator in the shared data, which is identified by its reference number."""
        if id(generator.source) not in self.ids:
            ordinal = sum(type(key) is int for key in self._generators)
            _, seed, salt = self._entropy
            base = _digest(generator.state() if seed is None else (seed, ordinal))
            self._add(reference, generator, mix(base, salt) if salt else base)

    def _add(self, key: str | int, generator: Generator, base: int) -> None:
        """Start seeding a generator, with seeds derived from `base`."""
        self._generators[key] = generator, base
        self.ids.add(id(generator.source))
        if self._index is not None:  # the running item has imported the library
            self._seed_one(key, self._index)

    def _seed_one(self, key: str | int, index: int) -> None:
        """Seed one generator for the block at `index`, and save its state so that `end` can detect a draw."""
        generator, base = self._generators[key]
        generator.seed(_seed_at(base, index))
        if key == "torch":
            self._seed_devices(_seed_at(base, index))
        if key not in self.drawn:
            self._seeded[key] = generator.state()

    def _seed_devices(self, seed: int) -> None:
        """Seed torch's generator on every GPU."""
        if may_use_cuda():  # before CUDA has started, torch keeps the seed for then
            sys.modules["torch"].cuda.manual_seed_all(seed)

    def begin(self, index: int, attempt: int = 0) -> None:
        """Seed every generator for the block that starts at `index`. Each retry gets different seeds."""
        if attempt:
            index += mix(attempt, 0)
        self._index = index
        for key in self._generators:
            self._seed_one(key, index)

    def end(self, items: int = 1) -> None:
        """Note which generators the block drew from. `items`, the block's length, is only for subclasses."""
        while self._seeded:
            key, seeded = self._seeded.popitem()
            if self._generators[key][0].state() != seeded:
                self.drawn.add(key)
        if "torch" in self._generators and self._has_drawn_on_device():
            self.drawn.add("torch")
        self._index = None

    def _has_drawn_on_device(self) -> bool:
        """Return whether a CUDA generator has been used since it was seeded.

        Seeding resets a generator's offset to 0. The offset is kept on the host, so reading it does not wait for the
        GPU.
        """
        cuda = sys.modules["torch"].cuda
        return bool(cuda.is_initialized()) and any(each.get_offset() for each in cuda.default_generators)


@functools.cache
def may_use_cuda() -> bool:
    """Return whether torch is built for CUDA and the machine has a GPU driver, without starting CUDA.

    Only then do the GPUs' generators need seeding too.
    """
    return bool(sys.modules["torch"].backends.cuda.is_built()) and system.machine.has_gpu_driver()


def _seed_at(base: int, index: int) -> int:
    """Return the seed of the block that starts at item `index`, which is the same whichever worker runs it."""
    return (base + index * _GOLDEN) & 0xFFFFFFFFFFFFFFFF
