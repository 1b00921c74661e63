"""The `explore` command."""

import sys
from typing import Annotated, Any

from unembed.cli.command import command, with_help
from unembed.cli.options import Echo, Input, Markup, ModelChoice, OutputFile
from unembed.cli.output import stdout_to
from unembed.cli.setting_options import SettingOptions
from unembed.errors import InputError
from unembed.settings.call import EXPLORING
from unembed.settings.runtime import RUNTIME
from unembed.systems import system

_HELP = {
    "top": "How many tokens to offer at each step. Default: 10.",
    "choice": "Allow only these texts as the continuation.",
}


@command
@with_help(
    """
    # Choose each token yourself
    unembed explore "Once upon a time"
    # Keep the text that you end up with
    unembed explore "Dear Sam," --echo > letter.txt
    """,
    common="--model --chat --file --top --temperature --seed --echo --output",
)
def explore(
    source: Input,
    model_choice: ModelChoice,
    typed: Annotated[dict[str, Any], SettingOptions([*EXPLORING, *RUNTIME], _HELP)],
    echo: Echo = False,
    markup: Markup = False,
    output: OutputFile = None,
) -> None:
    """Browse a text's possible continuations, and print the one that you choose.

    Up and Down select a token, Right takes it, Left goes back, and q prints the text and exits.
    """
    from unembed.cli.prompt_input import read_prompt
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
