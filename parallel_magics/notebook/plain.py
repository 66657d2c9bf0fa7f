"""The monitor's HTML as text, for a terminal and for whatever shows a notebook without HTML."""

from html.parser import HTMLParser


class _TextExtractor(HTMLParser):
    """Gathers a line for each block, and lines up the cells of a table."""

    def __init__(self) -> None:
        super().__init__()
        self.lines = [""]
        self._rows: list[list[str]] = []

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag == "tr":
            self._rows.append([])
        elif tag in ("th", "td"):
            self._rows[-1].append("")
        elif tag == "code":
            self.handle_data("`")
        elif tag == "div":
            self.lines.append("")

    def handle_endtag(self, tag: str) -> None:
        if tag == "code":
            self.handle_data("`")
        if tag == "table":
            rows, self._rows = [[cell.strip() for cell in row] for row in self._rows], []
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            self.lines += ["  ".join(map(str.ljust, row, widths)) for row in rows]
        if tag in ("table", "div"):
            self.lines.append("")

    def handle_data(self, data: str) -> None:
        (self._rows[-1] if self._rows else self.lines)[-1] += "".join(c if c.isprintable() else " " for c in data)


def as_text(markup: str) -> str:
    parser = _TextExtractor()
    parser.feed(markup)
    return "\n".join(line.rstrip() for line in parser.lines if line.strip())
