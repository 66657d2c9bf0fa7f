"""The options of a job. The functions, the magics and the reference page all take them from here."""

import dataclasses
import difflib
import math
import numbers
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

MOST_WORKERS = 1024
LARGEST_CHUNK = 10_000_000
MOST_IN_FLIGHT = 10_000

_RATE = re.compile(r"(\d[\d_]*(?:\.\d*)?|\.\d+)\s*(?:/|per\b)\s*([a-z]+)")
_UNITS = {
    **dict.fromkeys(("s", "sec", "second"), 1),
    **dict.fromkeys(("min", "minute"), 60),
    **dict.fromkeys(("h", "hr", "hour"), 3600),
}
_NOT_WITH_IO = {
    "gpus": "threads share the kernel's GPUs",
    "pool": "its threads run in the kernel",
    "private": "threads share every object. Make one for each item instead",
    "seed": "threads share the generators. Make one for each item instead",
}

# Validates an option: takes its name as the user spelt it and a value, and returns the normalised value or raises.
Check = Callable[[str, Any], Any]


def whole_number(word: str, value: Any, least: int, most: int | None = None) -> int:
    """Return `value` as an int, or raise an error that names the option `word` if it is not one within the bounds."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{word} takes a whole number, not {value!r}")
    if value < least or (most is not None and value > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{word} must be {bounds}, not {value}")
    return operator.index(value)


def _whole(least: int, most: int | None = None) -> Check:
    return lambda word, value: whole_number(word, value, least, most)


def _workers(word: str, value: Any) -> int:
    """Validate a number of workers. A negative one counts back from the usable CPUs, as joblib's `n_jobs` does."""
    if hasattr(value, "__index__") and -MOST_WORKERS <= value < 0:
        return operator.index(value)
    return whole_number(word, value, 1, MOST_WORKERS)


def check_ranks(word: str, value: Any) -> int | str:
    """Validate a number of ranks, which may also be "all", for one on each GPU."""
    if isinstance(value, str) and value.strip().lower() == "all":
        return "all"
    return whole_number(word, value, 1, MOST_WORKERS)


def _seconds(word: str, value: Any) -> float | None:
    """Validate a positive number of seconds. Infinity becomes None, which means no limit."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{word} takes a number of seconds, not {value!r}")
    if not float(value) > 0:
        raise ValueError(f"{word} must be more than 0 seconds, not {value}")
    return None if math.isinf(value) else float(value)


def _rate(word: str, value: Any) -> float:
    """Convert a rate such as "600/min" to items per second."""
    match = _RATE.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if not match or match[2] not in _UNITS:
        raise ValueError(f"{word} takes a number of items for each s, min or h, such as 10/s or 600/min; not {value!r}")
    if not 0 < float(match[1]) < math.inf:
        raise ValueError(f"{word} must be more than 0, not {value!r}")
    return float(match[1]) / _UNITS[match[2]]


def _folder(word: str, value: Any) -> str:
    """Validate a folder's path and make it absolute, since the working directory may change while the job runs."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{word} takes the path of a folder, not {value!r}")
    if not (path := os.fsdecode(value)).strip() or "\0" in path:
        raise ValueError(f"{word} takes the path of a folder, not {path!r}")
    return os.path.abspath(os.path.expanduser(path))


def _policy(word: str, value: Any) -> str:
    """Validate the `errors` option, which says whether a job stops at a failed item."""
    if not isinstance(value, str) or value.lower() not in ("raise", "continue"):
        raise ValueError(f"{word} takes raise or continue, not {value!r}")
    return value.lower()


def _gpus(word: str, value: Any) -> str | tuple[int, ...]:
    """Validate a choice of GPUs, and return "all" or a tuple of their numbers."""
    if isinstance(value, str):
        if value.strip().lower() == "all":
            return "all"
        value = [int(part) if part.isdecimal() else part for part in value.strip("[]() ").replace(",", " ").split()]
    listed = list(value) if isinstance(value, Iterable) else [value]
    if not listed or any(isinstance(each, bool) or not hasattr(each, "__index__") for each in listed):
        raise ValueError(
            f"{word} takes all, or the numbers of GPUs such as 0,1; not {listed[0] if len(listed) == 1 else listed!r}"
        )
    return tuple(whole_number(word, each, 0) for each in listed)


