"""Support for DuckDB, which finds dataframes by name in a query, and whose module functions share one connection."""

import re
import sys
from collections.abc import Iterable, Mapping

# The end of the message that says why a loop or a function must run in the kernel.
WHY = "it uses DuckDB's default connection, whose tables are in the kernel. Use duckdb.connect() in the loop"
_BEFORE_A_TABLE = r"\b(?:from|join|describe|summarize|pivot|unpivot|copy)\b"


def tables_in(text: str) -> list[str]:
    """Return the words that may name tables, if the text is a query.

    Variables of those names must be sent to workers, although the code names them only inside a string.
    """
    if "duckdb" not in sys.modules or not (first := re.search(_BEFORE_A_TABLE, text, re.IGNORECASE)):
        return []
    return re.findall(rf"""(?:{_BEFORE_A_TABLE}|,)[\s("]*(?=(\w+))""", text[first.start() :], re.IGNORECASE)


def uses_own_connection(function: object) -> bool:
    """Return whether a function uses DuckDB's default connection, as `duckdb.sql` and `duckdb.execute` do."""
    if "duckdb" not in sys.modules or isinstance(function, type) or not callable(function):
        return False
    module = sys.modules["duckdb"]
    names = [name for name, each in list(vars(module).items()) if each is function and name[0] != "_"]
    return any(name == "default_connection" or hasattr(module.DuckDBPyConnection, name) for name in names)


def kernel_state(
    read: Iterable[str], attributes: Iterable[tuple[str, str]], namespace: Mapping[str, object]
) -> str | None:
    """Return why code that reads these variables and attributes must run in the kernel, or None if it need not."""
    if (module := sys.modules.get("duckdb")) is None:
        return None
    used = [namespace[name] for name in read]
    used += [vars(module).get(word) for name, word in attributes if name == "duckdb" or namespace.get(name) is module]
    return f"The function needs the kernel: {WHY}." if any(map(uses_own_connection, used)) else None
