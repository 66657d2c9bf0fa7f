"""Copies, overwrites and inspects pandas dataframes and options, using pandas' private parts."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from parallel_magics.transfer.reducers import whole

_last_options: tuple[object, dict[str, Any]] = None, {}  # cached: nested as in pandas, and flat by full name


def overwrite(dataframe: Any, new: Any) -> None:
    """Give a dataframe or series the content of `new`, as pandas does for `inplace=True`.

    This is how a change that a worker has made to its copy reaches the notebook's original.
    """
    dataframe._update_inplace(new)
    dataframe.attrs = new.attrs
    dataframe.flags.allows_duplicate_labels = new.flags.allows_duplicate_labels
    if dataframe.ndim == 1:
        dataframe.name = new.name
    vars(dataframe).update(whole.own_attributes(new))


def whole_copy(dataframe: Any) -> Any:
    """Return a deep copy of a dataframe or series, with its class and the attributes that the user has given it.

    It carries a changed dataframe's content, for `overwrite` to put into the original.
    """
    copy = dataframe.copy(deep=True)
    if type(copy) is not type(dataframe):  # a subclass that does not define `_constructor`
        copy.__class__ = type(dataframe)
    vars(copy).update(whole.own_attributes(dataframe))
    return copy


def blocks(dataframe: Any) -> list[Any]:
    """Return the arrays that hold a dataframe's cells. In a 2-D array, each row is one of the dataframe's columns.

    Callers judge from them whether a row or a column is a view, through which a write would reach the dataframe.
    """
    return [block.values for block in dataframe._mgr.blocks]


def twin_of(rows: Any) -> Iterator[Any] | None:
    """Return a second iterator at the same position as `rows`, so that items can be read without consuming it.

    Return None unless `rows` is pandas' generator over an index or a column, in a state that can be copied.
    """
    frame = rows.gi_frame
    if not frame or rows.__name__ != "__iter__" or not frame.f_globals.get("__name__", "").startswith("pandas."):
        return None
    if inspect.getgeneratorstate(rows) == inspect.GEN_CREATED:
        values = frame.f_locals["self"]
        is_snapshot = getattr(getattr(values, "dtype", None), "storage", None) == "pyarrow"  # a write replaces its data
        return iter(values[:] if is_snapshot else values)  # type: ignore[no-any-return]
    return copy.copy(rows.gi_yieldfrom) if type(rows.gi_yieldfrom) is type(iter(range(0))) else None


def own_attributes(dataframe: Any) -> list[Any]:
    """Return the values of the attributes that a subclass declares in `_metadata`.

    They are part of the dataframe's digest, so that `--keep` notices a change to one.
    """
    return [getattr(dataframe, name, None) for name in dataframe._metadata if name not in ("name", "_name")]


def refiller(series: Any) -> Callable[[Any, Any], Any]:
    """Return a function that puts new values and a new name into this series, so that it can serve for many rows.

    The function works even if the user's code has since replaced the series' data.
    """
    manager = series._mgr

    def refill(values: Any, name: Any) -> Any:
        series._mgr = manager
        manager.set_values(values)
        object.__setattr__(series, "_name", name)
        return series

    return refill


def yields_groups(generator: Any) -> bool:
    """Return whether this is a groupby's generator, which slices its groups from a copy made for the first group.

    A loop may then change the dataframe without affecting the groups that are still to come.
    """
    module = str(generator.gi_frame.f_globals.get("__name__"))
    return module == "pandas.core.groupby.ops" and str(generator.__name__) == "get_iterator"


def reduce_copy(dataframe: Any) -> Any:
    """Return a recipe that shares no array with the dataframe."""
    return whole.reduce(copy := whole_copy(dataframe)) or copy.__reduce_ex__(5)


def options() -> dict[str, Any]:
    """Return the options that affect results and printing. Using `get_option` for them would take a millisecond.

    Each job copies them to its workers.
    """
    global _last_options
    everything, (copies, found) = sys.modules["pandas._config.config"]._global_config, _last_options
    with suppress(Exception):  # the comparison fails if an option holds an array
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
