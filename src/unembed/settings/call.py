"""Declares the settings of one call, such as sampling, stopping and constraints."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from unembed.errors import InputError, SettingError
from unembed.settings.declaring import (
    BIASES,
    PROMPTS,
    SCHEMA,
    SITE_VALUES,
    SITES,
    SWITCH,
    TEXTS,
    VARIABLES,
    declarations,
    integer,
    number,
    setting,
    text,
)
from unembed.settings.tools import TOOL_CHOICE, TOOLS, CallRules, Tool, call_rules

PLAIN_MAX_TOKENS = 128
MAX_TEXT_CHARACTERS = 8 << 20  # No text may have more characters than this.
SEED_COUNT = 2**64  # Seeds wrap around at this number.
_PROBABILITY = number(5e-324, 1, "above 0 and at most 1")
_SIGNED_NUMBER = number(-1e6, 1e6, "a number from -1e6 to 1e6")
_NON_NEGATIVE = number(0, 1e6, "a number from 0 to 1e6")
_prompt = partial(setting, "prompt")
_intervention = partial(setting, "intervention")
_length = partial(setting, "length")
_tools = partial(setting, "tools")
_constraint = partial(setting, "constraint")
_sampling = partial(setting, "sampling", env=True)
_penalty = partial(setting, "penalty", env=True)


@dataclass(frozen=True)
class Settings:
    """Holds the settings of one call. Each field declares its group, default, type and help."""

    chat: bool | None = _prompt(None, SWITCH, "Send the text as a user's message, using the model's chat template.")
    system: str | None = _prompt(
        None, text("TEXT"), "A system message, which tells the model how to behave. Turns chat on.", "--system", "-s"
    )
    think: bool | None = _prompt(
        None,
        SWITCH,
        "Let a reasoning model think before it answers. By default, the chat template decides, "
        "but thinking is off when an answer is scored, constrained or inspected.",
    )
    tools: tuple[Tool, ...] = _prompt(
        (), TOOLS, "Tools that the model may call, defined as in OpenAI's API. None is ever run. Turns chat on."
    )
    template_vars: Mapping[str, Any] = _prompt(
        {}, VARIABLES, "Set variables that the chat template reads.", "--template-var"
    )
    bos: bool | None = _prompt(
        None, SWITCH, "Add or omit the beginning-of-sequence (BOS) token. The default depends on the model."
    )

    ablate: tuple[str, ...] = _intervention(
        (),
        SITES,
        "Ablation: set the activations at a site to zero. A site is a head (9.6 is layer 9, head 6), a layer's "
        "attention or MLP (9.attn, 9.mlp), a neuron (9.n123), or the residual stream after a layer (9). Add @4 or "
        "@-1 for one position. Numbers start at 0.",
    )
    mean_from: tuple[Any, ...] = _intervention(
        (), PROMPTS, "Mean ablation: set an ablated site to its mean over these prompts, and not to zero."
    )
    replace: Mapping[str, Any] = _intervention(
        {}, SITE_VALUES, "Activation patching: replace the activations at a site."
    )
    steer: Mapping[str, Any] = _intervention(
        {}, SITE_VALUES._replace(metavar="SITE:FILE:X"), "Add a steering vector to the activations at a site."
    )

    max_tokens: int | None = _length(
        None,
        integer(),
        f"The most tokens to generate. Default: {PLAIN_MAX_TOKENS}, or no limit for a chat answer or a choice.",
        "--max-tokens",
        "-n",
        env=True,
    )
    think_tokens: int | None = _length(
        None, integer(), "End a reasoning model's thinking after this many tokens. 0 turns thinking off."
    )
    stop: tuple[str, ...] = _length((), TEXTS, "Stop at this text, and leave it out.")
    ignore_eos: bool = _length(False, SWITCH, "Keep generating after the end-of-sequence (EOS) token.")
    slide: bool = _length(
        False, SWITCH, "Context shift: when the model's context is full, drop its older half and keep generating."
    )

    choice: tuple[str, ...] = _constraint(
        (), TEXTS, "Allow only these texts as the output. The likeliest wins, unless a sampling setting is given."
    )
    regex: str | None = _constraint(None, text("PATTERN"), "Generate text that matches this regular expression.")
    json_schema: Mapping[str, Any] | None = _constraint(None, SCHEMA, "Generate JSON that follows this JSON Schema.")
    grammar: str | None = _constraint(None, text("LARK"), "Generate text that follows this Lark grammar.")

    tool_choice: str | Mapping[str, Any] = _tools(
        "auto", TOOL_CHOICE, "Whether the model calls a tool: auto, none, required, or the name of the one to call."
    )
    parallel_tool_calls: bool = _tools(True, SWITCH, "Allow several tool calls in one answer. Default: on.")

    temperature: float = _sampling(
        0.8,
        _NON_NEGATIVE,
        "Divide the logits by this. Higher is more random, and 0 always takes the likeliest token (greedy).",
        "--temperature",
        "--temp",
        "-t",
    )
    top_k: int = _sampling(40, integer(), "Sample from only this many of the likeliest tokens; 0 turns it off.")
    top_p: float = _sampling(
        0.95,
        _PROBABILITY,
        "Nucleus sampling: keep the likeliest tokens whose probabilities add up to this. 1 turns it off.",
    )
    min_p: float = _sampling(
        0.0,
        number(0, 1, "from 0 to 1"),
        "Drop tokens whose probability is below this fraction of the likeliest token's.",
    )
    typical_p: float = _sampling(
        1.0,
        _PROBABILITY,
        "Typical sampling: keep the tokens whose surprisal is closest to the average, "
        "until their probabilities add up to this. 1 turns it off.",
    )

    repeat_penalty: float = _penalty(
        1.0,
        number(1e-6, 1e6, "a number from 1e-6 to 1e6"),
        "Repetition penalty: above 1, tokens already in the prompt or the output become less likely.",
    )
    presence_penalty: float = _penalty(
        0.0, _SIGNED_NUMBER, "Subtract this from the logit of every token that has already been generated."
    )
    frequency_penalty: float = _penalty(
        0.0, _SIGNED_NUMBER, "Subtract this from a token's logit for each time that it has been generated."
    )
    dry: float = _penalty(
        0.0,
        _NON_NEGATIVE,
        "DRY (don't repeat yourself): penalise tokens that would extend a repeated passage. Try 0.8.",
    )
    no_repeat_ngram: int = _penalty(0, integer(), "Never repeat a sequence of this many tokens; 0 turns it off.")
    logit_bias: Mapping[int | str, float] = _penalty(
        {}, BIASES, "Add a number to the logit of a token, which is named by its text or id.", env=False
    )

    seed: int | None = setting(
        "seed",
        None,
        integer(most=SEED_COUNT - 1, description="a whole number from 0 to 2^64 - 1"),
        "The random seed. The same seed gives the same text. Default: a new one each time.",
        env=True,
    )
    top: int = setting("top", 5, integer(), "How many of the likeliest tokens to show or record at each position.")
    speculate: bool = setting(
        "speed", True, SWITCH, "Use speculative decoding. The text is the same, only faster. Default: on."
    )

    def __post_init__(self) -> None:
        if len(self.constraints) > 1:
            raise SettingError(f"Give only one of `{self.constraints[0]}` and `{self.constraints[1]}`.")
        if self.constraints and (self.stop or self.ignore_eos):
            raise SettingError(f"`{self.constraints[0]}` can't be combined with `stop` or `ignore_eos`.")
        if self.tools and self.ignore_eos:
            raise SettingError("`tools` can't be combined with `ignore_eos`.")
        if self.slide and self.choice:
            raise SettingError("`choice` can't be combined with `slide`.")
        if self.slide and any("@" in site for name in INTERVENTIONS for site in getattr(self, name)):
            raise SettingError("With `slide`, positions move, so a site can't name one.")
        activations = [*self.steer.values(), *self.replace.values()]
        if self.slide and any(len(values) > 1 and values.ndim > 1 for values in activations):
            raise SettingError("With `slide`, `replace` and `steer` take one vector, not a row for each position.")

    @property
    def constraints(self) -> list[str]:
        return [name for name in CONSTRAINTS if getattr(self, name) not in (None, ())]

    @property
    def interventions(self) -> list[str]:
        """Describe each intervention as results list it, such as `ablate 9.6`."""
        verbs = {"ablate": "mean-ablate"} if self.mean_from else {}
        return [f"{verbs.get(name, name)} {site}" for name in INTERVENTIONS for site in getattr(self, name)]

    @property
    def sampler_steps(self) -> list[str]:
        """Describe, in order, the settings that make the sampling distribution differ from the model's own."""
        neutral = {name: SETTINGS[name].default for name in SAMPLER_SETTINGS} | UNFILTERED
        names = [*PENALTIES, *CONSTRAINTS, *(names_in("sampling") if self.temperature else ["temperature"])]
        return described({name: value for name in names if (value := getattr(self, name)) != neutral[name]})

    @property
    def is_chat(self) -> bool:
        """Return whether a plain text is sent as a user's message."""
        return self.system is not None or bool(self.tools) if self.chat is None else self.chat

    @property
    def call_rules(self) -> CallRules:
        return call_rules(self.tools, self.tool_choice, self.parallel_tool_calls)

    @property
    def takes_likeliest_choice(self) -> bool:
        """Return whether whole choices are ranked, rather than sampled one token at a time."""
        unpenalised = all(getattr(self, name) == SETTINGS[name].default for name in PENALTIES)
        return bool(self.choice) and self.temperature == 0 and unpenalised

    def seed_or_random(self) -> int:
        return int.from_bytes(os.urandom(4)) if self.seed is None else self.seed

    def updated(self, changes: Mapping[str, Any]) -> Settings:
        return replace(self, **checked(changes))


