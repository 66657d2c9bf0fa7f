"""The report that `pm.diagnose` returns, with its text, HTML and chart."""

import sys
import textwrap
from dataclasses import dataclass, field
from html import escape
from typing import Any, NamedTuple

from parallel_magics.errors import brief
from parallel_magics.jobs.reporting.output import shell
from parallel_magics.loaders.diagnosis.comparison import Differences
from parallel_magics.loaders.leaves import Fingerprint
from parallel_magics.telemetry.text import rate

NONE, STOCK, OURS = "no workers", "stock", "pm.loader"  # the kinds of loader; "stock" has torch's own workers
_CLOSE = 0.95  # fewer workers are preferred if they reach this share of the best
_MOST_STEPS = 8
_COLOURS = {NONE: "#757575", STOCK: "#e08a00", OURS: "#1976d2"}


class Trial(NamedTuple):
    """The measured speed of one kind of loader with one number of workers."""

    kind: str
    workers: int
    samples_per_s: float
    first_batch_seconds: float


def setting(kind: str, workers: int) -> str:
    """Return the phrase that opens a sentence about one setting, such as "With 2 workers, stock"."""
    plural = f"{workers} worker{'s' * (workers != 1)}"
    return {NONE: "With no workers", STOCK: f"With {plural}, stock", OURS: f"With {plural} of pm.loader"}[kind]


