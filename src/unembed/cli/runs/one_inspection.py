"""`inspect-logits` for one prompt."""

import sys
from typing import Any

from unembed.cli.options import Input, ResultOutput
from unembed.cli.prompt_input import read_prompt
from unembed.cli.runs.showing import show
from unembed.cli.setup import Setup
from unembed.cli.stderr import tell
from unembed.systems import system
from unembed.views.inspection import inspection_lines
from unembed.views.progress import ProgressBar


def inspect_one(setup: Setup, source: Input, question: dict[str, Any], output: ResultOutput) -> None:
    prompt = read_prompt(source, setup.is_chat)
    model = setup.open_model()
    with ProgressBar() as bar:
        progress = bar.counting("variants")
        result = model.inspect(prompt, progress=progress, logits=output.saves_arrays, **question, **setup.settings)
    if isinstance(prompt, str) and prompt.endswith(" ") and not setup.is_chat and system.is_terminal(sys.stderr):
        tell("The prompt ends in a space, which models expect at the start of the next token instead.")
    show(result, output, "positions", lambda screen: screen.show(inspection_lines(result, screen.size[0])))
