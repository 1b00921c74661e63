"""The live view of a generation: the text as it streams, above a panel of the last token's alternatives."""

import math
import time
from collections.abc import Callable

from unembed.decoding.distribution import Distribution
from unembed.decoding.stream import Step
from unembed.results.candidates import Candidate
from unembed.results.generation import Generation
from unembed.views.answers import AnswerLayout
from unembed.views.colours import ACCENT, tint, tint_legend
from unembed.views.lines import (
    FINISH_REASONS,
    Flow,
    Line,
    bar,
    bits,
    crop,
    facts,
    heading,
    length,
    percent,
    short_token,
)
from unembed.views.screen import Screen
from unembed.views.tokens import sampler_facts

FRAME_SECONDS = 1 / 20
PANEL_WIDTH = 76
_NUMBER_WIDTH = 8


def _candidate(candidate: Candidate, step: Step, numbers: str, name_width: int, width: int) -> Line:
    drawn = candidate.id == step.token.id
    cut_by = step.drawn_from.cut_by(candidate.id)
    style = note = ""
    if cut_by:
        style, note = "dim", f"✕ {cut_by}"
    elif drawn:
        style, note = "bold", "drawn"
    name = short_token(candidate.token, name_width)
    padding = " " * (name_width - length([(name, "")]))
    room = width - name_width - len(numbers) - 4 - max(12, len(note) + 1)
    meter = bar(candidate.prob, max(1, room)).rstrip()
    return [
        ("▸ " if drawn else "  ", "bold"),
        (f"{name}{padding}{numbers} ", style),
        (meter, "dim" if cut_by else ACCENT),
        (f" {note}", style),
    ]


class LiveView:
    """Redraws as tokens arrive. Under interventions, `before` maps generated ids to the unmodified distribution."""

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
        self._layout = AnswerLayout()
        self._step: Step | None = None
        self._generated: list[int] = []
        self._shows_sampled = False  # becomes true once the sampler changes a probability
        self._next_frame_time = 0.0
        screen.redraw(self._take_finished_rows(), [self._flow.row])

    def _take_finished_rows(self) -> list[Line]:
        rows, self._flow.done = self._flow.done, []
        return rows

    def _table(self, step: Step, room: int, width: int) -> list[Line]:
        shown = step.token.top_logprobs[:room]
        if all(each.id != step.token.id for each in shown):
            shown = [*shown[:-1], step.token]
        probs = {"model": [each.prob for each in shown]}
        if self._before:
            before = self._before(self._generated[:-1])
            probs = {"before": [math.exp(before.logprob(each.id)) for each in shown], "after": probs["model"]}
        if self._shows_sampled and width >= 48:
            if self._shows_temperature and width >= 64 and step.drawn_from.tempering:
                probs["temp only"] = [step.drawn_from.tempered(each.id) for each in shown]
            probs["sampled"] = [math.exp(step.drawn_from.logprob(each.id)) for each in shown]
        sizes = {title: _NUMBER_WIDTH if len(title) < _NUMBER_WIDTH else len(title) + 2 for title in probs}
        name_width = min(18, max(4, width // 4))
        titles = " " * (2 + name_width) + "".join(title.rjust(size) for title, size in sizes.items())
        columns = [[(percent(prob) if prob else "").rjust(sizes[title]) for prob in probs[title]] for title in probs]
        numbers = map("".join, zip(*columns, strict=True))
        rows = [_candidate(each, step, row, name_width, width) for each, row in zip(shown, numbers, strict=True)]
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
        return [[], heading(f"token {len(self._generated)}", width), *self._table(step, room, width), *footer]

    def add(self, step: Step) -> None:
        self._step = step
        self._generated.append(step.token.id)
        self._shows_sampled |= abs(step.token.sample_logprob - step.token.logprob) > 1e-3
        for span in self._layout.spans(step, tint(step.token.prob)):
            self._flow.add(*span)
        if time.monotonic() >= self._next_frame_time:
            self.draw()

    def draw(self, hint: str = "") -> None:
        self._screen.redraw(self._take_finished_rows(), [self._flow.row, *self._panel(hint)])
        self._next_frame_time = time.monotonic() + FRAME_SECONDS

    def redraw_below(self) -> None:
        """Start the next frame at the cursor, because something else has written to the terminal."""
        self._screen = Screen(self._screen.stream)

    def close(self, result: Generation | None) -> None:
        """Leave the last frame in place, with the cursor under it."""
        notes = []
        if result:
            notes = [FINISH_REASONS[result.finish_reason], f"seed {result.seed}", *(result.interventions or [])]
        self._screen.redraw([*self._take_finished_rows(), self._flow.row, *self._panel(" · ".join(notes))], [])

    def close_briefly(self) -> None:
        """Leave only the text, and a blank line."""
        self._screen.redraw([*self._take_finished_rows(), self._flow.row, []], [])
