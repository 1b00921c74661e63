"""The `similar` command."""

from typing import Annotated, Any

import typer

from unembed.cli.command import command
from unembed.cli.options import ESCAPES_HELP, ModelChoice, ResultOutput, option
from unembed.cli.output_file import one_result
from unembed.cli.setting_options import SettingOptions, unescaped
from unembed.errors import InputError
from unembed.settings.runtime import RUNTIME

EXAMPLES = ('unembed similar " cat"', 'unembed similar " Paris" -m gpt2 --context "The capital of France is"')
_OPTIONS = SettingOptions(["top", *RUNTIME], {"top": "Neighbours to show; 0 is all. Default: 10."})


@command
def similar(
    token: Annotated[
        str | None,
        typer.Argument(help=f"One token, with its leading space. {ESCAPES_HELP}", metavar="TOKEN", show_default=False),
    ] = None,
    *,
    ids: Annotated[int | None, option("Input", "The token's id, in place of its text.", "--ids", metavar="ID")] = None,
    context: Annotated[
        str | None, option("Input", "Also show how likely each is after this text.", metavar="TEXT")
    ] = None,
    model_choice: ModelChoice,
    typed: Annotated[dict[str, Any], _OPTIONS],
    output: ResultOutput,
) -> None:
    """List the tokens nearest to one in the output embedding, whose logits rise and fall with its own."""
    from unembed.cli.runs.vocabulary import show_similar
    from unembed.cli.setup import Setup

    wanted = ids if token is None else unescaped(token)
    if wanted is None or (token is not None and ids is not None):
        raise InputError('Give one token, as its text (" cat") or with --ids. See --help.')
    setup = Setup(model_choice, typed, applicable=())
    with one_result(output):
        show_similar(setup, wanted, context, output)
