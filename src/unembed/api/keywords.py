"""The keyword arguments that the API's calls share, typed so that editors and notebooks can complete them.

Type checkers read these classes through `Unpack`. Their checks and descriptions are declared in `settings/`.
"""

import inspect
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict, get_args

from unembed.prompts import Prompt
from unembed.settings.call import SETTINGS
from unembed.settings.runtime import RUNTIME

type Sites = str | int | Sequence[str | int]
type ProgressCallback = Callable[[int, int], None]  # It is given the amount done and the total.


class LoadKeywords(TypedDict, total=False):
    adapter: str | os.PathLike[str] | None
    tokenizer: str | os.PathLike[str] | None
    draft: str | os.PathLike[str] | None
    backend: Literal["auto", "kernels", "torch"]
    device: str
    threads: int | None
    quantize: Literal["none", "int8"]
    compile: bool
    prefix_cache: int | None


class PromptKeywords(TypedDict, total=False):
    chat: bool | None
    system: str | None
    think: bool | None
    tools: Sequence[Mapping[str, Any]] | None
    template_vars: Mapping[str, Any] | None
    bos: bool | None


class CompareKeywords(PromptKeywords, total=False):
    top: int | None


class ScoreKeywords(CompareKeywords, total=False):
    ablate: Sites | None
    mean_from: Sequence[Prompt] | None
    replace: Mapping[Any, Any] | None
    steer: Mapping[Any, Any] | None


class SamplingKeywords(ScoreKeywords, total=False):
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    repeat_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    dry: float | None
    no_repeat_ngram: int | None
    logit_bias: Mapping[Any, float] | None
    seed: int | None
    choice: Sequence[str] | None
    regex: str | None
    json_schema: Mapping[str, Any] | None
    grammar: str | None


class GenerateKeywords(SamplingKeywords, total=False):
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    max_tokens: int | None
    think_tokens: int | None
    stop: Sequence[str] | None
    ignore_eos: bool | None
    slide: bool | None
    speculate: bool | None


class InspectKeywords(SamplingKeywords, total=False):
    tokens: Sequence[str | int] | None
    versus: str | None
    positions: Literal["last", "all"] | None
    layers: bool | None
    explain: bool | None
    heads: bool | None
    attention: Sites | None
    experts: bool | None
    sweep: str | None
    sweep_site: Literal["attn", "mlp"] | None
    patch_from: Prompt | None
    noise: bool | None
    subject: str | None
    to: Sites | None
    why: bool | None
    sites: Sites | None
    logits: bool | None


def expand_keywords[Function: Callable[..., Any]](function: Function) -> Function:
    """List each key of a function's `**settings: Unpack[...]` in its signature and its docstring.

    Notebooks and `help()` read those at run time, and don't follow `Unpack`.
    """
    signature = inspect.signature(function)
    *parameters, variadic = signature.parameters.values()
    [keywords] = get_args(variadic.annotation)
    lines = []
    for name, annotation in keywords.__annotations__.items():
        default = RUNTIME[name].default if name in RUNTIME else None  # a call's defaults can depend on the model
        parameters.append(inspect.Parameter(name, variadic.KEYWORD_ONLY, default=default, annotation=annotation))
        if declaration := SETTINGS.get(name) or RUNTIME.get(name):
            lines.append(f"{name}: {declaration.help}")
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    function.__doc__ = f"{(function.__doc__ or '').rstrip()}\n\nSettings:\n{textwrap.indent('\n'.join(lines), '    ')}"
    return function
