"""Writes lines to a terminal, with colour and a width, or to a pipe, with neither."""

import os
from collections.abc import Iterable
from itertools import groupby
from typing import TextIO

from unembed.systems import system
from unembed.views.colours import Legend
from unembed.views.lines import Line, length, paragraph

_PIPE_SIZE = 100_000


class Screen:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.is_terminal = system.is_terminal(stream)
        self.can_redraw = self.is_terminal and os.environ.get("TERM") != "dumb" and system.allow_escapes(stream)
        self.has_colour = self.can_redraw and not os.environ.get("NO_COLOR")
        self._codes: dict[str, list[str]] = {}
        self._drawn: list[int] = []  # the lengths of the lines that the next redraw replaces

    @property
    def size(self) -> tuple[int, int]:
        """The size is (columns, rows). The last column stays empty, since terminals differ over what follows it."""
        if not self.is_terminal:
            return _PIPE_SIZE, _PIPE_SIZE
        columns, rows = os.get_terminal_size(self.stream.fileno())
        return max(8, (columns or 80) - 1), rows or 24

    def styled(self, text: str, style: str) -> str:
        if not self.can_redraw:
            return text
        if style not in self._codes:
            from rich.color import ColorSystem
            from rich.style import Style

            parsed = Style.parse(style or "none")
            parsed = parsed if self.has_colour else parsed.without_color
            self._codes[style] = parsed.render("|", color_system=ColorSystem.EIGHT_BIT).split("|")
        return text.join(self._codes[style])

    def render(self, line: Line) -> str:
        if not self.can_redraw:
            return "".join(text for text, _ in line).rstrip(" ")
        runs = groupby(line, key=lambda span: span[1])
        return "".join(self.styled("".join(text for text, _ in spans), style) for style, spans in runs)

    def show(self, lines: Iterable[Line]) -> None:
        for line in lines:
            if not isinstance(line, Legend):
                self.stream.write(f"{self.render(line)}\n")
            elif self.has_colour:
                self.stream.writelines(f"{self.render(part)}\n" for part in paragraph(self.size[0], *line))
        self.stream.flush()

    def redraw(self, settled: list[Line], changing: list[Line]) -> None:
        """Replace the last `changing` lines. `settled` ones are written once, so they scroll away like any text."""
        columns = self.size[0] + 1  # if the window has shrunk, old lines have wrapped
        up = sum(-(-size // columns) or 1 for size in self._drawn) - 1
        rows = "\x1b[K\n".join(map(self.render, [*settled, *(changing or [[]])]))
        # Some terminals save the screen to the scrollback if it is cleared from its very first cell.
        clear = "\x1b[J" if rows else " \x1b[J\r"
        to_the_top = f"\r\x1b[{up}A" if up > 0 else "\r"
        self._drawn = [length(line) for line in changing]  # before the write, which a Ctrl-C often follows at once
        self.stream.write(to_the_top + rows + clear)
        self.stream.flush()
