"""The explorer: a full-screen app for stepping through the tree of a prompt's continuations."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import Input

from unembed.decoding.tree import Node, Tree
from unembed.errors import UnembedError
from unembed.results.candidates import Prediction
from unembed.text.detokenizer import Detokenizer
from unembed.views.colours import tint
from unembed.views.escape import visible
from unembed.views.lines import (
    Column,
    Flow,
    Line,
    bar_column,
    bits,
    clip,
    crop,
    facts,
    heading,
    length,
    paragraph,
    percent,
    table,
)
from unembed.views.tokens import before_columns, sampler_columns, token_label


def _branch(node: Node) -> list[Node]:
    """Follow a node down to the next fork or leaf."""
    nodes = [node]
    while len(nodes[-1].children) == 1:
        nodes += nodes[-1].children.values()
    return nodes


def _branch_text(nodes: list[Node], path: set[Node], here: Node, room: int) -> Line:
    """Show a branch's tokens. If they don't fit, drop the first ones, so that the end or the current node shows."""
    line: Line = []
    end_of_interest = 0
    for node in nodes:
        if node.token:
            line.append((visible(node.token.token).replace("␣", " "), tint(node.token.prob) if node in path else "dim"))
        else:
            line.append(("●", "dim"))
        if node is here:
            line.append(("◂", "bold"))
            end_of_interest = len(line)
    excess = length(line[: end_of_interest or None]) - room + 2
    if excess <= 0:
        return line
    first = 0
    while excess > 0 and first < len(line) - 1:
        excess -= length([line[first]])
        first += 1
    return [("…", "dim"), *line[first:]]


def _tree_lines(path: list[Node], width: int, height: int) -> list[Line]:
    """Draw the tree with a line for each branch, scrolled to the current node, which is the last of `path`."""
    taken = set(path)
    lines: list[Line] = []
    current = 0
    waiting = [(path[0], "", "")]  # each node, with the prefix of its own line and that of its children's
    while waiting:
        node, lead, indent = waiting.pop()
        nodes = _branch(node)
        if path[-1] in nodes:
            current = len(lines)
        lead = lead[-(width // 3) :]
        lines.append(crop([(lead, "dim"), *_branch_text(nodes, taken, path[-1], width - len(lead))], width))
        children = sorted(nodes[-1].children.values(), key=lambda child: child.token.logprob if child.token else 0)
        for i, child in enumerate(children):  # the last is drawn first
            waiting.append((child, indent + ("├─" if i else "└─"), indent + ("│ " if i else "  ")))
    first = max(0, min(current - height // 2, len(lines) - height))
    return lines[first : first + height]


_SAMPLE_TOKENS = 10
_PREFETCH_DELAY_SECONDS = 0.03  # lets a frame reach the screen before the next step is computed in advance
_MOVE_KEYS = "↑↓ choose", "→ step", "← back", "tab branch", "space sample", f"a sample {_SAMPLE_TOKENS}", "t type"
_OTHER_KEYS = "+− temperature", "q print and quit", "esc quit"


def _trail(node: Node) -> str:
    """Return the text that was last explored beyond a node."""
    data = b""
    while node.children and len(data) < 60:
        node = next(reversed(node.children.values()))
        data += node.token.bytes if node.token else b""
    return visible(data.decode(errors="replace"))


class _Canvas(Widget):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[Line] = []

    def render_line(self, y: int) -> Strip:
        line = self.lines[y] if y < len(self.lines) else []
        segments = [Segment(text, Style.parse(style or "none")) for text, style in line]
        return Strip(segments).adjust_cell_length(self.size.width, Style.null())

    def on_resize(self) -> None:
        self.app.call_later(self.app.run_action, "move(0)")


class Explorer(App[bool]):
    """The explorer's app. `run` returns True if the user asks to print the text."""

    CSS = "_Canvas { height: 1fr; } Input { display: none; }"
    AUTO_FOCUS = None
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)"),
        Binding("down,j", "move(1)"),
        Binding("right,l,enter", "step"),
        Binding("left,h,backspace", "step_back"),
        Binding("tab", "branch(1)", priority=True),
        Binding("shift+tab", "branch(-1)", priority=True),
        Binding("space", "sample(1)"),
        Binding("a", f"sample({_SAMPLE_TOKENS})"),
        Binding("t", "type", priority=True),
        Binding("plus,equals_sign", "temperature(0.1)"),
        Binding("minus", "temperature(-0.1)"),
        Binding("q", "leave(True)"),
        Binding("escape", "escape"),
        Binding("ctrl+c", "leave(False)", priority=True),
    ]

    def __init__(self, walk: Tree, top: int, prompt: str) -> None:
        super().__init__(ansi_color=True)  # the terminal's own background, light or dark
        self.walk = walk
        self._top = top
        self._prompt = prompt  # the text to show for it
        self.canvas = _Canvas()
        self._input = Input(placeholder="Text to add, with its leading space")
        self._input.cursor_blink = False
        self.candidates: list[Prediction] = walk.candidates(top)
        self.cursor = 0
        self._notice = ""

    def compose(self) -> ComposeResult:
        yield from (self.canvas, self._input)

    def _text(self, width: int, height: int) -> list[Line]:
        flow = Flow(width)
        detokenizer = Detokenizer()
        tokens = self.walk.tokens[-width * height // 2 :]
        if len(tokens) == len(self.walk.tokens):
            flow.add(self._prompt[-width * height :], "dim")
        for token in tokens:
            flow.add(detokenizer.push(token.bytes), tint(token.prob))
        flow.add(visible(self.candidates[self.cursor].token), "reverse")
        return [*flow.done, flow.row][-height:]

    def _table(self, width: int, height: int) -> list[Line]:
        start = max(0, self.cursor - height + 2)
        rows = self.candidates[start : start + height - 1]
        chosen = self.candidates[self.cursor]
        branches = self.walk.path[-1].children
        prob_title = " after" if self.walk.settings.interventions else " model"
        labels = [(token_label(each.token, width).ljust(10), "bold" if each is chosen else "") for each in rows]
        trails = [f"● {_trail(branches[each.id])}" if each.id in branches else "" for each in rows]
        columns = [
            Column("", ["▸" if each is chosen else "" for each in rows]),
            Column("rank", [(f"{each.rank:,}", "dim") for each in rows], drop=3),
            Column("token", labels, "<"),
            *before_columns(rows),
            Column(prob_title, [percent(each.prob) for each in rows], drop=1),
            *sampler_columns(rows),
            bar_column((each.sample_prob or 0 for each in rows), min(24, width // 5)),
            Column("", [(clip(trail, max(2, width // 4)), "dim") for trail in trails], "<", drop=2),
        ]
        return table(columns, width)

    def _draw(self) -> None:
        width, height = max(12, self.canvas.size.width - 1), self.canvas.size.height
        settings = self.walk.settings
        others = [step for step in settings.sampler_steps if not step.startswith("temperature")]
        footer = facts(width, f"temperature {settings.temperature:.1f}", *others, *settings.interventions, style="")
        entropies = {"model": self.walk.distribution.entropy, "sampled": self.walk.sampling_distribution().entropy}
        footer += facts(width, *(f"{whose} entropy {bits(nats)}" for whose, nats in entropies.items()), style="")
        footer += paragraph(width, (self._notice, "bold")) if self._notice else [[]]
        footer += facts(width, *_MOVE_KEYS, *_OTHER_KEYS)
        choices = self._table(width, max(2, height - len(footer) - 4))
        text = self._text(width, max(1, height - len(footer) - len(choices) - 2))
        title = heading(f"token {len(self.walk.path)}", width)
        lines = [*text, [], title, *choices, *footer]
        if self.walk.path[0].children and (room := height - len(lines) - 2) > 0:
            lines += [[], heading("walked so far", width), *_tree_lines(self.walk.path, width, room)]
        self.canvas.lines = lines
        self.canvas.refresh()
        self.set_timer(_PREFETCH_DELAY_SECONDS, self._peek)

    def _peek(self) -> None:
        with suppress(UnembedError):  # the step itself will report it
            self.walk.peek(self.candidates[self.cursor].id)

    @contextmanager
    def _walking(self) -> Iterator[None]:
        """After a move, point at the branch last taken from the new place."""
        self._notice = ""
        try:
            yield
        except UnembedError as error:
            self._notice = str(error)
        self.candidates = self.walk.candidates(self._top)
        last = next(reversed(self.walk.path[-1].children), None)
        self.cursor = next((i for i, each in enumerate(self.candidates) if each.id == last), 0)
        self._draw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        # `t` has priority, so that the keys right behind it reach the input; once that is open, it is a letter.
        return action != "type" or not self._input.display

    def action_move(self, by: int) -> None:
        self.cursor = (self.cursor + by) % len(self.candidates)
        self._draw()

    def action_step(self) -> None:
        with self._walking():
            self.walk.forward(self.candidates[self.cursor].id)

    def action_step_back(self) -> None:
        with self._walking():
            self.walk.back()

    def action_branch(self, by: int) -> None:
        with self._walking():
            self.walk.switch_branch(by)

    def action_sample(self, count: int) -> None:
        with self._walking():
            for _ in range(count):
                if not self.walk.sample():
                    break

    def action_temperature(self, by: float) -> None:
        temperature = max(0, round(self.walk.settings.temperature + by, 2))
        self.walk.settings = self.walk.settings.updated({"temperature": temperature})
        self.candidates = self.walk.candidates(self._top)
        self.cursor = min(self.cursor, len(self.candidates) - 1)
        self._draw()

    def action_type(self) -> None:
        self._input.value = ""
        self._input.display = True
        self.set_focus(self._input)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.action_escape()
        with self._walking():
            self.walk.write(event.value)

    def action_escape(self) -> None:
        if self._input.display:
            self._input.display = False
            self.set_focus(None)
        else:
            self.exit(False)

    def action_leave(self, with_text: bool) -> None:
        self.exit(with_text)
