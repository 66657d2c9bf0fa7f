"""Collects a background cell's output as one display, which can be replaced whichever cell is running."""

import html
import logging
import re
import sys
import warnings
from dataclasses import dataclass, field
from typing import Any

from parallel_magics.jobs.reporting.output import LIMIT
from parallel_magics.worker.messages import OutputEvent
from parallel_magics.worker.output.capture import handlers_left

_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_OVERWRITTEN = re.compile(r"[^\r\n]*\r(?=[^\r\n])")
_MOST_BLOCKS = 2000
_PLAIN = "margin:0;white-space:pre-wrap"
_STYLES = {"stdout": _PLAIN, "stderr": f"{_PLAIN};background:rgba(255,0,0,.1)"}


@dataclass
class _OutputBlock:
    """Text from one stream, or one display."""

    kind: str
    text: str = ""
    data: dict[str, Any] = field(default_factory=dict)
    display_id: str | None = None

    def as_html(self) -> str:
        data = self.data
        if markup := data.get("text/html") or data.get("image/svg+xml"):
            return f"<div>{markup}</div>"
        if kind := next((each for each in ("image/png", "image/jpeg") if isinstance(data.get(each), str)), None):
            return f'<div><img src="data:{kind};base64,{html.escape(data[kind])}"></div>'
        style = _STYLES.get(self.kind, _PLAIN)
        return f'<pre class="tex2jax_ignore mathjax_ignore" style="{style}">{html.escape(self.text)}</pre>'


class Transcript:
    """What the cell has printed, warned, logged and displayed, in order."""

    def __init__(self) -> None:
        self._blocks: list[_OutputBlock] = []
        self._clears_next = self._is_cut = False
        self.has_changed = False

    def add(self, events: list[OutputEvent]) -> None:
        """Add the prints, warnings, log records, displays and `clear_output` calls that the process has sent."""
        for _, _, kind, content in events:
            if kind in _STYLES:
                self.write(kind, content)
            elif kind == "warning":
                text, lineage, filename, line = content
                category = type(lineage[0][1], (Warning,), {})
                self.write("stderr", warnings.formatwarning(text, category, filename, line))
            elif kind == "log":
                self._log(*content)
            elif kind == "display":
                self._display(content[0], content[2].get("transient", {}).get("display_id"), content[2].get("update"))
            elif kind == "clear":
                self._clears_next = True
                if not content:
                    self._begin()

    def _begin(self) -> None:
        """Mark the output as changed, and carry out any pending `clear_output`. Call this before adding to it."""
        if self._clears_next:
            self._blocks, self._clears_next, self._is_cut = [], False, False
        self.has_changed = True

    def write(self, stream: str, text: str) -> None:
        """Add printed text, without colour codes or what a carriage return has overwritten."""
        self._begin()
        if not self._blocks or self._blocks[-1].kind != stream:
            self._blocks.append(_OutputBlock(stream))
        done, newline, last = self._blocks[-1].text.rpartition("\n")
        self._blocks[-1].text = done + newline + _OVERWRITTEN.sub("", last + _COLOURS.sub("", text))

    def _display(self, data: dict[str, Any], display_id: str | None, is_update: bool) -> None:
        """Add a display, or with `is_update` replace those that have its id."""
        block = _OutputBlock("display", f"{data.get('text/plain', '')}\n", data, display_id)
        if is_update:
            self.has_changed = True
            self._blocks = [block if each.display_id == display_id else each for each in self._blocks]
        else:
            self._begin()
            self._blocks.append(block)

    def _log(self, name: str, fields: dict[str, Any]) -> None:
        """Pass a log record to the notebook's handlers. What they would print goes into this transcript instead."""
        record = logging.makeLogRecord(fields)
        for handler in handlers_left(name, fields):
            stream = getattr(handler, "stream", None)
            if record.levelno < handler.level:
                continue
            if stream is not sys.stdout and stream is not sys.stderr:
                handler.handle(record)
            elif handler.filter(record):
                self.write("stdout" if stream is sys.stdout else "stderr", f"{handler.format(record)}\n")

    def _cut(self) -> None:
        """Drop the oldest output beyond what a front end can handle."""
        room, kept = LIMIT, list[_OutputBlock]()
        for block in reversed(self._blocks[-_MOST_BLOCKS:]):
            if room > 0:
                self._is_cut |= len(block.text) > room
                block.text = block.text[-room:]
                room -= len(block.text)
                kept.append(block)
        self._is_cut |= len(kept) < len(self._blocks)
        self._blocks = kept[::-1]

    def bundle(self, last_line: str) -> dict[str, str]:
        """Return the whole output by MIME type, as HTML and as text, followed by `last_line`, the cell's status."""
        self._cut()
        self.has_changed = False
        blocks = [_OutputBlock("stderr", "Earlier output was cut.\n")] * self._is_cut + self._blocks
        markup = "".join(each.as_html() for each in blocks) + f"<div><small>{html.escape(last_line)}</small></div>"
        text = "".join(each.text for each in blocks)
        return {"text/html": markup, "text/plain": f"{text.removesuffix(chr(10))}\n{last_line}".lstrip("\n")}

    def tail(self) -> str:
        """Return the last few printed lines, for the sidebar."""
        text = "".join(each.text[-400:] for each in self._blocks[-5:] if each.kind in _STYLES)
        return "\n".join(line[:120] for line in text.strip().splitlines()[-3:])
