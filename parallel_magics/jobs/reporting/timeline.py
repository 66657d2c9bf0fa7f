"""Records which worker ran which items and when, and draws that as a chart."""

import html
import time
from typing import Any, NamedTuple

from parallel_magics.telemetry.text import cut

_MOST_SPANS = 4000
_COLOURS = {"finished": "#1976d2", "stopped": "#9e9e9e", "failed": "#d32f2f"}


class Span(NamedTuple):
    """One bar of the timeline: successive items that one worker ran."""

    worker: int
    began: float
    ended: float
    first: int
    items: int
    text: str  # a short description of the first item
    outcome: str  # finished, stopped or failed


def _as_text(text: str) -> str:
    """Escape text for plotly, which would interpret HTML tags, and LaTeX between dollar signs."""
    return html.escape(cut(text), quote=False).replace("$", "&#36;")


class Timeline:
    """Collects a job's spans, in bounded memory, and draws them."""

    def __init__(self) -> None:
        self._origin = time.perf_counter()
        self._spans: list[Span] = []

    def add(self, span: Span) -> None:
        self._spans.append(span)
        if len(self._spans) > _MOST_SPANS:
            self._coarsen()

    def _coarsen(self) -> None:
        """Merge each worker's shortest pairs of neighbouring spans, so that memory use stays bounded."""
        spans = sorted(self._spans, key=lambda span: (span.worker, span.began))
        pairs = list(zip(spans[::2], spans[1::2], strict=False))
        longest = sorted(second.ended - first.began for first, second in pairs)[len(pairs) * 3 // 4]
        self._spans = spans[2 * len(pairs) :]
        for first, second in pairs:
            if first.worker == second.worker and second.ended - first.began <= longest:
                items, outcome = (
                    first.items + second.items,
                    max(first.outcome, second.outcome, key=list(_COLOURS).index),
                )
                self._spans.append(first._replace(ended=second.ended, items=items, outcome=outcome))
            else:
                self._spans += first, second

    def figure(self, label: str) -> Any:
        """Return a plotly chart with a row for each worker, and a bar for each span."""
        from plotly import graph_objects

        figure, rows = graph_objects.Figure(), sorted({span.worker for span in self._spans})
        for name, colour in _COLOURS.items():
            spans = [span for span in self._spans if span.outcome == name]
            if spans:
                figure.add_bar(
                    name=name,
                    orientation="h",
                    y=[f"worker {span.worker}" for span in spans],
                    base=[span.began - self._origin for span in spans],
                    x=[span.ended - span.began for span in spans],
                    hovertext=list(map(_hover, spans)),
                    hoverinfo="text",
                    marker={
                        "color": colour,
                        "line": {"color": colour if name == "failed" else "white", "width": 0.5 * (len(spans) < 400)},
                    },
                )
        return figure.update_layout(
            title=_as_text(label),
            template="simple_white",
            barmode="overlay",
            height=min(900, 170 + 34 * len(rows)),
            margin={"t": 50, "b": 50},
            xaxis={"title": "seconds", "rangemode": "tozero"},
            yaxis={"categoryorder": "array", "categoryarray": [f"worker {row}" for row in reversed(rows)]},
        )


def _hover(span: Span) -> str:
    """Return the tooltip of a span's bar."""
    which = f"item {span.first}" if span.items == 1 else f"{span.items:,} items from item {span.first}"
    return f"{which}: {_as_text(span.text)}<br>{span.ended - span.began:.3g} s"
