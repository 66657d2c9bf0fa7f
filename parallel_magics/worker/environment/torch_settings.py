"""Reads and writes torch's global settings and modes. Reading them never starts CUDA."""

import functools
import operator
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from parallel_magics.transfer.adapters import cuda_, torch_

_Switch = tuple[Callable[[], Any], Callable[[Any, ExitStack], object]]  # a setting's reader and its writer

# Flags under `torch.backends`. Order matters: a parent flag or an older TF32 flag also sets flags listed after it.
_FLAGS = """
    cudnn.allow_tf32 fp32_precision cudnn.fp32_precision mkldnn.fp32_precision cuda.matmul.fp32_precision
    cudnn.conv.fp32_precision cudnn.rnn.fp32_precision
    mkldnn.matmul.fp32_precision mkldnn.conv.fp32_precision mkldnn.rnn.fp32_precision
    cuda.matmul.allow_fp16_reduced_precision_reduction cuda.matmul.allow_bf16_reduced_precision_reduction
    cuda.matmul.allow_fp16_accumulation cudnn.enabled cudnn.benchmark cudnn.deterministic
    mkldnn.enabled mkldnn.deterministic quantized.engine
"""
_ATTENTION = "flash", "mem_efficient", "math", "cudnn"


def _plain(read: Callable[[], Any], write: Callable[[Any], object]) -> _Switch:
    """Return the reader and writer of a setting that needs no undoing, unlike a mode such as autocast."""
    return read, lambda value, _: write(value)


def _attribute(owner: Any, name: str) -> _Switch:
    return _plain(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))


def _autocast(torch: Any, device: str) -> _Switch:
    """Return the reader and writer of a device's autocast mode, whose value is its dtype, or None when off."""

    def enter(dtype: Any, modes: ExitStack) -> None:
        modes.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))

    return lambda: torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None, enter


def _denormals_are_flushed(least: float = sys.float_info.min) -> bool:
    return least / 2 == 0


@functools.cache
def _switches(torch: Any) -> dict[str, _Switch]:
    """Return a reader and a writer for each setting, skipping those that this release of torch lacks."""
    backends, cuda = torch.backends, torch.backends.cuda
    finders: dict[str, Callable[[], _Switch]] = {
        "default dtype": lambda: _plain(torch.get_default_dtype, torch.set_default_dtype),
        "default device": lambda: _plain(torch_.default_device, torch.set_default_device),
        "current GPU": lambda: _plain(cuda_.current_device, cuda_.set_device),
        "inference mode": lambda: (
            torch.is_inference_mode_enabled,
            lambda on, modes: modes.enter_context(torch.inference_mode(on)),
        ),
        "gradient mode": lambda: _plain(torch.is_grad_enabled, torch.set_grad_enabled),
        **{f"autocast on {each}": functools.partial(_autocast, torch, each) for each in ("cpu", "cuda")},
        "anomaly detection": lambda: _plain(
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            lambda both: torch.set_anomaly_enabled(*both),
        ),
        "deterministic algorithms": lambda: _plain(
            lambda: (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            lambda both: torch.use_deterministic_algorithms(both[0], warn_only=both[1]),
        ),
        "flush_denormal": lambda: _plain(_denormals_are_flushed, torch.set_flush_denormal),
        "print options": lambda: _plain(torch_.print_options, torch_.set_print_options),
        "attention's fast path": lambda: _plain(backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
        "attention's reduction": lambda: _plain(
            cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp
        ),
        "matmul precision": lambda: _plain(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    }

    def attention(kind: str) -> _Switch:
        return _plain(getattr(cuda, f"{kind}_sdp_enabled"), getattr(cuda, f"enable_{kind}_sdp"))

    def flag(path: str) -> _Switch:
        owner, _, name = f"backends.{path}".rpartition(".")
        return _attribute(operator.attrgetter(owner)(torch), name)

    finders |= {f"{kind} attention": functools.partial(attention, kind) for kind in _ATTENTION}
    finders |= {f"backends.{path}": functools.partial(flag, path) for path in _FLAGS.split()}
    return _each_that_works(finders)


def _each_that_works(work: dict[str, Callable[[], Any]]) -> dict[str, Any]:
    """Call each function, and return the results of those that raise no `AttributeError` or `RuntimeError`."""
    found = {}
    for name, each in work.items():
        try:
            found[name] = each()
        except (AttributeError, RuntimeError):  # an older flag for TF32 cannot be read once a newer one is set
            continue
    return found


@functools.cache
def _readers(torch: Any) -> dict[str, Callable[[], Any]]:
    return {name: switch[0] for name, switch in _switches(torch).items()}


def read(torch: Any) -> dict[str, Any]:
    """Return the value of each setting that can be read, by name."""
    readers = _readers(torch)
    try:
        return dict(zip(readers, map(operator.call, readers.values()), strict=True))
    except (AttributeError, RuntimeError):
        return _each_that_works(readers)


def write(torch: Any, name: str, value: Any, modes: ExitStack) -> None:
    """Apply one setting. A mode, such as autocast, lasts until `modes` is closed."""
    _switches(torch)[name][1](value, modes)
