"""Makes options from the declared settings, and merges what was typed for them with a preset."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import Field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unembed.checkpoint.catalog import default_model
from unembed.cli.options import ESCAPES_HELP, ModelOptions, option
from unembed.cli.prompt_input import read_file
from unembed.errors import InputError
from unembed.settings.call import SETTINGS, Settings, checked, overridden
from unembed.settings.declaring import SWITCH
from unembed.settings.presets import read_preset
from unembed.settings.runtime import RUNTIME, Runtime

if TYPE_CHECKING:
    from unembed.api.model import Model

_DECLARED = SETTINGS | RUNTIME
_SECTIONS = {
    "prompt": "Input",
    "intervention": "Interventions",
    "length": "Length",
    "constraint": "Constrained output",
    "tools": "Constrained output",
    "sampling": "Sampling",
    "penalty": "Penalties",
    "seed": "Sampling",
    "top": "Output",
    "speed": "Model",
    "model": "Model",
}
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


def unescaped(text: str) -> str:
    """Replace the escapes for a newline, a tab and a backslash, which are awkward to type in a shell."""
    return re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], text)


def _biases(pairs: list[str]) -> dict[str, float]:
    biases = {}
    for pair in pairs:
        token, _, amount = pair.rpartition("=")
        if unescaped(token) in biases:
            raise InputError(f"--logit-bias names {token!r} twice.")
        try:
            biases[unescaped(token)] = float(amount if token else "")
        except ValueError as error:
            raise InputError(f"--logit-bias takes TOKEN=NUMBER, such as ' mat=-5', not {pair!r}.") from error
    return biases


def _variables(pairs: list[str]) -> dict[str, Any]:
    variables = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        if name in variables:
            raise InputError(f"--template-var names {name!r} twice.")
        try:
            variables[name] = json.loads(value)
        except (ValueError, RecursionError) as error:
            example = "enable_thinking=false or 'name=\"Ada\"'"
            raise InputError(f"--template-var takes KEY=JSON, such as {example}, not {pair!r}.") from error
    return variables


def _json(inline_or_path: str, subject: str) -> Any:
    is_inline = inline_or_path.lstrip().startswith(("{", "["))
    text = inline_or_path if is_inline else read_file(Path(inline_or_path))
    fenced = re.fullmatch(r"\s*(```|~~~)[^\n]*\n(.*)\n\s*\1\s*", text, re.DOTALL)  # as copied from a chat or Markdown
    try:
        return json.loads(fenced[2] if fenced else text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{subject} is not valid JSON ({error}).") from error


def _tools(inline_or_path: str) -> Any:
    """Read a list of tools, which may be under the key `tools` as in a request's body, or a single tool."""
    tools = _json(inline_or_path, "The list of tools")
    return tools.get("tools", [tools]) if isinstance(tools, dict) else tools


def _schema(inline_or_path: str) -> Any:
    schema = _json(inline_or_path, "The JSON schema")
    if not isinstance(schema, dict):
        raise InputError(f"The JSON schema must be an object, not {json.dumps(schema)[:40]}.")
    return schema


def _grammar(inline_or_path: str) -> str:
    is_inline = re.search(r"^\s*start\b[^:\n]*:", inline_or_path, re.MULTILINE)
    return inline_or_path if is_inline else read_file(Path(inline_or_path))


def _steering_vectors(typed: list[str]) -> Any:
    from unembed.cli.vector_files import steering_vectors

    return steering_vectors(typed)


def _replacements(typed: list[str]) -> Any:
    from unembed.cli.vector_files import replacements

    return replacements(typed)


def _prompts(path: Path) -> Any:
    from unembed.cli.prompt_files import prompts_in

    return prompts_in(path)


# These settings have a syntax of their own on the command line. Each has a parser, and a sentence for its help.
_PARSERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "stop": (lambda texts: list(map(unescaped, texts)), ESCAPES_HELP),
    "logit_bias": (_biases, r"For example, ' mat=-5', '\n=2' or '198=-inf'."),
    "mean_from": (_prompts, "FILE has a prompt on each line, or is a table as for --batch."),
    "replace": (_replacements, "FILE is .npy or .safetensors, as in 9.6:mean.npy."),
    "steer": (_steering_vectors, "FILE is .npy or .safetensors, and the optional X scales it, as in 6:happy.npy:4."),
    "template_vars": (_variables, "For example, enable_thinking=false."),
    "tools": (_tools, "Give a JSON file, or the JSON itself."),
    "json_schema": (_schema, "Give a file, or the schema itself."),
    "grammar": (_grammar, "Give a file, or the grammar itself."),
}


def setting_options(
    names: Iterable[str], help: Mapping[str, str] = {}, sections: Mapping[str, str] = {}, show_defaults: bool = True
) -> dict[str, tuple[Any, Field[Any]]]:
    """Return the type and the option of each named setting. `help` and `sections` override some settings' own."""
    options = {}
    for name in names:
        setting = _DECLARED[name]
        sentences = [help.get(name, setting.help)]
        if name in _PARSERS:
            sentences.append(_PARSERS[name][1])
        is_plain_value = type(setting.default) in (int, float, str) and setting.default not in (0, 1)
        if is_plain_value and name not in help and (show_defaults or name in RUNTIME):
            sentences.append(f"Default: {setting.default}.")
        section = sections.get(name, _SECTIONS[setting.group])
        envvar = f"UNEMBED_{name.upper()}" if setting.env else None
        flags = setting.flags
        if setting.kind is SWITCH and setting.default is not False:
            flags = (f"--{name}/--no-{name}".replace("_", "-"),)
        declared = option(section, setting.kind.metavar, " ".join(sentences), *flags, envvar=envvar)
        options[name] = setting.kind.option_type, declared
    return options


def parse_settings(typed: Mapping[str, Any]) -> dict[str, Any]:
    """Convert what was typed for settings to the values that the API takes, leaving out those not given."""
    given = {name: value for name, value in typed.items() if value is not None}
    return {name: _PARSERS[name][0](value) if name in _PARSERS else value for name, value in given.items()}


class RunConfig:
    """Holds a command's model name, runtime and settings. Options and environment variables override the preset.

    Creating one rejects any bad setting, before anything is read or downloaded. A preset may hold settings that are
    meant for other commands, so only the `applicable` ones are taken from it.
    """

    def __init__(self, options: ModelOptions, applicable: Collection[str] = SETTINGS) -> None:
        preset = read_preset(options.config) if options.config else {}
        self.settings = overridden(
            {name: value for name, value in preset.items() if name in applicable},
            checked({name: value for name, value in options.settings.items() if name not in RUNTIME}),
        )
        self.is_chat = Settings(**self.settings).is_chat
        merged = preset | options.settings
        self.runtime = Runtime(**{name: value for name, value in merged.items() if name in RUNTIME})
        self.model_name: str = preset.get("model", default_model(self.is_chat))
        if options.model is not None:
            self.model_name = options.model
        elif "model" not in preset and self.runtime.adapter:  # The adapter then names its own base model.
            self.model_name = self.runtime.adapter
            self.runtime = replace(self.runtime, adapter=None)
        if self.is_chat:
            from unembed.chat import sandbox

            sandbox.warm_up()

    def open_model(self, is_brief: bool = False) -> Model:
        from unembed.api.model import Model

        return Model(self.model_name, self.runtime, is_brief=is_brief)
