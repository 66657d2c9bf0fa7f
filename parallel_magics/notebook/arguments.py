"""Reads a magic's options."""

import argparse
import ast
import difflib
import re
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic_arguments import MagicArgumentParser

from parallel_magics.options import FLAGS, LOOP_FLAGS, Flag, LoopOptions, Options, suggest

PARALLEL_FLAGS = FLAGS | LOOP_FLAGS
COMMAND = re.compile(r"\s*(on|off|report|wait)((?:\s.*)?)", re.IGNORECASE | re.DOTALL)  # a subcommand of `%parallel`
EXPANDED = re.compile(r"\{[^}]*\}|\$\w+")  # what IPython evaluates in the line of a magic
_WITH_RANKS = ("--ranks", "--gpus", "--threads", "--timeout", "--background", "--quiet")  # all that --ranks allows
_OTHER_NAMES = {"workers": ("--workers",)}


def parse(magic: str, line: str, flags: Mapping[str, Flag]) -> dict[str, Any]:
    """Return the given options' values, by keyword. Raise a `UsageError` that names any word that is wrong."""
    parser = MagicArgumentParser(prog=magic, argument_default=argparse.SUPPRESS)
    parser.allow_abbrev = False  # an option added in future could make an abbreviation ambiguous
    for keyword, flag in flags.items():
        action = "append" if flag.repeats else "store" if flag.value else "store_true"
        parser.add_argument(flag.name, *_OTHER_NAMES.get(keyword, ()), dest=keyword, action=action)
    try:
        given, unknown = parser.parse_known_args(_words(line))
        if unknown:
            names = [flag.name for flag in flags.values()]
            spelt = {f"--{keyword}": flag.name for keyword, flag in flags.items() if flag.value}
            word = unknown[0].partition("=")[0]
            close = difflib.get_close_matches(word.lower(), [*names, *spelt], 1, 0.75)
            hint = f" Did you mean {spelt.get(close[0], close[0])}?" if close else suggest("", names)
            raise UsageError(f"{magic} has no option {word}.{hint}")
        return {key: flags[key].check(flags[key].name, _typed(flags[key], value)) for key, value in vars(given).items()}
    except (TypeError, ValueError) as error:
        raise UsageError(f"{magic}: {error}") from None


def _words(line: str) -> list[str]:
    """Split a line into words as a shell would, but keep backslashes."""
    code = takewhile(lambda word: word[0] != "#", _WORD.findall(line))  # inside a word, `#` begins no comment
    lexer = shlex.shlex(" ".join(code), posix=True)
    lexer.commenters = ""
    lexer.whitespace_split, lexer.escape = True, ""  # a backslash is part of a path on Windows
    return list(lexer)


def _typed(flag: Flag, text: Any) -> Any:
    """Convert an option's text to a number, if it is one and the option does not take text."""
    for number in (int, float) if isinstance(text, str) and not flag.is_text else ():
        with suppress(ValueError):
            return number(text)
    return text


def parse_loop_options(magic: str, line: str, variables: Mapping[str, Any]) -> LoopOptions:
    """Parse the options of `%parallel` or `%%parallel`, and reject combinations that conflict."""
    given = parse(magic, line, PARALLEL_FLAGS)
    keywords = set(given)
    if "progress" in given:
        given["progress"] = False
    if "pool" in given:
        if given["pool"] not in variables:
            raise UsageError(f"{magic}: --pool names {given['pool']}, which is not a variable.")
        given["pool"] = variables[given["pool"]]
    options = LoopOptions(Options(**{key: given.pop(key) for key in FLAGS if key in given}), **given)
    try:
        options.job.checked("--")
    except ValueError as error:
        raise UsageError(f"{magic}: {error}") from None
    if both := set(options.ordered) & set(options.job.private):
        raise UsageError(f"{magic}: {min(both)} cannot be both --ordered and --private")
    if options.resume and options.explain:
        raise UsageError(f"{magic}: --resume cannot go with --explain, which runs nothing")
    spelt = [flag.name for keyword, flag in PARALLEL_FLAGS.items() if keyword in keywords]
    if options.background and (flag := next((each for each in spelt if each in ("--explain", "--serial")), None)):
        raise UsageError(
            f"{magic}: --background cannot go with {flag}, which keeps the cell in the kernel. Leave out one of them."
        )
    if options.ranks and (flag := next((each for each in spelt if each not in _WITH_RANKS), None)):
        raise UsageError(f"{magic}: --ranks cannot go with {flag}. Each rank is one worker, and runs the whole cell.")
    return options


_WORD = re.compile(r"""\s*((?:\{[^}]*\}|"[^"]*"|'[^']*'|\S)+)""")


def split_line(line: str) -> tuple[str, str]:
    """Split the line of `%parallel` into its options and the code after them."""
    valued = {flag.name for flag in PARALLEL_FLAGS.values() if flag.value} | {"--workers"}
    end = 0
    while (word := _WORD.match(line, end)) and word[1].startswith("-"):
        value = _WORD.match(line, word.end()) if word[1] in valued else None
        end = (value or word).end()
    return line[:end], line[end:].strip()


def document(flags: Mapping[str, Flag], example: Callable[[Flag], str]) -> str:
    """Return the help text for these options, with an example of each."""
    return "\n".join(f"{flag.name} {flag.value or ''}\n    {flag.help}\n    {example(flag)}" for flag in flags.values())


def magic_call(node: ast.AST | None) -> list[str] | None:
    """Return the name, line and any body of the magic that IPython turned into this expression, or else None.

    The switch and background cells use it to look inside magics such as `%time`, whose code is only a string here.
    """
    match node:
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), "run_line_magic" | "run_cell_magic"), given):
            texts = [each.value for each in given if isinstance(each, ast.Constant) and isinstance(each.value, str)]
            return texts if len(texts) == len(given) > 1 else None
    return None
