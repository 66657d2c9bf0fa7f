"""Times the backward pass and the optimizer's step, so that the monitor can show where a training step's time goes."""

import sys
from typing import Any

from parallel_magics.errors import hide_our_frames
from parallel_magics.loaders.watching.meters import now, thread
from parallel_magics.patches import Patches


def _timing(part: str) -> Any:
    """Return a decorator that adds a function's time to the thread's total for `part`: "backward" or "optimizer"."""

    def wrap(function: Any) -> Any:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            if thread.is_in_step or sys.modules["torch"].compiler.is_compiling():
                return function(*arguments, **keywords)
            thread.is_in_step, started = True, now()
            try:
                return function(*arguments, **keywords)
            except BaseException as error:
                hide_our_frames(error)
                raise
            finally:
                thread.is_in_step = False
                setattr(thread, part, getattr(thread, part) + now() - started)

        return timed

    return wrap


def _before_step(*_: object) -> None:
    """Note when an optimizer's step begins, so that `_after_step` can time it."""
    if not sys.modules["torch"].compiler.is_compiling():
        thread.step_began = now(), thread.backward


def _after_step(*_: object) -> None:
    """Add the optimizer step's time, less any backward passes inside it, as with the closure of LBFGS."""
    if not sys.modules["torch"].compiler.is_compiling() and (began := thread.step_began) and not thread.is_in_step:
        thread.optimizer, thread.step_began = thread.optimizer + now() - began[0] - (thread.backward - began[1]), None


def watch_torch(patches: Patches) -> None:
    """Time torch's backward passes and optimizer steps. Call this only once torch is imported."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    patches.wrap(torch.autograd, "backward", _timing("backward"))
    patches.on_undo(register_optimizer_step_pre_hook(_before_step).remove)
    patches.on_undo(register_optimizer_step_post_hook(_after_step).remove)


def watch_fastai(patches: Patches) -> None:
    """Time fastai's optimizer steps by wrapping the method, since its optimizers have no hooks."""
    patches.wrap(sys.modules["fastai.optimizer"].Optimizer, "step", _timing("optimizer"))
