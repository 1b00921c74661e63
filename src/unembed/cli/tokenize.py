"""The `tokenize` command."""

from typing import Annotated, Any

from unembed.cli.command import command, with_help
from unembed.cli.options import Input, ModelChoice, ResultOutput
from unembed.cli.output import one_result
from unembed.cli.setting_options import SettingOptions
from unembed.settings.call import TOKENIZING


@command
@with_help(
    """
    # See how a text is split
    unembed tokenize "Unembedding is a strange word."
    # Turn token ids back into text
    unembed tokenize -m gpt2 --ids 464,3797
    # Count a file's tokens
    unembed tokenize -f book.txt | wc -l
    """,
    common="--model --file --ids --chat --bos --format --output",
)
def tokenize(
    source: Input,
    model_choice: ModelChoice,
    typed: Annotated[dict[str, Any], SettingOptions([*TOKENIZING, "tokenizer"])],
    output: ResultOutput,
) -> None:
    """Split a text into tokens, or turn token ids back into text.

    Only the tokenizer is needed, so no weights are downloaded.
    """
    from unembed.cli.runs.vocabulary import tokenize_one
    from unembed.cli.setup import Setup

    setup = Setup(model_choice, typed, TOKENIZING)
    with one_result(output):
        tokenize_one(setup, source, output)
