"""The `tokenize` command."""

from typing import Annotated, Any

from unembed.cli.command import command
from unembed.cli.options import Input, ModelChoice, ResultOutput
from unembed.cli.output_file import one_result
from unembed.cli.setting_options import SettingOptions
from unembed.settings.call import TOKENIZING

EXAMPLES = (
    'unembed tokenize "Unembedding is a strange word."',
    "unembed tokenize -m gpt2 --ids 464,3797",
    "unembed tokenize -f book.txt | wc -l",
)


@command
def tokenize(
    source: Input,
    model_choice: ModelChoice,
    typed: Annotated[dict[str, Any], SettingOptions([*TOKENIZING, "tokenizer"])],
    output: ResultOutput,
) -> None:
    """Cut a text into the tokens that a model reads, or turn --ids back into text. No weights are needed."""
    from unembed.cli.runs.vocabulary import tokenize_one
    from unembed.cli.setup import Setup

    setup = Setup(model_choice, typed, TOKENIZING)
    with one_result(output):
        tokenize_one(setup, source, output)