def _time(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{rate(1e3 * seconds)} ms" if seconds >= 1e-3 else f"{1e6 * seconds:.0f} µs"


@dataclass(repr=False)
class Diagnosis:
    """What `pm.diagnose` has found. `trials`, `best`, `plot()` and its text are public."""

    name: str
    dataset: str
    is_iterable: bool
    is_fastai: bool
    seconds: float = 20  # the time that `pm.diagnose` was given
    current: tuple[str, int] = (NONE, 0)  # the kind and worker count that the user's loader has now
    trials: list[Trial] = field(default_factory=list)
    # By kind of loader: the worker count, the cause, and whether it was a timeout.
    failed: dict[str, tuple[int, str, bool]] = field(default_factory=dict)
    steps: dict[str, float] = field(default_factory=dict)  # each transform's share of a sample's time
    # By kind of loader: the worker count, and how its samples differ, or None if they could not be compared.
    differences: dict[str, tuple[int, Differences | None]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    not_finite: Fingerprint | None = None
    checked: int = 0  # the samples that were searched for NaN and infinity
    checked_all: bool = False
    has_random_parts: bool = False
    cold_start: float | None = None  # the seconds until the first batch when our workers had to start
    cut_short: bool = False  # time ran out before every measurement was made
    depends_on_process: bool = False  # even a single forked worker gives other samples than the helper process
    after_batch: float = 0.0  # seconds per sample in fastai's `after_batch`

    def count_after_batch(self, seconds: float) -> None:
        """Add the cost of fastai's `after_batch`, in seconds per sample, to the measured speeds and shares.

        The kernel runs it, so it overlaps with loading if there are workers, and adds to it otherwise.
        """
        self.after_batch, alone = (
            seconds,
            next((1 / each.samples_per_s for each in self.trials if each.kind == NONE), 0),
        )
        for n, each in enumerate(self.trials):
            own = 1 / each.samples_per_s
            self.trials[n] = each._replace(samples_per_s=1 / (max(own, seconds) if each.workers else own + seconds))
        if self.steps and alone:
            share = seconds / (alone + seconds)
            steps = {name: each * (1 - share) for name, each in self.steps.items()} | {"after_batch": share}
            self.steps = dict(sorted(steps.items(), key=lambda step: -step[1]))

    @property
    def best(self) -> Trial | None:
        """The fastest setting that gave the right samples; of those about as fast, the one with fewest workers."""
        wrong = {kind for kind, (_, found) in self.differences.items() if found and found.any}
        sound = [each for each in self.trials if each.kind not in {*wrong, *self.failed}]
        top = max((each.samples_per_s for each in sound), default=0)
        close = [each for each in sound if each.samples_per_s >= _CLOSE * top]
        return min(close, key=lambda each: (each.workers, each.kind != OURS), default=None)

    def _advice(self) -> list[str]:
        """Return the sentences that recommend a setting."""
        if not (best := self.best):
            return ["No setting worked."]
        wrap = " with pm.loader" if self.current[0] == OURS else f" with pm.loader({self.name})"
        how = f"num_workers={best.workers}" + {OURS: wrap, STOCK: " with the stock loader", NONE: ""}[best.kind]
        now = next((each for each in self.trials if each[:2] == self.current), None)
        gain = f", against {rate(now.samples_per_s)} now" if now and now is not best else ""
        lines = [f"{'Keep' if now is best else 'Use'} {how}: {rate(best.samples_per_s)} samples a second{gain}."]
        if self.after_batch * best.samples_per_s > 0.5:
            lines.append("Most of that time is after_batch, which no worker runs. Make it cheaper, or run it on a GPU.")
        elif best.kind == NONE and not self.failed:
            lines.append("Workers load while the model runs, so they may still gain. %loaders tells during training.")
        return lines

    def _findings(self) -> list[str]:
        """Return the sentences about failures, wrong samples, NaN and other problems."""
        lines, longer = [], f"seconds={max(60, 3 * self.seconds):.0f}"
        for kind, (workers, words, late) in self.failed.items():
            forked = kind == STOCK and NONE not in self.failed
            cure = " A fork may have inherited a locked thread pool." * (forked and sys.platform == "linux")
            cure += f" If it is only slow, pass {longer}."
            lines.append(f"{setting(kind, workers)}, it failed: {words}.{cure * late}")
        for kind, (workers, found) in self.differences.items():
            lines.append(f"{setting(kind, workers)}, {self._compared(kind, found)}")
        if self.has_random_parts and any(found for _, found in self.differences.values()):
            lines.append("Parts of a sample that are random were left out of that comparison, and may be wrong.")
        if bad := self.not_finite:
            where = f"{brief(bad.key)}{' of the stream' * self.is_iterable}"
            lines.append(f"Sample {where} is the first that holds NaN or infinity, in sample{bad.not_finite}.")
        elif self.checked:
            lines.append(
                f"No NaN or infinity in {'all' if self.checked_all else 'the first'} {self.checked:,} samples."
            )
        return [
            *lines,
            *self.problems,
            *[f"Time ran out before everything was tried. Allow more, as with {longer}."] * self.cut_short,
        ]

    def _compared(self, kind: str, found: Differences | None) -> str:
        """Describe one comparison's result, with the likely cause of any wrong samples."""
        basis = "those of one stock worker" if self.depends_on_process else "a run that has no workers"
        if found is None:
            return "samples cannot be compared, since every part of them is random."
        if not found.any and self.has_random_parts:
            return f"samples could be compared only in part. In {found.compared:,}, that part is as in {basis}."
        if not found.any:
            return f"{found.compared:,} samples agree with {basis}."
        counts = {"duplicated": found.duplicated, "missing": found.missing, "different": found.different}
        words = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
        first = "" if found.first_key is None else f" The first is sample {brief(found.first_key)}."
        ours = self.differences.get(OURS, (0, None))[1]
        if self.is_iterable and not found.different:
            cure = f"In {self.dataset}.__iter__, take one share for each worker by get_worker_info()."
        elif self.depends_on_process:
            cure = "A sample depends on the process, as hash() of a string and the order of a set do."
        elif kind == STOCK and not (ours and ours.any):
            cure = "Forked workers share open files and their positions. pm.loader opens them anew."
        else:
            cure = "A sample depends on the worker, or on the samples that were read before it."
        return f"samples are wrong against {basis}: {words}.{first} {cure}"

    def _tables(self) -> list[list[list[str]]]:
        """Return the tables of speeds and of where a sample's time goes, each with its header row first."""
        speeds = [["Loader", "Workers", "Samples a second", "First batch"]]
        for each in sorted(self.trials, key=lambda each: each.workers):
            speeds.append([each.kind, str(each.workers), rate(each.samples_per_s), _time(each.first_batch_seconds)])
        alone = next((each.samples_per_s for each in self.trials if each.kind == NONE), 1)
        steps = [["Where a sample's time goes", "Share", "Time"]]
        for name, share in list(self.steps.items())[:_MOST_STEPS]:
            steps += [[name, f"{share:.0%}", _time(share / alone)]] if share >= 0.005 else []
        return [table for table in (speeds, steps) if len(table) > 1]

    def _notes(self) -> list[str]:
        """Return the footnotes that go below the tables."""
        notes = []
        if self.cold_start and self.cold_start > 1:
            notes.append(f"pm.loader's workers took {_time(self.cold_start)} to start, which is paid once.")
        return notes

    def __repr__(self) -> str:
        parts = ["\n".join(textwrap.fill(line, 110) for line in lines) for lines in (self._advice(), self._findings())]
        for table in self._tables():
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            rows = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in table)
            parts.append("\n".join("  ".join(row) for row in rows))
        return "\n\n".join(filter(None, [*parts, "\n".join(self._notes())]))

    def _html(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            sides = ["left", *["right"] * len(cells)]
            inner = (f'<{tag} style="text-align:{s}">{escape(c)}</{tag}>' for c, s in zip(cells, sides, strict=False))
            return f"<tr>{''.join(inner)}</tr>"

        first, *rest = map(escape, self._advice())
        parts = [f"<p><b>{first}</b> {' '.join(rest)}</p><ul>"]
        parts += [f"<li>{escape(line)}</li>" for line in self._findings()]
        parts.append('</ul><div style="display:flex;flex-wrap:wrap;align-items:start;column-gap:3em">')
        for head, *body in self._tables():
            parts.append(
                f'<table style="margin:0 0 1em">{row(head, "th")}{"".join(row(r, "td") for r in body)}</table>'
            )
        parts.append(f'</div><p style="opacity:.7">{escape(" ".join(self._notes()))}</p>')
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def plot(self) -> Any:
        """A plotly figure of the throughput at each worker count."""
        import plotly.graph_objects as go

        figure = go.Figure()
        for kind, colour in _COLOURS.items():
            own = [each for each in self.trials if each.kind == kind]
            x, y = [each.workers for each in own], [each.samples_per_s for each in own]
            figure.add_bar(x=x, y=y, name=kind, marker_color=colour, offsetgroup=STOCK if kind == NONE else kind)
        counts = sorted({each.workers for each in self.trials})
        figure.update_xaxes(title="num_workers", type="category", categoryorder="array", categoryarray=counts)
        margin = {"l": 60, "r": 10, "t": 10, "b": 40}
        return figure.update_layout(yaxis_title="samples a second", template="none", height=260, margin=margin)

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display({"text/html": self._html(), "text/plain": repr(self)}, raw=True)
        if self.trials and hasattr(shell(), "kernel"):
            display(self.plot())
