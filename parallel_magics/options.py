"""The options of a job. The functions, the magics and the reference page all take them from here."""

import dataclasses
import difflib
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MOST_WORKERS = 1024


@dataclass(frozen=True)
class Flag:
    """How a magic spells an option. A flag with no `value` is a switch, which flips the default."""

    name: str
    value: str | None
    help: str
    example: str
    least: int | None = None  # set for whole numbers
    most: int | None = None
    repeats: bool = False


FLAGS = {
    "workers": Flag("-n", "N", "Number of workers. Default: the usable CPUs.", "-n 4", 1, MOST_WORKERS),
    "threads": Flag(
        "--threads",
        "N",
        "BLAS, OpenMP and torch threads in each worker. Default: CPUs divided by workers.",
        "--threads 2",
        1,
        MOST_WORKERS,
    ),
    "chunk": Flag("--chunk", "N", "Items sent at a time. Default: adapts to their cost.", "--chunk 50", 1),
    "seed": Flag(
        "--seed",
        "N",
        "Seed of the items' random streams. Default: from the kernel's generators.",
        "--seed 7",
        0,
    ),
    "private": Flag(
        "--private",
        "NAME",
        "Give each worker its own scratch copy of this variable; changes to it raise no warning.",
        "--private model",
        repeats=True,
    ),
    "progress": Flag("--quiet", None, "Show no progress.", "--quiet"),
    "serial": Flag("--serial", None, "Run in the kernel, so that the debugger works.", "--serial"),
}

LOOP_FLAGS = {
    "ordered": Flag(
        "--ordered",
        "NAME",
        "Run the statements that use this variable in the kernel, in order.",
        "--ordered tally",
        repeats=True,
    ),
    "allow_break": Flag(
        "--allow-break", None, "Allow `break`, though later iterations may have started.", "--allow-break"
    ),
    "explain": Flag("--explain", None, "Run nothing; show where each line would run, and why.", "--explain"),
}


@dataclass(frozen=True)
class Options:
    workers: int | None = None
    threads: int | None = None
    chunk: int | None = None
    seed: int | None = None
    private: tuple[str, ...] = ()
    progress: bool = True
    serial: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        """Check keyword arguments. A mistake is a `TypeError` or `ValueError` that names the keyword."""
        for keyword in given.keys() - FLAGS.keys():
            raise TypeError(f"unknown option {keyword!r}.{suggest(keyword, list(FLAGS))}")
        return cls(**{key: check(key, FLAGS[key], value) for key, value in given.items() if value is not None})


@dataclass(frozen=True)
class LoopOptions:
    job: Options = dataclasses.field(default_factory=Options)
    ordered: tuple[str, ...] = ()
    allow_break: bool = False
    explain: bool = False


def suggest(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word.lower(), known, 1)
    return f" Did you mean {close[0]}?" if close else f" Choose from {', '.join(known)}."


def check(word: str, flag: Flag, value: Any) -> Any:
    """Return an option's value in its plain form, or raise an error that calls the option `word`."""
    if flag.least is not None:
        return whole_number(word, value, flag.least, flag.most)
    if not flag.repeats:
        return bool(value)
    listed = value if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(text, str) for text in listed):
        raise TypeError(f"{word} takes the names of variables, as strings")
    names = tuple(name for text in listed for name in text.replace(",", " ").split())
    for name in names:
        if not name.isidentifier():
            raise ValueError(f"{word} takes the name of a variable, not {name!r}")
    return names


def whole_number(word: str, value: Any, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{word} takes a whole number, not {value!r}")
    if value < least or (most is not None and value > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{word} must be {bounds}, not {value}")
    return operator.index(value)
