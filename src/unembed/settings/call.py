"""The settings of one call."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from unembed.errors import InputError, SettingError
from unembed.settings.declaring import (
    BIASES,
    SCHEMA,
    SITE_VALUES,
    SITES,
    SWITCH,
    TEXTS,
    VARIABLES,
    declarations,
    number,
    setting,
    text,
    whole,
)

PLAIN_MAX_TOKENS = 128
SEEDS = 2**64  # how many there are
_SHARE = number(5e-324, 1, "above 0 and at most 1")
_AMOUNT = number(-1e6, 1e6, "a number from -1e6 to 1e6")
_STRENGTH = number(0, 1e6, "a number from 0 to 1e6")


@dataclass(frozen=True)
class Settings:
    # How a prompt becomes ids.
    chat: bool | None = setting(
        None,
        SWITCH,
        "prompt",
        "Send the text as a user's message, using the model's chat template.",
        "--chat/--no-chat",
    )
    system: str | None = setting(
        None,
        text("TEXT"),
        "prompt",
        "A system message, which tells the model how to behave. Turns chat on.",
        "--system",
        "-s",
    )
    think: bool | None = setting(
        None,
        SWITCH,
        "prompt",
        "Let a reasoning model think before it answers. By default, the chat template decides, "
        "but thinking is off when an answer is scored, constrained or inspected.",
        "--think/--no-think",
    )
    template_vars: Mapping[str, Any] = setting(
        {}, VARIABLES, "prompt", "Set variables that the chat template reads.", "--template-var"
    )
    bos: bool | None = setting(
        None,
        SWITCH,
        "prompt",
        "Add or omit the beginning-of-sequence (BOS) token. The default depends on the model.",
        "--bos/--no-bos",
    )

    # What is changed inside the model.
    ablate: tuple[str, ...] = setting(
        (),
        SITES,
        "intervention",
        "Ablation: set the activations at a site to zero. A site is a head (9.6 is layer 9, head 6), a layer's "
        "attention or MLP (9.attn, 9.mlp), or the residual stream after a layer (9). Numbers start at 0.",
    )
    replace: Mapping[str, Any] = setting(
        {}, SITE_VALUES, "intervention", "Activation patching: replace the activations at a site."
    )
    steer: Mapping[str, Any] = setting(
        {},
        SITE_VALUES._replace(metavar="SITE:FILE:X"),
        "intervention",
        "Add a steering vector to the activations at a site.",
    )

    # Where the text ends.
    max_tokens: int | None = setting(
        None,
        whole(),
        "length",
        f"The most tokens to generate. Default: {PLAIN_MAX_TOKENS}, or no limit for a chat answer or a choice.",
        "--max-tokens",
        "-n",
        env=True,
    )
    stop: tuple[str, ...] = setting((), TEXTS, "length", "Stop at this text, and leave it out.")
    ignore_eos: bool = setting(
        False, SWITCH, "length", "Keep generating after the end-of-sequence (EOS) token.", "--ignore-eos"
    )
    slide: bool = setting(
        False,
        SWITCH,
        "length",
        "Context shift: when the model's context is full, drop its older half and keep generating.",
        "--slide",
    )

    # What the text may be.
    choice: tuple[str, ...] = setting(
        (),
        TEXTS,
        "constraint",
        "Allow only these texts as the output. The likeliest wins, unless a sampling setting is given.",
    )
    regex: str | None = setting(
        None, text("PATTERN"), "constraint", "Generate text that matches this regular expression."
    )
    json_schema: Mapping[str, Any] | None = setting(
        None, SCHEMA, "constraint", "Generate JSON that follows this JSON Schema."
    )
    grammar: str | None = setting(None, text("LARK"), "constraint", "Generate text that follows this Lark grammar.")

    # How a token is drawn.
    temperature: float = setting(
        0.8,
        _STRENGTH,
        "sampling",
        "Divide the logits by this. Higher is more random, and 0 always takes the likeliest token (greedy).",
        "--temperature",
        "--temp",
        "-t",
        env=True,
    )
    top_k: int = setting(
        40, whole(), "sampling", "Sample from only this many of the likeliest tokens; 0 turns it off.", env=True
    )
    top_p: float = setting(
        0.95,
        _SHARE,
        "sampling",
        "Nucleus sampling: keep the likeliest tokens whose probabilities add up to this; 1 turns it off.",
        env=True,
    )
    min_p: float = setting(
        0.0,
        number(0, 1, "from 0 to 1"),
        "sampling",
        "Drop tokens whose probability is below this fraction of the likeliest token's.",
        env=True,
    )
    typical_p: float = setting(
        1.0,
        _SHARE,
        "sampling",
        "Typical sampling: keep the tokens whose surprisal is closest to the average, "
        "until their probabilities add up to this.",
        env=True,
    )

    # What changes the logits first.
    repeat_penalty: float = setting(
        1.0,
        number(1e-6, 1e6, "a number from 1e-6 to 1e6"),
        "penalty",
        "Repetition penalty: above 1, tokens already in the prompt or the output become less likely.",
        env=True,
    )
    presence_penalty: float = setting(
        0.0,
        _AMOUNT,
        "penalty",
        "Subtract this from the logit of every token that has already been generated.",
        env=True,
    )
    frequency_penalty: float = setting(
        0.0,
        _AMOUNT,
        "penalty",
        "Subtract this from a token's logit for each time that it has been generated.",
        env=True,
    )
    dry: float = setting(
        0.0,
        _STRENGTH,
        "penalty",
        "DRY (don't repeat yourself): penalise tokens that would extend a repeated passage. Try 0.8.",
        env=True,
    )
    no_repeat_ngram: int = setting(
        0, whole(), "penalty", "Never repeat a sequence of this many tokens; 0 turns it off.", env=True
    )
    logit_bias: Mapping[int | str, float] = setting(
        {}, BIASES, "penalty", "Add a number to the logit of a token, which is named by its text or id."
    )

    seed: int | None = setting(
        None,
        whole(most=SEEDS - 1, wanted="a whole number from 0 to 2^64 - 1"),
        "seed",
        "The random seed. The same seed gives the same text. Default: a new one each time.",
        env=True,
    )
    top: int = setting(5, whole(), "top", "How many of the likeliest tokens to show or record at each position.")
    speculate: bool = setting(
        True,
        SWITCH,
        "speed",
        "Use speculative decoding. The text is the same, only faster. Default: on.",
        "--speculate/--no-speculate",
    )

    def __post_init__(self) -> None:
        if len(self.constraints) > 1:
            raise SettingError(f"Give only one of `{self.constraints[0]}` and `{self.constraints[1]}`.")
        if self.constraints and (self.stop or self.ignore_eos):
            raise SettingError(
                "A constraint decides where the text ends, so it doesn't go with `stop` or `ignore_eos`."
            )

        if self.slide and self.choice:
            raise SettingError("`choice` is judged in one context, so it doesn't go with `slide`.")
        if self.slide and any(
            len(values) > 1 and values.ndim > 1 for values in {**self.steer, **self.replace}.values()
        ):
            raise SettingError("`slide` moves positions, so with it `replace` and `steer` take only vectors.")

    @property
    def constraints(self) -> list[str]:
        return [name for name in CONSTRAINTS if getattr(self, name) not in (None, ())]

    @property
    def interventions(self) -> list[str]:
        """In words, as results name them."""
        return [f"{name} {site}" for name in INTERVENTIONS for site in getattr(self, name)]

    @property
    def sampler_steps(self) -> list[str]:
        """In words and in order, all that makes the odds of a draw differ from the model's own."""
        idle = {name: SETTINGS[name].default for name in RESHAPING} | UNFILTERED
        names = [*PENALTIES, *CONSTRAINTS, *(names_in("sampling") if self.temperature else ["temperature"])]
        active = {name.replace("_", "-"): value for name in names if (value := getattr(self, name)) != idle[name]}
        return [f"{name} {value:g}" if isinstance(value, int | float) else name for name, value in active.items()]

    @property
    def is_chat(self) -> bool:
        """Whether a plain text is a user's message."""
        return self.system is not None if self.chat is None else self.chat

    @property
    def takes_likeliest_choice(self) -> bool:
        """Whether whole choices are compared, rather than one token at a time."""
        unpenalised = all(getattr(self, name) == SETTINGS[name].default for name in PENALTIES)
        return bool(self.choice) and self.temperature == 0 and unpenalised

    def seed_or_random(self) -> int:
        return int.from_bytes(os.urandom(4)) if self.seed is None else self.seed

    def but(self, changes: Mapping[str, Any]) -> Settings:
        return replace(self, **checked(changes))


