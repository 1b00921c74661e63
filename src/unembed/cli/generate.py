"""The `generate` command."""

from dataclasses import asdict, dataclass
from typing import Annotated, Literal

from unembed.cli.command import command
from unembed.cli.options import Batch, Echo, Input, ModelOptions, Sampling, Seed, option

EXAMPLES = (
    'generate "The cat sat on the"',
    'generate "Once upon a time" --step',
    'generate --chat "Is a whale a fish?" --choice Yes --choice No',
    "generate --batch -f prompts.txt -n 32 --seed 1 | jq -r .text",
)


@dataclass
class Limits:
    seed: Seed = None
    max_tokens: Annotated[
        int | None,
        option("Length and form", "Default: 128.", "--max-tokens", "-n", env="MAX_TOKENS", metavar="N"),
    ] = None
    stop: Annotated[
        list[str] | None, option("Length and form", "End before this text. Repeatable.", metavar="TEXT")
    ] = None
    ignore_eos: Annotated[
        bool | None, option("Length and form", "Go on past the model's end-of-text token.", "--ignore-eos")
    ] = None
    choice: Annotated[
        list[str] | None, option("Length and form", "Write exactly one of these. Repeatable.", metavar="TEXT")
    ] = None
    regex: Annotated[str | None, option("Length and form", "Write a match of this pattern.", metavar="PATTERN")] = None
    json_schema: Annotated[
        str | None, option("Length and form", "Write JSON that fits this schema: a file, or inline.", metavar="SCHEMA")
    ] = None
    speculate: Annotated[
        bool | None,
        option("Model", "Draft ahead, for the same text sooner. Default: on.", "--speculate/--no-speculate"),
    ] = None


@dataclass
class Output:
    format: Annotated[
        Literal["text", "json", "jsonl"] | None, option("Output", "text (default), json or jsonl.", metavar="FORMAT")
    ] = None
    top: Annotated[int | None, option("Output", "Candidates shown or recorded a token. Default: 5.", metavar="N")] = (
        None
    )
    echo: Echo = False
    stats: Annotated[bool, option("Output", "Report counts, speed and the seed on stderr.", "--stats")] = False
    live: Annotated[
        bool | None,
        option(
            "Output",
            "The candidates' panel. Default: in a terminal. With a pipe, it goes to stderr.",
            "--live/--no-live",
        ),
    ] = None
    delay: Annotated[float, option("Output", "Wait this long after each token.", metavar="SECONDS")] = 0.0
    step: Annotated[bool, option("Output", "Wait for a key after each token.", "--step")] = False


@command
def generate(
    source: Input,
    sampling: Sampling,
    output: Output,
    model: ModelOptions,
    limits: Limits,
    batch: Batch = False,
    samples: Annotated[
        int | None, option("Sampling", "Draw N continuations, with seeds counting up.", metavar="N")
    ] = None,
) -> None:
    """Continue a text, showing what else the model might have said."""
    from unembed.cli import generating
    from unembed.cli.session import Session

    settings = asdict(limits) | {"json_schema": generating.read_schema(limits.json_schema), "top": output.top}
    session = Session(source, model, sampling, **settings)
    generating.check(output, batch, samples)
    if batch:
        generating.run_batch(session, source, output)
    elif samples is not None and samples > 1:
        generating.run_samples(session, source, output, samples)
    else:
        generating.run_one(session, source, output)
