"""The `explore` command."""

import sys
from typing import Annotated, Any

from unembed.cli.command import command
from unembed.cli.options import Echo, Input, Markup, ModelChoice, OutputFile
from unembed.cli.output_file import stdout_to
from unembed.cli.setting_options import SettingOptions
from unembed.errors import InputError
from unembed.settings.call import EXPLORING
from unembed.settings.runtime import RUNTIME
from unembed.systems import system

EXAMPLES = ('unembed explore "Once upon a time"', 'unembed explore "Dear Sam," --echo > letter.txt')
_HELP = {"top": "Candidates to choose from. Default: 10.", "choice": "Allow only one of these."}


@command
def explore(
    source: Input,
    model_choice: ModelChoice,
    typed: Annotated[dict[str, Any], SettingOptions([*EXPLORING, *RUNTIME], _HELP)],
    echo: Echo = False,
    markup: Markup = False,
    output: OutputFile = None,
) -> None:
    """Walk the tree of a text's continuations with the arrow keys, and print the one you choose."""
    from unembed.cli.reading import read_prompt
    from unembed.cli.runs.exploring import run_explorer
    from unembed.cli.setup import Setup
    from unembed.views.escape import write_text

    setup = Setup(model_choice, typed, EXPLORING)
    if not system.is_terminal(sys.stderr):
        raise InputError("explore draws on stderr, which must be a terminal. In a script, use generate.")
    with stdout_to(output):
        prompt = read_prompt(source, setup.is_chat)
        walk = setup.open_model().explore(prompt, **setup.settings)
        if not run_explorer(walk, setup.settings.get("top", 10), markup):
            raise KeyboardInterrupt
        write_text(sys.stdout, f"{walk.prompt_text if echo else ''}{walk.text}\n")
