"""The `tokenize` command."""

from dataclasses import dataclass

from unembed.cli.command import command
from unembed.cli.options import InputOptions, ModelOptions, ResultOptions
from unembed.cli.output import result_output, show
from unembed.cli.prompt_input import read_prompt
from unembed.cli.setting_options import RunConfig, setting_options
from unembed.settings.call import TOKENIZING
from unembed.views.escape import write_text
from unembed.views.formats import csv_rows


@dataclass
class TokenizeOptions(ResultOptions, InputOptions, ModelOptions):
    pass


@command(
    """
    # See how a text is split
    unembed tokenize "Unembedding is a strange word."
    # Turn token ids back into text
    unembed tokenize -m gpt2 --ids 464,3797
    # Count a file's tokens
    unembed tokenize -f book.txt | wc -l
    """,
    common="--model --file --ids --chat --bos --format --output",
    settings=setting_options([*TOKENIZING, "tokenizer"]),
)
def tokenize(options: TokenizeOptions) -> None:
    """Split a text into tokens, or turn token ids back into text.

    Only the tokenizer is needed, so no weights are downloaded.
    """
    from unembed.api import tokenization
    from unembed.views.screen import Screen
    from unembed.views.vocabulary import tokenization_lines

    def as_text(screen: Screen) -> None:
        if options.ids is not None:
            write_text(screen.stream, f"{result.text}\n")
        if screen.is_terminal:
            screen.show(tokenization_lines(result, screen.size[0]))
        elif options.ids is None:
            screen.stream.writelines(f"{row['id']}\t{row['token']}\n" for row in csv_rows(result))

    config = RunConfig(options, TOKENIZING)
    with result_output(options):
        text = read_prompt(options, config.is_chat)
        adapter, tokenizer = config.runtime.adapter, config.runtime.tokenizer
        result = tokenization.tokenize(text, config.model_name, adapter=adapter, tokenizer=tokenizer, **config.settings)
        show(result, options, "ids", as_text)