def _names(word: str, value: Any) -> tuple[str, ...]:
    """Return a tuple of variable names from one string or several, which are split at commas and spaces."""
    listed = value if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(text, str) for text in listed):
        raise TypeError(f"{word} takes the names of variables, as strings")
    names = tuple(name for text in listed for name in text.replace(",", " ").split())
    for name in names:
        if not name.isidentifier():
            raise ValueError(f"{word} takes the name of a variable, not {name!r}")
    return names


@dataclass(frozen=True)
class Flag:
    """How a magic spells an option. A flag with no `value` is a switch, which flips the default."""

    name: str
    value: str | None
    help: str
    example: str
    check: Check = lambda _, value: bool(value)

    @property
    def repeats(self) -> bool:
        """Whether the flag may be given several times."""
        return self.check is _names

    @property
    def is_text(self) -> bool:
        """Whether the flag's value stays a string even if it looks like a number."""
        return self.check is _folder


FLAGS = {
    "workers": Flag(
        name="-n",
        value="N",
        help="Number of workers; -1 is all usable CPUs, the default, and -2 all but one. Also spelt --workers.",
        example="-n 4",
        check=_workers,
    ),
    "threads": Flag(
        name="--threads",
        value="N",
        help="BLAS, OpenMP and torch threads in each worker. Default: CPUs divided by workers.",
        example="--threads 2",
        check=_whole(1, MOST_WORKERS),
    ),
    "gpus": Flag(
        name="--gpus",
        value="LIST",
        help="Pin each worker to one of these GPUs, in turn: all, or numbers. Workers then default to one a GPU.",
        example="--gpus 0,1",
        check=_gpus,
    ),
    "chunk": Flag(
        name="--chunk",
        value="N",
        help="Items sent at a time. Default: adapts to their cost.",
        example="--chunk 50",
        check=_whole(1, LARGEST_CHUNK),
    ),
    "timeout": Flag(
        name="--timeout",
        value="S",
        help="Seconds that one item may run. Default: no limit.",
        example="--timeout 30",
        check=_seconds,
    ),
    "retries": Flag(
        name="--retries",
        value="K",
        help="Further tries of an item that failed. Default: 0.",
        example="--retries 2",
        check=_whole(0, 1000),
    ),
    "errors": Flag(
        name="--errors",
        value="HOW",
        help="At a failure, raise (the default), or continue: a map holds a Failure there, and a loop leaves it out.",
        example="--errors continue",
        check=_policy,
    ),
    "seed": Flag(
        name="--seed",
        value="N",
        help="Seed of the items' random numbers. Default: from the kernel's generators.",
        example="--seed 7",
        check=_whole(0),
    ),
    "private": Flag(
        name="--private",
        value="NAME",
        help="Give each worker its own scratch copy of this variable; changes to it raise no warning.",
        example="--private model",
        check=_names,
    ),
    "pool": Flag(
        name="--pool",
        value="NAME",
        help="Run on this pm.Pool or Dask Client, not on the default pool.",
        example="--pool client",
        check=lambda _, pool: pool,
    ),
    "progress": Flag(name="--quiet", value=None, help="Show no progress.", example="--quiet"),
    "serial": Flag(name="--serial", value=None, help="Run in the kernel, one item at a time.", example="--serial"),
    "io": Flag(
        name="--io",
        value="N",
        help="For items that wait: run N at a time in threads of the kernel or, if they await, on its event loop.",
        example="--io 32",
        check=_whole(1, MOST_IN_FLIGHT),
    ),
    "rate": Flag(
        name="--rate",
        value="R",
        help="Start items evenly, and no faster than this: 10/s, 600/min or 1000/h. Retries count too.",
        example="--rate 10/s",
        check=_rate,
    ),
    "keep": Flag(
        name="--keep",
        value="DIR",
        help="Write finished items to this folder, and do not run again those that it has.",
        example="--keep results",
        check=_folder,
    ),
    "reuse": Flag(
        name="--reuse",
        value=None,
        help="Use what is kept for the same items, although the code or the shared values have changed.",
        example="--keep results --reuse",
    ),
}

LOOP_FLAGS = {
    "ordered": Flag(
        name="--ordered",
        value="NAME",
        help="Run the statements that use this variable in the kernel, in order.",
        example="--ordered tally",
        check=_names,
    ),
    "allow_break": Flag(
        name="--allow-break",
        value=None,
        help="Let later iterations write files, send requests or read on, before a `break` is known.",
        example="--allow-break",
    ),
    "explain": Flag(
        name="--explain", value=None, help="Run nothing; show where each line would run, and why.", example="--explain"
    ),
    "background": Flag(
        name="--background",
        value=None,
        help="Return at once, and run the cell in another process. Later cells wait only for what they need of it.",
        example="--background",
    ),
    "ranks": Flag(
        name="--ranks",
        value="N",
        help="Run the whole cell in each of N workers, which form a torch.distributed group. all is one for each GPU.",
        example="--ranks 2",
        check=check_ranks,
    ),
    "resume": Flag(
        name="--resume",
        value=None,
        help="Go on with the stopped loop that this cell has, with this cell's body. Statements above it are skipped.",
        example="--resume",
    ),
}


