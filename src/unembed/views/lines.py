"""Text layout. A view is a list of lines of styled spans, which a terminal can then show.

Rich measures and colours the text but doesn't lay it out. Its table takes 2.8 ms for five rows where this takes
0.06 ms, and 1.9 s for 5,000 rows where this takes 0.07 s. Nor can it wrap text as that arrives.
"""

import math
import re
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, chop_cells, set_cell_size

from unembed.views.colours import ACCENT, NEGATIVE
from unembed.views.escape import escape_controls, visible

type Span = tuple[str, str]  # text and a Rich style
type Line = list[Span]
type Cell = str | Span | Line

MAX_WIDTH = 100  # of headings and prose; tables may use a wider screen
FINISH_REASONS = {
    "eos": "the model ended it",
    "stop": "stopped",
    "length": "token limit",
    "context": "context full",
    "tool_calls": "the model called a tool",
}
_PIECES = re.compile(r"\n|[ \t]|[^ \t\n]+")


def percent(prob: float) -> str:
    if prob >= 0.00995 or prob == 0:
        return f"{prob:.1%}"
    if prob >= 0.000995:
        return f"{prob:.2%}"
    return f"{prob:.3%}" if prob >= 0.00001 else f"{prob * 100:.0e}%".replace("e-0", "e-")


def bits(nats: float) -> str:
    return f"{abs(nats) / math.log(2):.2f} bits"


def bar(share: float, width: int) -> str:
    full, eighths = divmod(round(min(share, 1.0) * width * 8), 8)
    if share > 0 and not full:
        eighths = max(1, eighths)  # so that anything above zero shows
    return ("█" * full + " ▏▎▍▌▋▊▉"[eighths].strip()).ljust(width)


def clip(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 1) + "…"


def clip_start(text: str, width: int) -> str:
    return clip(text[::-1], width)[::-1]


def short_token(token: str, width: int = 16) -> str:
    return clip(visible(token), width)


def length(line: Line) -> int:
    """Count a line's terminal cells."""
    return sum(cell_len(text) for text, _ in line)


def crop(line: Line, width: int) -> Line:
    cropped = []
    for text, style in line:
        if width > 0:
            cropped.append((clip(text, width), style))
        width -= cell_len(text)
    return cropped


def stacked(sections: Iterable[list[Line]]) -> list[Line]:
    """Join sections with a blank line between them."""
    return [line for section in sections for line in [[], *section]][1:]


def heading(title: str, width: int) -> Line:
    width = min(width, MAX_WIDTH)
    return crop([("── ", "dim"), (title, "bold"), (" " + "─" * (width - cell_len(title) - 4), "dim")], width)


def _as_line(cell: Cell) -> Line:
    if isinstance(cell, str):
        return [(cell, "")]
    return [cell] if isinstance(cell, tuple) else cell


class Column:
    """A column of a table. If the table is too wide, the highest `drop` is left out first, and 0 never is."""

    def __init__(self, title: str, cells: Iterable[Cell], align: str = ">", drop: int = 0) -> None:
        self.cells = [[(title, "dim")], *map(_as_line, cells)]
        self.align = align
        self.drop = drop


def _aligned(columns: list[Column]) -> list[Line]:
    lines: list[Line] = [[] for _ in columns[0].cells]
    ends = [0] * len(lines)  # padding is written only before text, so that no line ends in spaces
    left = 0
    for column in columns:
        sizes = list(map(length, column.cells))
        width = max(sizes)
        for row, (line, cell, size) in enumerate(zip(lines, column.cells, sizes, strict=True)):
            if size:
                start = left + width - size if column.align == ">" else left
                line += [(" " * (start - ends[row]), ""), *cell]
                ends[row] = start + size
        left += width + 2 if width else 0
    return lines


def table(columns: list[Column], width: int) -> list[Line]:
    while True:
        lines = _aligned(columns)
        least_needed = max(columns, key=lambda column: column.drop)
        if not least_needed.drop or max(map(length, lines)) <= width:
            return lines
        columns = [column for column in columns if column is not least_needed]


def bar_column(shares: Iterable[float], size: int, drop: int = 0) -> Column:
    return Column("", [(bar(share, size), ACCENT) for share in shares], "<", drop)


def signed_columns(title: str, values: Sequence[float], largest: float, size: int) -> list[Column]:
    """Show signed values as numbers, and as bars on either side of an axis. `largest` gets a bar of `size` cells."""
    bars: list[Line] = []
    for value in values:
        meter = "█" * round(abs(value / (largest or 1.0)) * size)
        left, right = (meter, "") if value < 0 else ("", meter)
        bars.append([(left.rjust(size), NEGATIVE), ("│", "dim"), (right, ACCENT)])
    return [Column(title, [f"{value:+.2f}" for value in values]), Column("", bars, "<", drop=1)]


class Flow:
    """Wraps text at spaces as it arrives. `done` collects the rows that can no longer change."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.done: list[Line] = []
        self.row: Line = []
        self._used = 0  # the cells that the row takes
        self._break = 0  # the index of the span after the row's last space

    def _end_row(self, keep: int) -> None:
        self.done.append(self.row[:keep])
        self.row = self.row[keep:]
        self._break = 0
        self._used = length(self.row)

    def add(self, text: str, style: str = "") -> None:
        for piece in _PIECES.findall(escape_controls(text)):
            piece = " " * (4 - self._used % 4) if piece == "\t" else piece
            size = cell_len(piece)
            blank = piece[0] == " "
            if piece == "\n" or (blank and self._used + size > self.width):
                self._end_row(len(self.row))
                continue
            if self._used + size > self.width and self._break:
                self._end_row(self._break)
            for part in [piece] if size <= self.width else chop_cells(piece, self.width):
                if self._used + cell_len(part) > self.width:
                    self._end_row(len(self.row))
                self.row.append((part, style))
                self._used += cell_len(part)
            self._break = len(self.row) if blank else self._break


def paragraph(width: int, *spans: str | Span) -> list[Line]:
    flow = Flow(width)
    for span in spans:
        flow.add(*_as_line(span)[0])
    return [*flow.done, flow.row]


def section(title: str, width: int, *intro: str | Span) -> list[Line]:
    """Start a section with its heading and a paragraph."""
    return [heading(title, width), *paragraph(min(width, MAX_WIDTH), *intro)]


def facts(width: int, *items: str, style: str = "dim") -> list[Line]:
    """Join short statements with dots, and wrap between statements where possible."""
    rows = [items[0]]
    for item in items[1:]:
        rows[-1:] = [f"{rows[-1]} · {item}"] if cell_len(rows[-1] + item) + 3 <= width else [rows[-1], item]
    return paragraph(width, ("\n".join(rows), style))
