"""Generation in a terminal: the text as it comes, over a panel of what else it might have been."""

import math
import time
from collections.abc import Callable

from unembed.decoding.distribution import Distribution
from unembed.decoding.stream import Step
from unembed.results.candidates import Candidate
from unembed.results.generation import Generation
from unembed.views.colours import ACCENT, tint, tint_legend
from unembed.views.escape import visible
from unembed.views.lines import FINISH_REASONS, Flow, Line, bar, bits, clip, crop, facts, heading, length, percent
from unembed.views.screen import Screen
from unembed.views.tokens import sampler_facts

FRAME_SECONDS = 1 / 20
PANEL_WIDTH = 76
_NUMBER_WIDTH = 8  # columns


def _name_width(width: int) -> int:
    return min(18, max(4, width // 4))


def _candidate(candidate: Candidate, step: Step, odds: list[str], width: int) -> Line:
    drawn = candidate.id == step.token.id
    cut_by = step.drawn_from.cut_by(candidate.id)
    style = note = ""
    if cut_by:
        style, note = "dim", f"✕ {cut_by}"
    elif drawn:
        style, note = "bold", "drawn"
    name = clip(visible(candidate.token), _name_width(width))
    numbers = " " * (_name_width(width) - length([(name, "")])) + "".join(odds)
    room = width - _name_width(width) - len("".join(odds)) - 4 - max(12, len(note) + 1)
    meter = bar(candidate.prob, max(1, room)).rstrip()
    return [
        ("▸ " if drawn else "  ", "bold"),
        (name, style),
        (f"{numbers} ", style),
        (meter, "dim" if cut_by else ACCENT),
        (f" {note}", style),
    ]


class LiveView:
    """`before` gives what the model would expect after the tokens written, were there no interventions."""

    def __init__(
        self,
        screen: Screen,
        prompt: str,
        before: Callable[[list[int]], Distribution] | None,
        shows_temperature: bool = False,
    ) -> None:
        self._shows_temperature = shows_temperature  # in a column of its own, apart from the filters
        self._screen = screen
        self._before = before
        self._flow = Flow(screen.size[0])
        self._flow.add(prompt, "dim")
        self._step: Step | None = None
        self._written: list[int] = []
        self._is_reshaped = False  # whether the sampler has been seen to change the odds
        self._due = 0.0  # when the next frame is
        screen.redraw(self._settled(), [self._flow.row])

    def _settled(self) -> list[Line]:
        rows = self._flow.done
        self._flow.done = []
        return rows

    def _table(self, step: Step, room: int, width: int) -> list[Line]:
        shown = step.token.top_logprobs[:room]
        if all(each.id != step.token.id for each in shown):
            shown = [*shown[:-1], step.token]
        odds = {"model": [each.prob for each in shown]}
        if self._before:
            before = self._before(self._written[:-1])
            odds = {"before": [math.exp(before.logprob(each.id)) for each in shown], "after": odds["model"]}
        if self._is_reshaped and width >= 48:
            if self._shows_temperature and width >= 64 and step.drawn_from.tempering:
                odds["temp only"] = [step.drawn_from.tempered(each.id) for each in shown]
            odds["sampled"] = [math.exp(step.drawn_from.logprob(each.id)) for each in shown]
        sizes = {title: _NUMBER_WIDTH if len(title) < _NUMBER_WIDTH else len(title) + 2 for title in odds}
        titles = " " * (2 + _name_width(width)) + "".join(title.rjust(size) for title, size in sizes.items())
        columns = [[(percent(prob) if prob else "").rjust(sizes[title]) for prob in odds[title]] for title in odds]
        rows = [_candidate(each, step, [column[i] for column in columns], width) for i, each in enumerate(shown)]
        return [crop(line, width) for line in [[(titles, "dim")], *rows]]

    def _panel(self, hint: str) -> list[Line]:
        columns, rows = self._screen.size
        self._flow.width = columns
        width = min(columns, PANEL_WIDTH)
        if (step := self._step) is None:
            return []
        speed = [f"{step.tokens_per_second:,.0f} tok/s"] if step.tokens_per_second else []
        footer = facts(width, f"model entropy {bits(step.token.entropy)}", *speed)
        legend = tint_legend("")
        if self._screen.has_colour and (gap := width - length(footer[-1]) - length(legend)) > 0:
            footer[-1] += [(" " * gap, ""), *legend]
        footer += sampler_facts(step.drawn_from.steps, width)
        footer += facts(width, *hint.split(" · ")) if hint else []
        # What is redrawn must fit on the screen, or it would pile up in the scrollback.
        room = rows - len(footer) - 5
        if room < 1:
            return []
        return [[], heading(f"token {len(self._written)}", width), *self._table(step, room, width), *footer]

    def add(self, step: Step) -> None:
        self._step = step
        self._written.append(step.token.id)
        self._is_reshaped |= abs(step.token.sample_logprob - step.token.logprob) > 1e-3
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
        hint = ""
        if result:
            hint = " · ".join(
                [FINISH_REASONS[result.finish_reason], f"seed {result.seed}", *(result.interventions or [])]
            )
        self._screen.redraw([*self._settled(), self._flow.row, *self._panel(hint)], [])

    def close_briefly(self) -> None:
        """Leave only the text, and a blank line."""
        self._screen.redraw([*self._settled(), self._flow.row, []], [])