SETTINGS = declarations(Settings)


def names_in(*groups: str) -> list[str]:
    return [name for name, declared in SETTINGS.items() if declared.group in groups]


CONSTRAINTS = names_in("constraint")
INTERVENTIONS = names_in("intervention")
PENALTIES = names_in("penalty")
RESHAPING = names_in("sampling", "penalty", "constraint")
# What applies to each kind of call. All of them apply to generating.
SCORING = names_in("prompt", "intervention", "top")
COMPARING = names_in("prompt", "top")
TOKENIZING = names_in("prompt")
ALL_BUT_CHAT = [name for name in SETTINGS if name != "chat"]  # where the command or the route decides that
INSPECTING = EXPLORING = names_in("prompt", "intervention", "constraint", "sampling", "penalty", "seed", "top")
UNFILTERED: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}  # so the model's own distribution


def checked(given: Mapping[str, Any], allowed: Collection[str] = SETTINGS) -> dict[str, Any]:
    """The settings that are given, in plain types. None, or an empty list of choices, is not given."""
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
    """One source's checked settings over another's. A constraint replaces one of any kind."""
    dropped = CONSTRAINTS if any(name in stronger for name in CONSTRAINTS) else []
    merged = {name: value for name, value in weaker.items() if name not in dropped} | dict(stronger)
    if "system" in stronger and "chat" not in stronger:
        merged.pop("chat", None)
    if "template_vars" in weaker and "template_vars" in stronger:
        merged["template_vars"] = {**weaker["template_vars"], **stronger["template_vars"]}
    return merged


MAX_TEXT = 8 << 20  # characters in any text
