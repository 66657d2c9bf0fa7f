"""pandas dataframes and options."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from parallel_magics.transfer.reducers import whole

_last_options: tuple[object, dict[str, Any]] = None, {}  # as pandas held them, and by their full names


def overwrite(dataframe: Any, new: Any) -> None:
    """Give a dataframe or series the content of `new`, as pandas does for `inplace=True`."""
    dataframe._update_inplace(new)
    dataframe.attrs = new.attrs
    if dataframe.ndim == 1:
        dataframe.name = new.name
    vars(dataframe).update(whole.own_attributes(new))


def whole_copy(dataframe: Any) -> Any:
    """It shares no array with the dataframe, and has the attributes that the user has given that."""
    copy = dataframe.copy(deep=True)
    if type(copy) is not type(dataframe):  # a subclass that does not say how to make its like
        copy.__class__ = type(dataframe)
    vars(copy).update(whole.own_attributes(dataframe))
    return copy


def blocks(dataframe: Any) -> list[Any]:
    """The arrays that hold its cells. Each row of one that has two axes is a column."""
    return [block.values for block in dataframe._mgr.blocks]


def twin_of(rows: Any) -> Iterator[Any] | None:
    """A second iterator for a generator with which pandas goes through an index or a column. None for any other."""
    frame = rows.gi_frame
    if not frame or rows.__name__ != "__iter__" or not frame.f_globals.get("__name__", "").startswith("pandas."):
        return None
    if inspect.getgeneratorstate(rows) == inspect.GEN_CREATED:
        values = frame.f_locals["self"]
        is_snapshot = getattr(getattr(values, "dtype", None), "storage", None) == "pyarrow"  # a write replaces its data
        return iter(values[:] if is_snapshot else values)  # type: ignore[no-any-return]
    return copy.copy(rows.gi_yieldfrom) if type(rows.gi_yieldfrom) is type(iter(range(0))) else None


def own_attributes(dataframe: Any) -> list[Any]:
    """The values of those that a subclass adds."""
    return [getattr(dataframe, name, None) for name in dataframe._metadata if name not in ("name", "_name")]


def refiller(series: Any) -> Callable[[Any, Any], Any]:
    """The function gives that series other values and another name, whatever was done to it meanwhile."""
    manager = series._mgr

    def refill(values: Any, name: Any) -> Any:
        series._mgr = manager
        manager.set_values(values)
        object.__setattr__(series, "_name", name)
        return series

    return refill


def yields_groups(generator: Any) -> bool:
    """A groupby's generator cuts its groups from a copy, which it makes for the first of them."""
    module = str(generator.gi_frame.f_globals.get("__name__"))
    return module == "pandas.core.groupby.ops" and str(generator.__name__) == "get_iterator"


def reduce_copy(dataframe: Any) -> Any:
    """A recipe that shares no array with the dataframe."""
    return whole.reduce(copy := whole_copy(dataframe)) or copy.__reduce_ex__(5)


def options() -> dict[str, Any]:
    """The options that shape results and printing. `get_option` would take a millisecond for them."""
    global _last_options
    everything, (copies, found) = sys.modules["pandas._config.config"]._global_config, _last_options
    with suppress(Exception):  # one holds an array
        if everything == copies:
            return found
    copies, found = _nested_copy(everything), {}
    groups = [(name, copies[name]) for name in ("display", "mode", "compute", "future", "io", "styler", "plotting")]
    for prefix, group in groups:
        for name, value in group.items():
            if type(value) is dict:
                groups.append((f"{prefix}.{name}", value))
            else:
                found[f"{prefix}.{name}"] = value
    _last_options = copies, found
    return found


def _nested_copy(group: dict[str, Any]) -> dict[str, Any]:
    return {name: _nested_copy(value) if type(value) is dict else value for name, value in group.items()}
