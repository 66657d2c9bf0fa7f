"""Sends seeded global generators to a dedicated process and back, so that it draws what the kernel would have."""

import importlib
import random
import sys
from typing import Any

from parallel_magics.transfer.generators import GLOBAL_SOURCES, is_seeded
from parallel_magics.worker.environment import rng

OF_DEVICES = "torch.cuda"  # the key of the GPU's generator among the saved states


def marks() -> dict[str, int]:
    """Return a number that identifies the state of each imported global generator, to detect later draws."""
    return {module: rng.global_generator(module).mark() for module in GLOBAL_SOURCES if module in sys.modules}


def seeded_states() -> dict[str, Any]:
    """The state of each seeded global generator, by its module."""
    generators = {module: rng.global_generator(module) for module in GLOBAL_SOURCES if module in sys.modules}
    states = {module: each.save() for module, each in generators.items() if is_seeded(each.source)}
    if "torch" in states and (cuda := sys.modules[OF_DEVICES]).is_initialized():
        states[OF_DEVICES] = cuda.get_rng_state()
    return states


def restore(states: dict[str, Any]) -> None:
    """Give the generators these states. They then count as seeded."""
    for module, state in states.items():
        library = importlib.import_module(module)
        if module == OF_DEVICES:
            library.set_rng_state(state)
            continue
        (generator := rng.global_generator(module)).seed(0)
        generator.restore(state)
        if module == "torch" and OF_DEVICES not in states and rng.may_use_cuda():
            library.cuda.manual_seed_all(library.initial_seed())


def start_afresh() -> None:
    """Reseed the global generators at random, or every fork of the launcher would draw the same numbers."""
    random.seed()
    if library := sys.modules.get("numpy.random"):
        library.get_bit_generator().__init__()  # after `seed()` it would count as seeded by the user
    if library := sys.modules.get("torch"):
        library.default_generator.seed()
