"""Options made from the declared settings, and what is typed for them turned into the settings' values."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from unembed.cli.options import ESCAPES_HELP, option
from unembed.cli.prompt_input import read_file
from unembed.errors import InputError
from unembed.settings.call import SETTINGS
from unembed.settings.runtime import RUNTIME

_DECLARED = SETTINGS | RUNTIME
_PANELS = {
    "prompt": "Input",
    "intervention": "Interventions",
    "length": "Length",
    "constraint": "Constrained output",
    "sampling": "Sampling",
    "penalty": "Penalties",
    "seed": "Sampling",
    "top": "Output",
    "speed": "Model",
    "model": "Model",
}
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


def unescaped(text: str) -> str:
    """For options that name a little text, which is often a line break that is awkward to type."""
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
    import json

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


def _schema(inline_or_path: str) -> Any:
    import json

    from unembed.cli.fences import without_fence

    is_inline = inline_or_path.lstrip().startswith("{")
    try:
        schema = json.loads(inline_or_path if is_inline else without_fence(read_file(Path(inline_or_path))))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"The JSON schema is not valid JSON ({error}).") from error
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


# The settings that are typed otherwise than they are given in Python: how to read each, and what to say in its help.
_TYPED: dict[str, tuple[Callable[[Any], Any], str]] = {
    "stop": (lambda texts: list(map(unescaped, texts)), ESCAPES_HELP),
    "logit_bias": (_biases, r"For example, ' mat=-5', '\n=2' or '198=-inf'."),
    "replace": (_replacements, "FILE is .npy or .safetensors, as in 9.6:mean.npy."),
    "steer": (_steering_vectors, "FILE is .npy or .safetensors, and X scales it, as in 6:happy.npy:4."),
    "template_vars": (_variables, "For example, enable_thinking=false."),
    "json_schema": (_schema, "Give a file, or the schema itself."),
    "grammar": (_grammar, "Give a file, or the grammar itself."),
}


class SettingOptions:
    """Annotates a command's parameter, which then gets those of these settings that were given."""

    def __init__(
        self,
        names: Iterable[str],
        help: Mapping[str, str] | None = None,
        panels: Mapping[str, str] | None = None,
        defaults: bool = True,
    ) -> None:
        """`help` and `panels` replace some settings' own. With `defaults`, the help says what they are."""
        self._names = list(names)
        self._help = help or {}
        self._panels = panels or {}
        self._shows_defaults = defaults

    def _help_for(self, name: str) -> str:
        declared = _DECLARED[name]
        sentences = [self._help.get(name, declared.help)]
        if name in _TYPED:
            sentences.append(_TYPED[name][1])
        if declared.kind.on_command_line == list[str]:
            sentences.append("Repeatable.")
        is_plain_value = type(declared.default) in (int, float, str) and declared.default not in (0, 1)
        if is_plain_value and name not in self._help and (self._shows_defaults or name in RUNTIME):
            sentences.append(f"Default: {declared.default}.")
        return " ".join(filter(None, sentences))

    def annotations(self) -> dict[str, Any]:
        annotations = {}
        for name in self._names:
            declared = _DECLARED[name]
            flags = declared.flags or ["--" + name.replace("_", "-")]
            env = name.upper() if declared.env else None
            panel = self._panels.get(name, _PANELS[declared.group])
            about = option(panel, self._help_for(name), *flags, env=env, metavar=declared.kind.metavar)
            annotations[name] = Annotated[declared.kind.on_command_line | None, about]
        return annotations

    @staticmethod
    def parse(**typed: Any) -> dict[str, Any]:
        given = {name: value for name, value in typed.items() if value is not None}
        return {name: _TYPED[name][0](value) if name in _TYPED else value for name, value in given.items()}