SETTINGS = declarations(Settings)


def names_in(*groups: str) -> list[str]:
    return [name for name, declared in SETTINGS.items() if declared.group in groups]


CONSTRAINTS = names_in("constraint")
INTERVENTIONS = [name for name in names_in("intervention") if name != "mean_from"]  # These name sites.
PENALTIES = names_in("penalty")
SAMPLER_SETTINGS = names_in("sampling", "penalty", "constraint")
# These list the settings that apply to each kind of call. All settings apply to generating.
SCORING = names_in("prompt", "intervention", "top")
COMPARING = names_in("prompt", "top")
TOKENIZING = names_in("prompt")
ALL_BUT_CHAT = [name for name in SETTINGS if name != "chat"]  # A chat command or route sets `chat` itself.
INSPECTING = EXPLORING = names_in("prompt", "intervention", "constraint", "sampling", "penalty", "seed", "top")
UNFILTERED: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}  # These give the model's own distribution.


def described(settings: Mapping[str, Any]) -> list[str]:
    """Describe each setting as views list it: by its name, and its value if that is a number, as in `top-k 40`."""
    dashed = {name.replace("_", "-"): value for name, value in settings.items()}
    return [f"{name} {value:g}" if isinstance(value, int | float) else name for name, value in dashed.items()]


def checked(given: Mapping[str, Any], allowed: Collection[str] = SETTINGS) -> dict[str, Any]:
    """Validate settings and convert them to plain types. None and an empty `choice` count as not given."""
    values = {}
    for name, value in given.items():
        if name not in allowed:
            problem = f"The setting {name!r} doesn't apply here" if name in SETTINGS else f"No setting {name!r}"
            raise InputError(f"{problem}. The settings are {', '.join(allowed)}.")
        if value is not None:
            values[name] = SETTINGS[name].check(value)
    if values.get("choice") == ():
        del values["choice"]
    return values


def overridden(weaker: Mapping[str, Any], stronger: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two sets of checked settings. A constraint in `stronger` replaces one of any kind in `weaker`."""
    dropped = CONSTRAINTS if any(name in stronger for name in CONSTRAINTS) else []
    merged = {name: value for name, value in weaker.items() if name not in dropped} | dict(stronger)
    if ("system" in stronger or stronger.get("tools")) and "chat" not in stronger:
        merged.pop("chat", None)
    if "template_vars" in weaker and "template_vars" in stronger:
        merged["template_vars"] = {**weaker["template_vars"], **stronger["template_vars"]}
    return merged
