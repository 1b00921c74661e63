"""The `similar` command."""

from dataclasses import dataclass

from unembed.cli.command import command
from unembed.cli.options import ESCAPES_HELP, ModelOptions, ResultOptions, argument, option
from unembed.cli.output import result_output, show
from unembed.cli.setting_options import RunConfig, setting_options, unescaped
from unembed.errors import InputError
from unembed.settings.runtime import RUNTIME


@dataclass
class SimilarOptions(ResultOptions, ModelOptions):
    token: str | None = argument("TOKEN", f"The text of one token, including any leading space. {ESCAPES_HELP}")
    ids: int | None = option("Input", "ID", "Give the token's id instead of its text.")
    context: str | None = option("Input", "TEXT", "Also show how likely each neighbour is after this text.")


@command(
    """
    # List a token's nearest neighbours. Mind the leading space.
    unembed similar " cat"
    # Also see how likely each neighbour is after a text
    unembed similar " Paris" -m gpt2 --context "The capital of France is"
    """,
    common="--model --ids --context --top --format --output --save",
    settings=setting_options(["top", *RUNTIME], {"top": "How many neighbours to show; 0 shows all. Default: 10."}),
)
def similar(options: SimilarOptions) -> None:
    """List the tokens that are most similar to a token.

    Similarity is the cosine between output embeddings, so the logits of similar tokens rise and fall together.
    """
    from unembed.views.vocabulary import similarity_lines

    token = options.ids if options.token is None else unescaped(options.token)
    if token is None or (options.token is not None and options.ids is not None):
        raise InputError('Give one token, as its text (" cat") or with --ids. See --help.')
    config = RunConfig(options, applicable=())
    with result_output(options):
        result = config.open_model(is_brief=True).similar(token, context=options.context, **config.settings)
        show(result, options, "neighbors", lambda screen: screen.show(similarity_lines(result, screen.size[0])))
