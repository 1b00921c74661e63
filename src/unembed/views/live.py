"""Generation in a terminal: the text as it comes, over a panel of what else it might have been."""

import time

from unembed.decoding.distribution import Candidate
from unembed.decoding.events import Generation, Step
from unembed.views.escape import visible
from unembed.views.lines import Flow, Line, bar, bits, clip, crop, facts, heading, legend, length, percent, tint
from unembed.views.screen import Screen

FRAME_SECONDS = 1 / 20
PANEL_WIDTH = 76
_ENDINGS = {"eos": "the model ended it", "stop": "stopped", "length": "token limit", "context": "context full"}


def _candidate(found: Candidate, step: Step, width: int) -> Line:
    drawn, cut_by = found.id == step.token.id, step.drawn_from.cut_by(found.id)
    name_width = min(18, max(4, width // 4))
    name = clip(visible(found.token), name_width)
    style, note = "dim" if cut_by else "bold" * drawn, f"✕ {cut_by}" if cut_by else "drawn" * drawn
    meter = bar(found.prob, max(1, width - name_width - 23)).rstrip()
    return [
        ("▸ " if drawn else "  ", "bold"),
        (name, style),
        (" " * (name_width - length([(name, "")])) + f"{percent(found.prob):>7} ", style),
        (meter, "dim" if cut_by else tint(found.prob)),
        (f" {note}", style),
    ]


class LiveView:
    def __init__(self, screen: Screen, prompt: str) -> None:
        self._screen, self._flow = screen, Flow(screen.size[0])
        self._flow.add(prompt, "dim")
        self._step: Step | None = None
        self._count, self._due = 0, 0.0
        screen.redraw(self._settled(), [self._flow.row])

    def _settled(self) -> list[Line]:
        rows, self._flow.done = self._flow.done, []
        return rows

    def _panel(self, hint: str) -> list[Line]:
        columns, rows = self._screen.size
        width, self._flow.width = min(columns, PANEL_WIDTH), columns
        if (step := self._step) is None:
            return []
        speed = [f"{step.tokens_per_second:,.0f} tok/s"] if step.tokens_per_second else []
        footer = facts(width, f"entropy {bits(step.token.entropy)}", *speed)
        if self._screen.has_colour and length(footer[-1]) + length(legend()) < width:
            footer[-1] += [(" " * (width - length(footer[-1]) - length(legend())), ""), *legend()]
        footer += facts(width, *hint.split(" · ")) if hint else []
        # What is redrawn must fit on the screen, or it would pile up in the scrollback.
        room = rows - len(footer) - 4
        if room < 1:
            return []
        shown = step.token.top_logprobs[:room]
        if all(found.id != step.token.id for found in shown):
            shown = [*shown[:-1], step.token]
        title = heading(f"token {self._count}", width)
        return [[], title, *(crop(_candidate(found, step, width), width) for found in shown), *footer]

    def add(self, step: Step) -> None:
        self._step, self._count = step, self._count + 1
        self._flow.add(step.text, tint(step.token.prob))
        if time.monotonic() >= self._due:
            self.draw()

    def draw(self, hint: str = "") -> None:
        self._screen.redraw(self._settled(), [self._flow.row, *self._panel(hint)])
        self._due = time.monotonic() + FRAME_SECONDS

    def redraw_below(self) -> None:
        """Something else has written to the terminal, so the next frame must not erase upwards."""
        self._screen = Screen(self._screen.stream)

    def close(self, result: Generation | None) -> None:
        """Leave the last frame in place, with the cursor under it."""
        hint = f"{_ENDINGS[result.finish_reason]} · seed {result.seed}" if result else ""
        self._screen.redraw([*self._settled(), self._flow.row, *self._panel(hint)], [])
