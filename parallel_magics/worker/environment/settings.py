"""The global settings and modes of libraries that shape a result or its printing."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from parallel_magics.transfer.adapters import pandas_


class Setting(NamedTuple):
    """How to read one library's settings in the kernel, and how to write them in a worker."""

    read: Callable[[Any], Any]  # takes the module
    write: Callable[[Any, Any, ExitStack], object]  # the stack is closed when the worker turns to another job


def _read_decimal(decimal: Any) -> Any:
    context = decimal.getcontext()
    traps = tuple(signal for signal, trapped in context.traps.items() if trapped)
    return (
        context.prec,
        context.rounding,
        context.Emin,
        context.Emax,
        context.capitals,
        context.clamp,
        (),
        traps,
    )


def _write_decimal(decimal: Any, value: Any, _: ExitStack) -> None:
    decimal.setcontext(decimal.Context(*value[:6], [], list(value[7])))


def _write_numpy(np: Any, value: Any, _: ExitStack) -> None:
    np.seterr(**value[0])
    np.set_printoptions(**value[1])


def _read_torch(torch: Any) -> Any:
    devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    return (
        torch.get_default_dtype(),
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        [(device, torch.get_autocast_dtype(device)) for device in devices],
        torch.are_deterministic_algorithms_enabled(),
        torch.get_float32_matmul_precision(),
    )


def _write_torch(torch: Any, value: Any, modes: ExitStack) -> None:
    dtype, inference, grad, autocasts, deterministic, precision = value
    torch.set_default_dtype(dtype)
    if inference:
        modes.enter_context(torch.inference_mode())
    torch.set_grad_enabled(grad)
    for autocast in autocasts:
        modes.enter_context(torch.autocast(*autocast))
    if deterministic != torch.are_deterministic_algorithms_enabled():  # setting it imports the compiler
        torch.use_deterministic_algorithms(deterministic)
    if precision != torch.get_float32_matmul_precision():
        torch.set_float32_matmul_precision(precision)


def _write_pandas(pandas: Any, value: Any, _: ExitStack) -> None:
    own = pandas_.options()
    for name, option in value.items():
        if name in own and own[name] != option:
            pandas.set_option(name, option)


def _read_matplotlib(matplotlib: Any) -> Any:
    values = dict(dict.items(matplotlib.rcParams))  # reading "backend" by key would import pyplot
    values.pop("backend", None)
    return values | {"interactive": False}


# A manager's proxies cross without the key that the manager asks for.
_AUTHKEY = Setting(
    lambda module: bytes(module.current_process().authkey),
    lambda module, key, _: setattr(module.current_process(), "authkey", key),
)

SETTINGS = {
    "multiprocessing": _AUTHKEY,
    "multiprocess": _AUTHKEY,
    "decimal": Setting(_read_decimal, _write_decimal),
    "numpy": Setting(lambda np: (np.geterr(), np.get_printoptions()), _write_numpy),
    "torch": Setting(_read_torch, _write_torch),
    "pandas": Setting(lambda _: pandas_.options(), _write_pandas),
    "matplotlib": Setting(_read_matplotlib, lambda module, value, _: dict.update(module.rcParams, value)),
    "sklearn": Setting(lambda module: module.get_config(), lambda module, value, _: module.set_config(**value)),
    "plotly.io": Setting(lambda io: io.renderers.default, lambda io, value, _: setattr(io.renderers, "default", value)),
}

THREAD_VARIABLES = [f"{library}_NUM_THREADS" for library in ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR")] + [
    "VECLIB_MAXIMUM_THREADS"
]


def worker_variables(threads: int) -> dict[str, str]:
    """The part of a worker's environment that does not follow the kernel's."""
    return dict.fromkeys(THREAD_VARIABLES, str(threads)) | {
        "MPLBACKEND": "module://parallel_magics.worker.output.figures"
    }
