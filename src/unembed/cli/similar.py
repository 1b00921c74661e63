"""The `similar` command."""

from typing import Annotated, Any

import typer

from unembed.cli.command import command, with_help
from unembed.cli.options import ESCAPES_HELP, ModelChoice, ResultOutput, option
from unembed.cli.output import one_result
from unembed.cli.setting_options import SettingOptions, unescaped
from unembed.errors import InputError
from unembed.settings.runtime import RUNTIME

_OPTIONS = SettingOptions(["top", *RUNTIME], {"top": "How many neighbours to show; 0 shows all. Default: 10."})


@command
@with_help(
    """
    # List a token's nearest neighbours. Mind the leading space.
    unembed similar " cat"
    # Also see how likely each neighbour is after a text
    unembed similar " Paris" -m gpt2 --context "The capital of France is"
    """,
    common="--model --ids --context --top --format --output --save",
)
def similar(
    token: Annotated[
        str | None,
        typer.Argument(
            help=f"The text of one token, including any leading space. {ESCAPES_HELP}",
            metavar="TOKEN",
            show_default=False,
        ),
    ] = None,
    *,
    ids: Annotated[
        int | None, option("Input", "Give the token's id instead of its text.", "--ids", metavar="ID")
    ] = None,
    context: Annotated[
        str | None, option("Input", "Also show how likely each neighbour is after this text.", metavar="TEXT")
    ] = None,
    model_choice: ModelChoice,
    typed: Annotated[dict[str, Any], _OPTIONS],
    output: ResultOutput,
) -> None:
    """List the tokens that are most similar to a token.

    Similarity is the cosine between output embeddings, so the logits of similar tokens rise and fall together.
    """
    from unembed.cli.runs.vocabulary import show_similar
    from unembed.cli.setup import Setup

    wanted = ids if token is None else unescaped(token)
    if wanted is None or (token is not None and ids is not None):
        raise InputError('Give one token, as its text (" cat") or with --ids. See --help.')
    setup = Setup(model_choice, typed, applicable=())
    with one_result(output):
        show_similar(setup, wanted, context, output)
