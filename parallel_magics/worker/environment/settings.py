"""Reads and writes the global settings of libraries and of Python that affect a result or how it prints."""

import locale
import operator
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from parallel_magics.transfer.adapters import pandas_
from parallel_magics.worker.environment import torch_settings

_DIALECT = (
    "delimiter",
    "doublequote",
    "escapechar",
    "lineterminator",
    "quotechar",
    "quoting",
    "skipinitialspace",
    "strict",
)
_DECIMAL = "prec", "rounding", "Emin", "Emax", "capitals", "clamp"


class Settings(NamedTuple):
    """How to read one module's settings, each by its name, and how to write one of them in a worker."""

    read: Callable[[Any], dict[str, Any]]  # takes the module
    write: Callable[[Any, str, Any, ExitStack], object]  # the stack is closed when the worker turns to another job


def _one(name: str, read: Callable[[Any], Any], write: Callable[[Any, Any], object]) -> Settings:
    """Return the `Settings` of a module that has a single setting."""
    return Settings(read=lambda module: {name: read(module)}, write=lambda module, _, value, __: write(module, value))


def _read_process(_: object) -> dict[str, Any]:
    return {
        "int_max_str_digits": sys.get_int_max_str_digits(),
        "locale": locale.setlocale(locale.LC_ALL),
        "time zone": time.tzname,
    }


def _write_process(_: object, name: str, value: Any, __: ExitStack) -> None:
    if name == "int_max_str_digits":
        sys.set_int_max_str_digits(value)
    elif name == "locale":
        locale.setlocale(locale.LC_ALL, value)
    else:
        vars(time)["tzset"]()  # reads the environment, which already matches the kernel's


def _read_csv(csv: Any) -> dict[str, Any]:
    read, found = operator.attrgetter(*_DIALECT), {"field_size_limit": csv.field_size_limit()}
    return found | {name: read(csv.get_dialect(name)) for name in csv.list_dialects()}


def _write_csv(csv: Any, name: str, value: Any, _: ExitStack) -> None:
    if name == "field_size_limit":
        csv.field_size_limit(value)
    else:
        csv.register_dialect(name, **dict(zip(_DIALECT, value, strict=True)))


def _read_decimal(decimal: Any) -> dict[str, Any]:
    context = decimal.getcontext()
    return {"traps": dict(context.traps)} | {name: getattr(context, name) for name in _DECIMAL}


def _read_numpy(np: Any) -> dict[str, Any]:
    return {"errcall": np.geterrcall(), "err": np.geterr(), "bufsize": np.getbufsize(), "print": np.get_printoptions()}


def _write_numpy(np: Any, name: str, value: Any, _: ExitStack) -> None:
    if name in ("err", "print"):
        (np.seterr if name == "err" else np.set_printoptions)(**value)
    else:
        getattr(np, f"set{name}")(value)


def _read_matplotlib(matplotlib: Any) -> dict[str, Any]:
    values = dict(dict.items(matplotlib.rcParams))  # reading "backend" by key would import pyplot
    values.pop("backend", None)
    return values | {"interactive": False}


def _write_pandas(pandas: Any, name: str, value: Any, _: ExitStack) -> None:
    if name in pandas_.options():  # else a plug-in has registered it, which this worker has not imported
        pandas.set_option(name, value)


# A manager's proxies are pickled without the authentication key that the manager requires.
_AUTHKEY = _one(
    "authkey",
    lambda module: bytes(module.current_process().authkey),
    lambda module, key: setattr(module.current_process(), "authkey", key),
)

SETTINGS = {
    "sys": Settings(read=_read_process, write=_write_process),
    "multiprocessing": _AUTHKEY,
    "multiprocess": _AUTHKEY,
    "calendar": _one("firstweekday", lambda it: it.firstweekday(), lambda it, day: it.setfirstweekday(day)),
    "csv": Settings(read=_read_csv, write=_write_csv),
    "socket": _one("timeout", lambda it: it.getdefaulttimeout(), lambda it, seconds: it.setdefaulttimeout(seconds)),
    "decimal": Settings(read=_read_decimal, write=lambda it, name, value, _: setattr(it.getcontext(), name, value)),
    "mpmath": _one("precision", lambda it: it.mp.prec, lambda it, bits: setattr(it.mp, "prec", bits)),
    "numpy": Settings(read=_read_numpy, write=_write_numpy),
    "torch": Settings(read=torch_settings.read, write=torch_settings.write),
    "pandas": Settings(read=lambda _: pandas_.options(), write=_write_pandas),
    "matplotlib": Settings(
        read=_read_matplotlib, write=lambda it, name, value, _: dict.__setitem__(it.rcParams, name, value)
    ),
    "sklearn": Settings(
        read=lambda it: it.get_config(), write=lambda it, name, value, _: it.set_config(**{name: value})
    ),
    "plotly.io": _one(
        "renderer", lambda it: it.renderers.default, lambda it, name: setattr(it.renderers, "default", name)
    ),
}

THREAD_VARIABLES = [f"{library}_NUM_THREADS" for library in ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR")] + [
    "VECLIB_MAXIMUM_THREADS"
]


def read(library: str, module: Any) -> dict[str, Any]:
    """Return a library's settings, or {} if the module is half imported or is the user's own with the same name."""
    try:
        return SETTINGS[library].read(module)
    except Exception:
        return {}


def worker_variables(threads: int) -> dict[str, str]:
    """Return the environment variables that a worker sets for itself instead of copying them from the kernel."""
    return dict.fromkeys(THREAD_VARIABLES, str(threads)) | {
        "MPLBACKEND": "module://parallel_magics.worker.output.figures"
    }