@dataclass(frozen=True)
class Options:
    """How a job is to run. Each field has its flag, its check and its help in `FLAGS`."""

    workers: int | None = None
    threads: int | None = None
    gpus: str | tuple[int, ...] | None = None
    chunk: int | None = None
    timeout: float | None = None
    retries: int = 0
    errors: str = "raise"
    seed: int | None = None
    private: tuple[str, ...] = ()
    pool: Any = None
    progress: bool = True
    serial: bool = False
    io: int | None = None
    rate: float | None = None  # items a second
    keep: str | None = None
    reuse: bool = False

    def checked(self, prefix: str = "") -> "Options":
        """Return these options, or raise `ValueError` if they conflict. The message puts `prefix` before each name."""
        for keyword, why in _NOT_WITH_IO.items() if self.io else ():
            if getattr(self, keyword) is not None and getattr(self, keyword) != ():
                raise ValueError(f"{prefix}io cannot go with {prefix}{keyword}: {why}.")
        if self.reuse and self.keep is None:
            raise ValueError(f"{prefix}reuse needs {prefix}keep, which names the folder.")
        return self

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        """Check keyword arguments. A mistake is a `TypeError` or `ValueError` that names the keyword."""
        return cls._each_checked(given).checked()

    @classmethod
    def _each_checked(cls, given: Mapping[str, Any]) -> "Options":
        """Build options from keyword arguments, validating each one but not their combination."""
        if unknown := given.keys() - FLAGS.keys():
            keyword = min(unknown)
            raise TypeError(f"unknown option {keyword!r}.{suggest(keyword, list(FLAGS))}")
        return cls(**{key: FLAGS[key].check(key, value) for key, value in given.items() if value is not None})

    @property
    def kernel_may_run(self) -> bool:
        """Whether the kernel may run the items itself. False if an option needs workers."""
        return self.timeout is None and self.pool is None and self.gpus is None and not self.private

    def updated(self, given: Mapping[str, Any]) -> "Options":
        """Return a copy with the given options replaced. A value of None restores the default.

        `Job.resume(workers=2)` uses this to keep the job's other options.
        """
        new = self._each_checked(given)
        keywords = [*given, *(("workers", "gpus") if new.pool is not None else ())]  # a pool sets these itself
        return dataclasses.replace(self, **{key: getattr(new, key) for key in keywords}).checked()


@dataclass(frozen=True)
class LoopOptions:
    """The options of a cell: those of its jobs, and those that only loops have, from `LOOP_FLAGS`."""

    job: Options = dataclasses.field(default_factory=Options)
    ordered: tuple[str, ...] = ()
    allow_break: bool = False
    explain: bool = False
    resume: bool = False
    background: bool = False
    ranks: int | str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "LoopOptions":
        """Check the keyword arguments of `pm.parallel`."""
        own = {key: LOOP_FLAGS[key].check(key, given[key]) for key in ("ordered", "allow_break") if key in given}
        options = cls(Options.parse({key: value for key, value in given.items() if key not in own}), **own)
        if both := set(options.ordered) & set(options.job.private):
            raise ValueError(f"{min(both)} cannot be both ordered and private")
        return options


def suggest(word: str, known: list[str]) -> str:
    """Return a sentence that suggests the known word closest to `word`, or else lists them all."""
    close = difflib.get_close_matches(word.lower(), known, 1)
    return f" Did you mean {close[0]}?" if close else f" Choose from {', '.join(known)}."


def flags_as_keywords(advice: str) -> str:
    """Respell a message's flags for a function that takes keywords: `--seed N` becomes `seed=N`."""
    advice = re.sub(r"--(serial|allow-break)\b", lambda flag: f"{flag[1].replace('-', '_')}=True", advice)
    advice = re.sub(r"--(ordered|private) (\w+)", r"\1='\2'", advice)
    return re.sub(r"--(seed|io|timeout) (N|S|\d+)", r"\1=\2", advice)
