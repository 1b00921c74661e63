"""`score` for one text, or one list of choices."""

from typing import Any

from unembed.cli.options import Input, ResultOutput, ScoreFlags, Windows
from unembed.cli.prompt_input import read_prompt
from unembed.cli.runs.showing import show
from unembed.cli.setup import Setup
from unembed.results.scores import Ranking
from unembed.scoring.requests import context_for_choices
from unembed.views.progress import ProgressBar
from unembed.views.scores import ranking_fields, ranking_lines, score_lines
from unembed.views.screen import Screen


def _show_ranking(result: Ranking, screen: Screen) -> None:
    if screen.is_terminal:
        screen.show(ranking_lines(result, screen.size[0]))
    else:
        screen.stream.writelines(f"{line}\n" for line in ranking_fields(result))


def score_one(setup: Setup, source: Input, windows: Windows, flags: ScoreFlags, output: ResultOutput) -> None:
    settings: dict[str, Any] = setup.settings | {"window": windows.window, "stride": windows.stride}
    choices = settings.pop("choice", None)
    text = read_prompt(source, setup.is_chat)
    model = setup.open_model()
    if choices:
        ranking = model.rank(context_for_choices(windows.context, text), choices, normalize=flags.normalize, **settings)
        show(ranking, output, "choices", lambda screen: _show_ranking(ranking, screen))
        return
    with ProgressBar() as bar:
        score = model.score(
            text, context=windows.context, by=flags.by or "token", progress=bar.counting("tokens"), **settings
        )
    items = "tokens" if score.words is None else "words"
    show(score, output, items, lambda screen: screen.show(score_lines(score, screen.size[0], screen.has_colour)))
