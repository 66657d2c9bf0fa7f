"""Writes the parts of docs/reference.md that come from the docstrings and the table of options."""

import inspect
import re
import textwrap
from pathlib import Path

import parallel_magics as pm
from parallel_magics.jobs.job import Job
from parallel_magics.notebook.magics import ParallelMagics
from parallel_magics.options import FLAGS, LOOP_FLAGS

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"


def bare_signature(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([each for each in parameters if each.name != "self"]))


def entry(title, thing):
    """A paragraph that is indented, or begins with a magic, is code."""
    paragraphs = []
    for text in inspect.getdoc(thing).partition("\nOptions\n---")[0].strip().split("\n\n"):
        is_code = text.startswith((" ", "%")) or " = %" in text
        paragraphs.append(f"```py\n{textwrap.dedent(text)}\n```" if is_code else re.sub(r"::$", ":", text))
    return "\n\n".join([f"### `{title}`", *paragraphs])


def is_error(name):
    return isinstance(thing := getattr(pm, name), type) and issubclass(thing, Exception)


def magics():
    for name in ParallelMagics.magics["line"]:
        yield entry(f"{'%' * (name in ParallelMagics.magics['cell'])}%{name}", getattr(ParallelMagics, name))


def options():
    rows = ["| Magic | Keyword | Meaning |", "|---|---|---|"]
    for keyword, flag in (FLAGS | LOOP_FLAGS).items():
        spelt = keyword if flag.value else f"{keyword}={keyword != 'progress'}"
        magic = f"{flag.name} {flag.value or ''}".strip()
        rows.append(f"| `{magic}` | {f'`{spelt}`' if keyword in FLAGS else ''} | {flag.help} |")
    yield "\n".join(rows)


def functions():
    for name in sorted((name for name in pm.__all__ if not is_error(name)), key=str.swapcase):
        yield entry(f"pm.{name}{bare_signature(getattr(pm, name))}", getattr(pm, name))


def job():
    for name in sorted([*Job.__dir__(None), "peek"]):
        member = getattr(Job, name)
        yield entry(f"job.{name}{bare_signature(member) if callable(member) else ''}", member)


def errors():
    classes = [getattr(pm, name) for name in filter(is_error, pm.__all__)]
    for cls in sorted(classes, key=lambda cls: (issubclass(cls, Warning), len(cls.__mro__))):
        yield entry(f"pm.{cls.__name__}", cls)


def page():
    parts = {each.__name__: "\n\n".join(each()) for each in (magics, options, functions, job, errors)}
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.S)
    return marked.sub(lambda found: f"{found[1]}\n{parts[found[2]]}\n\n{found[3]}", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
