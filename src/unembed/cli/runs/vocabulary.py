"""`tokenize` and `similar`."""

from unembed.api.tokenization import tokenize
from unembed.cli.options import Input, ResultOutput
from unembed.cli.prompt_input import read_prompt
from unembed.cli.runs.showing import show
from unembed.cli.setup import Setup
from unembed.views.csv_output import csv_rows
from unembed.views.escape import write_text
from unembed.views.screen import Screen
from unembed.views.vocabulary import similarity_lines, tokenization_lines


def tokenize_one(setup: Setup, source: Input, output: ResultOutput) -> None:
    text = read_prompt(source, setup.is_chat)
    parts = {"adapter": setup.runtime.adapter, "tokenizer": setup.runtime.tokenizer}
    result = tokenize(text, setup.model_name, **parts, **setup.settings)

    def as_text(screen: Screen) -> None:
        if source.ids is not None:
            write_text(screen.stream, f"{result.text}\n")
        if screen.is_terminal:
            screen.show(tokenization_lines(result, screen.size[0]))
        elif source.ids is None:
            screen.stream.writelines(f"{row['id']}\t{row['token']}\n" for row in csv_rows(result))

    show(result, output, "ids", as_text)


def show_similar(setup: Setup, token: str | int, context: str | None, output: ResultOutput) -> None:
    result = setup.open_model().similar(token, context=context, **setup.settings)
    show(result, output, "neighbors", lambda screen: screen.show(similarity_lines(result, screen.size[0])))
