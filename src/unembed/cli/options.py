"""The options that commands share, each declared once, in groups.

A command takes a group as one parameter. None means "not given", so that a preset or the model can decide.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from unembed import __version__


def option(panel: str, help: str, *names: str, env: str | None = None, **more: Any) -> Any:
    envvar = env and f"UNEMBED_{env}"
    return typer.Option(
        *names, help=help, rich_help_panel=panel, envvar=envvar, show_envvar=False, show_default=False, **more
    )


def model_names() -> list[str]:
    from unembed.checkpoint.catalog import aliases

    return [*aliases(), *(path.name for path in Path("checkpoints").glob("*/"))]


def _preset_names() -> list[str]:
    from unembed.presets import preset_names

    return preset_names()


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"unembed {__version__}")
        raise typer.Exit


Version = Annotated[
    bool, option("Options", "Show the version and exit.", "--version", callback=_show_version, is_eager=True)
]
Debug = Annotated[bool, option("Options", "Show the traceback of an error.", "--debug")]
TableFormat = Annotated[
    Literal["text", "json", "jsonl", "csv"] | None,
    option("Output", "text (default), json, jsonl or csv.", "--format", metavar="FORMAT"),
]
Save = Annotated[
    Path | None,
    option("Output", "Also write a picture (.svg, .html) or the arrays (.safetensors).", metavar="FILE"),
]
Batch = Annotated[
    bool,
    option("Input", "Take each line of the file or stdin as a row, and write a JSON result a line.", "--batch"),
]
Echo = Annotated[bool, option("Output", "Put the prompt before the text.", "--echo")]
Seed = Annotated[int | None, option("Sampling", "Makes a run repeatable. Default: random.", env="SEED", metavar="N")]


@dataclass
class Input:
    text: Annotated[
        str | None,
        typer.Argument(
            help="The text, taken verbatim. Without it or with -, stdin.", metavar="[TEXT]", show_default=False
        ),
    ] = None
    file: Annotated[
        Path | None, option("Input", "Read the text from a UTF-8 file.", "--file", "-f", metavar="FILE")
    ] = None
    chat: Annotated[
        bool | None,
        option("Input", "Make the text a user's message, with the model's chat template.", "--chat/--no-chat"),
    ] = None
    system: Annotated[str | None, option("Input", "A system message. Implies --chat.", metavar="TEXT")] = None


@dataclass
class ModelOptions:
    model: Annotated[
        str | None,
        option(
            "Model",
            "A folder, name under checkpoints/, alias or Hub id. Default: smollm2 (for chat, smollm2-instruct).",
            "--model",
            "-m",
            env="MODEL",
            metavar="MODEL",
            autocompletion=model_names,
        ),
    ] = None
    config: Annotated[
        str | None,
        option(
            "Model",
            "A preset (creative, greedy, precise, raw) or a TOML file.",
            env="CONFIG",
            metavar="PRESET",
            autocompletion=_preset_names,
        ),
    ] = None
    backend: Annotated[
        Literal["auto", "kernels", "torch"] | None,
        option("Model", "auto (default), kernels or torch.", env="BACKEND", metavar="NAME"),
    ] = None
    device: Annotated[
        str | None, option("Model", "cpu (default), cuda, cuda:N or mps.", env="DEVICE", metavar="NAME")
    ] = None
    threads: Annotated[
        int | None, option("Model", "Default: the physical cores this process may use.", env="THREADS", metavar="N")
    ] = None
    quantize: Annotated[
        Literal["none", "int8"] | None,
        option("Model", "none (default), or int8 to trade exactness for speed.", env="QUANTIZE", metavar="NAME"),
    ] = None
    compile: Annotated[bool | None, option("Model", "Use torch, and compile its decode step first.", "--compile")] = (
        None
    )


def _number(help: str, *names: str, env: str, metavar: str = "X") -> Any:
    return option("Sampling", help, *names, env=env, metavar=metavar)


@dataclass
class Sampling:
    temperature: Annotated[
        float | None,
        _number("Divides the logits; 0 is greedy. Default: 0.8.", "--temperature", "--temp", env="TEMPERATURE"),
    ] = None
    top_k: Annotated[
        int | None, _number("Keep the N best tokens; 0 is off. Default: 40.", env="TOP_K", metavar="N")
    ] = None
    top_p: Annotated[
        float | None, _number("Keep the fewest tokens that hold this mass. Default: 0.95.", env="TOP_P")
    ] = None
    min_p: Annotated[float | None, _number("Drop tokens under this share of the best. Default: 0.", env="MIN_P")] = None
    repeat_penalty: Annotated[
        float | None, _number("Above 1, weakens tokens of the prompt and the text.", env="REPEAT_PENALTY")
    ] = None
    presence_penalty: Annotated[
        float | None, _number("Taken once from each generated token's logit.", env="PRESENCE_PENALTY")
    ] = None
    frequency_penalty: Annotated[
        float | None, _number("The same, for each time it was generated.", env="FREQUENCY_PENALTY")
    ] = None
    logit_bias: Annotated[
        list[str] | None,
        option(
            "Sampling", "Add to a token's logit, by text or id: ' mat=-5', '198=-inf'. Repeatable.", metavar="TOKEN=X"
        ),
    ] = None
