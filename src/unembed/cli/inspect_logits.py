"""The `inspect-logits` command."""

import sys
from dataclasses import fields
from typing import Annotated, Any, Literal

from unembed.cli.command import command, complain
from unembed.cli.options import Input, ModelOptions, Sampling, Save, TableFormat, option

EXAMPLES = (
    'inspect-logits "The cat sat on the" --token " mat"',
    'inspect-logits "The cat sat on the" --temperature 1.5 --top-p 0.3',
    'inspect-logits "The capital of France is" --layers --token " Paris"',
    'inspect-logits "The cat sat on the" --explain --save why.svg',
)


@command
def inspect_logits(
    source: Input,
    model: ModelOptions,
    sampling: Sampling,
    top: Annotated[
        int | None, option("View", "Candidates at each position; 0 is all. Default: 10.", metavar="N")
    ] = None,
    token: Annotated[
        list[str] | None, option("View", "Also find this text, however unlikely. Repeatable.", metavar="TEXT")
    ] = None,
    positions: Annotated[
        Literal["last", "all"], option("View", "last (default), or all with what really came next.", metavar="WHICH")
    ] = "last",
    layers: Annotated[bool, option("View", "The logit lens: the prediction after each layer.", "--layers")] = False,
    explain: Annotated[bool, option("View", "The arithmetic from hidden state to probability.", "--explain")] = False,
    format: TableFormat = None,
    save: Save = None,
) -> None:
    """Show the distribution over the next token. Sampling options add a column with their effect."""
    import numpy as np

    from unembed.cli.reading import read_text
    from unembed.cli.session import Session
    from unembed.views import records, saving
    from unembed.views.inspection import inspection_lines
    from unembed.views.screen import Screen

    session = Session(source, model, sampling, top=top)
    if save:
        saving.check_destination(save)
    relevant = {"top", *(field.name for field in fields(Sampling))}
    settings = {name: value for name, value in session.settings.items() if name in relevant}
    prompt, loaded = session.prompt(read_text(source)), session.open_model()
    result = loaded.inspect(prompt, tokens=token or (), positions=positions, layers=layers, explain=explain, **settings)

    if isinstance(prompt, str) and prompt.endswith(" ") and sys.stderr.isatty():
        complain("The prompt ends in a space, which models expect at the start of the next token instead.")

    def arrays() -> dict[str, Any]:
        found = {
            "prompt_ids": np.array(result.prompt_ids),
            "hidden": result.hidden,
            "logits": loaded.project(result.hidden),
        }
        return found if result.layer_hidden is None else found | {"layer_hidden": result.layer_hidden}

    if save:
        saving.save(save, result.model, lambda width: inspection_lines(result, width), arrays)
    if format == "json":
        records.write_json(sys.stdout, result)
    elif format == "jsonl":
        records.write_json_lines(sys.stdout, result, "positions")
    elif format == "csv":
        records.write_csv(sys.stdout, records.inspection_rows(result))
    else:
        screen = Screen(sys.stdout)
        screen.show(inspection_lines(result, screen.size[0]))
