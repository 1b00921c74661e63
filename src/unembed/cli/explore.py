"""The `explore` command."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

import typer

from unembed.cli.command import command
from unembed.cli.options import ECHO_HELP, MARKUP_HELP, InputOptions, ModelOptions, OutputOptions, switch
from unembed.cli.output import stdout_to
from unembed.cli.prompt_input import read_prompt
from unembed.cli.setting_options import RunConfig, setting_options
from unembed.errors import InputError
from unembed.settings.call import EXPLORING
from unembed.settings.runtime import RUNTIME
from unembed.systems import system
from unembed.views.escape import write_text

if TYPE_CHECKING:
    from unembed.decoding.tree import Tree

DEFAULT_TOP = 10
_HELP = {
    "top": f"How many tokens to offer at each step. Default: {DEFAULT_TOP}.",
    "choice": "Allow only these texts as the continuation.",
}


@dataclass
class ExploreOptions(OutputOptions, InputOptions, ModelOptions):
    echo: bool = switch("Output", ECHO_HELP)
    markup: bool = switch("Output", MARKUP_HELP)


@command(
    """
    # Choose each token yourself
    unembed explore "Once upon a time"
    # Keep the text that you end up with
    unembed explore "Dear Sam," --echo > letter.txt
    """,
    common="--model --chat --file --top --temperature --seed --echo --output",
    settings=setting_options([*EXPLORING, *RUNTIME], _HELP),
)
def explore(options: ExploreOptions) -> None:
    """Browse a text's possible continuations, and print the one that you choose.

    Up and Down select a token, Right takes it, Left goes back, and q prints the text and exits.
    """
    config = RunConfig(options, EXPLORING)
    if not system.is_terminal(sys.stderr):
        raise InputError("explore draws on stderr, which must be a terminal. In a script, use generate.")
    with stdout_to(options.output):
        prompt = read_prompt(options, config.is_chat)
        tree = config.open_model().explore(prompt, **config.settings)
        if not run_explorer(tree, config.settings.get("top", DEFAULT_TOP), options.markup):
            raise KeyboardInterrupt
        write_text(sys.stdout, f"{tree.prompt_text if options.echo else ''}{tree.text}\n")


def run_explorer(tree: Tree, top: int, markup: bool) -> bool:
    """Run the explorer on the terminal, even if stdin and stdout are pipes. Return whether the user kept the text."""
    from unembed.prompts import render_prompt
    from unembed.views.explorer import Explorer

    if not system.is_terminal(sys.stdin):
        system.take_keys_as_stdin()
    prompt = render_prompt(tree.prompt, markup)
    prompt = prompt.removesuffix(" ") if tree.prompt.strips_space else prompt
    # Textual measures the window on the process's own stdout, which may be a pipe. On Windows, it draws there too.
    stdout = sys.__stdout__
    vars(sys)["__stdout__"] = sys.__stderr__
    try:
        app = Explorer(tree, top or tree.distribution.logits.size, prompt)
        is_kept = app.run(mouse=False)
    finally:
        vars(sys)["__stdout__"] = stdout
    if app.return_code:
        raise typer.Exit(app.return_code)
    return bool(is_kept)
