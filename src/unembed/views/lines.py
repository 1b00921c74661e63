"""Pictures as lines of styled text.

Rich measures, colours and exports them. They are laid out here, since a Rich table takes longer to draw than a
token takes to compute, and many seconds for a whole vocabulary.
"""

import re
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, chop_cells, set_cell_size

from unembed.views.colours import ACCENT, NEGATIVE
from unembed.views.escape import inert

type Span = tuple[str, str]  # text and a Rich style
type Line = list[Span]
type Cell = str | Span | Line

MAX_WIDTH = 100  # of headings and prose; tables may use a wider screen
FINISH_REASONS = {"eos": "the model ended it", "stop": "stopped", "length": "token limit", "context": "context full"}
_PIECES = re.compile(r"\n|[ \t]|[^ \t\n]+")


def percent(prob: float) -> str:
    if prob >= 0.00995 or prob == 0:
        return f"{prob:.1%}"
    if prob >= 0.000995:
        return f"{prob:.2%}"
    return f"{prob:.3%}" if prob >= 0.00001 else f"{prob * 100:.0e}%".replace("e-0", "e-")


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def bits(nats: float) -> str:
    return f"{abs(nats) / 0.6931471805599453:.2f} bits"


def bar(share: float, width: int) -> str:
    full, eighths = divmod(round(min(share, 1.0) * width * 8), 8)
    if share > 0 and not full:
        eighths = max(1, eighths)  # so that anything at all shows
    return ("█" * full + " ▏▎▍▌▋▊▉"[eighths].strip()).ljust(width)


def signed_bar(share: float, size: int) -> Line:
    """To the left or right of an axis, for a share from -1 to 1."""
    meter = "█" * round(abs(share) * size)
    left, right = (meter, "") if share < 0 else ("", meter)
    return [(left.rjust(size), NEGATIVE), ("│", "dim"), (right, ACCENT)]


def clip(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 1) + "…"


def length(line: Line) -> int:
    return sum(cell_len(text) for text, _ in line)


def crop(line: Line, width: int) -> Line:
    cropped = []
    for text, style in line:
        if width > 0:
            cropped.append((clip(text, width), style))
        width -= cell_len(text)
    return cropped


def stacked(sections: Iterable[list[Line]]) -> list[Line]:
    """With a blank line between each and the next."""
    return [line for section in sections for line in [[], *section]][1:]


def heading(title: str, width: int) -> Line:
    width = min(width, MAX_WIDTH)
    return crop([("── ", "dim"), (title, "bold"), (" " + "─" * (width - cell_len(title) - 4), "dim")], width)


def _as_line(cell: Cell) -> Line:
    if isinstance(cell, str):
        return [(cell, "")]
    return [cell] if isinstance(cell, tuple) else cell


def grid(rows: Iterable[Sequence[Cell]], align: str, gap: int = 2) -> list[Line]:
    """Line cells up in columns. `align` has < or > for each."""
    table = [list(map(_as_line, row)) for row in rows]
    lengths = [[length(cell) for cell in row] for row in table]
    widths = [max(column) for column in zip(*lengths, strict=True)]
    lines = []
    for row, sizes in zip(table, lengths, strict=True):
        line: Line = []
        owed = -gap  # spaces, which are written only if more text follows
        for cell, size, width, side in zip(row, sizes, widths, align, strict=True):
            if width:
                owed += gap
            if side == ">":
                owed += width - size
            if size:
                line += [(" " * owed, ""), *cell]
                owed = 0
            if side == "<":
                owed += width - size
        lines.append(line)
    return lines


class Column:
    """A column of a table. If the table is too wide, the one with the highest `drop` goes first; 0 stays."""

    def __init__(self, title: str, cells: Iterable[Cell], align: str = ">", drop: int = 0) -> None:
        self.cells: list[Cell] = [(title, "dim"), *cells]
        self.align = align
        self.drop = drop


def table(columns: list[Column], width: int) -> list[Line]:
    while True:
        lines = grid(zip(*(column.cells for column in columns), strict=True), "".join(c.align for c in columns))
        least_needed = max(columns, key=lambda column: column.drop)
        if not least_needed.drop or max(map(length, lines)) <= width:
            return lines
        columns = [column for column in columns if column is not least_needed]


class Flow:
    """Wraps text at spaces as it arrives. `done` collects the rows that can no longer change."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.done: list[Line] = []
        self.row: Line = []
        self._used = self._break = 0

    def _end_row(self, keep: int) -> None:
        self.done.append(self.row[:keep])
        self.row = self.row[keep:]
        self._break = 0
        self._used = length(self.row)

    def add(self, text: str, style: str = "") -> None:
        for piece in _PIECES.findall(inert(text)):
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
        flow.add(*((span,) if isinstance(span, str) else span))
    return [*flow.done, flow.row]


def facts(width: int, *items: str, style: str = "dim") -> list[Line]:
    """Short statements with dots between, broken only between statements where that is possible."""
    rows = [items[0]]
    for item in items[1:]:
        rows[-1:] = [f"{rows[-1]} · {item}"] if cell_len(rows[-1] + item) + 3 <= width else [rows[-1], item]
    return paragraph(width, ("\n".join(rows), style))
