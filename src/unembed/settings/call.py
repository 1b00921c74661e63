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
        None, SWITCH, "prompt", "Make the text a user's message, with the model's chat template.", "--chat/--no-chat"
    )
    system: str | None = setting(None, text("TEXT"), "prompt", "A system message. Implies chat.", "--system", "-s")
    think: bool | None = setting(
        None,
        SWITCH,
        "prompt",
        "Let a reasoning model think first. Default: off where an answer is scored, constrained or inspected.",
        "--think/--no-think",
    )
    template_vars: Mapping[str, Any] = setting(
        {}, VARIABLES, "prompt", "Variables for the chat template.", "--template-var"
    )
    bos: bool | None = setting(None, SWITCH, "prompt", "Force or leave out the start token.", "--bos/--no-bos")

    # What is changed inside the model.
    ablate: tuple[str, ...] = setting(
        (), SITES, "intervention", "Zero a head (9.6), 9.attn, 9.mlp, or the stream after a block (9), counted from 0."
    )
    replace: Mapping[str, Any] = setting({}, SITE_VALUES, "intervention", "Give a site these values.")
    steer: Mapping[str, Any] = setting(
        {}, SITE_VALUES._replace(metavar="SITE:FILE:X"), "intervention", "Add a vector to a site."
    )

    # Where the text ends.
    max_tokens: int | None = setting(
        None,
        whole(),
        "length",
        f"The most tokens to write. Default: {PLAIN_MAX_TOKENS}, but a chat answer or a choice runs to its end.",
        "--max-tokens",
        "-n",
        env=True,
    )
    stop: tuple[str, ...] = setting((), TEXTS, "length", "End before this text.")
    ignore_eos: bool = setting(False, SWITCH, "length", "Go on past the model's end-of-text token.", "--ignore-eos")
    slide: bool = setting(
        False,
        SWITCH,
        "length",
        "Go on past the model's context, by forgetting its older half when it is full.",
        "--slide",
    )

    # What the text may be.
    choice: tuple[str, ...] = setting(
        (), TEXTS, "constraint", "Write one of these: the most likely, unless sampling is asked for."
    )
    regex: str | None = setting(None, text("PATTERN"), "constraint", "Write a match of this pattern.")
    json_schema: Mapping[str, Any] | None = setting(None, SCHEMA, "constraint", "Write JSON that fits this schema.")
    grammar: str | None = setting(None, text("LARK"), "constraint", "Write a sentence of this Lark grammar.")

    # How a token is drawn.
    temperature: float = setting(
        0.8, _STRENGTH, "sampling", "Divides the logits; 0 is greedy.", "--temperature", "--temp", "-t", env=True
    )
    top_k: int = setting(40, whole(), "sampling", "Keep the N best tokens; 0 is off.", env=True)
    top_p: float = setting(0.95, _SHARE, "sampling", "Keep the fewest tokens that hold this mass.", env=True)
    min_p: float = setting(
        0.0, number(0, 1, "from 0 to 1"), "sampling", "Drop tokens under this share of the best.", env=True
    )
    typical_p: float = setting(
        1.0, _SHARE, "sampling", "Keep this mass of the tokens whose surprisal is nearest the entropy.", env=True
    )

    # What changes the logits first.
    repeat_penalty: float = setting(
        1.0,
        number(1e-6, 1e6, "a number from 1e-6 to 1e6"),
        "penalty",
        "Above 1, weakens tokens of the prompt and the text.",
        env=True,
    )
    presence_penalty: float = setting(
        0.0, _AMOUNT, "penalty", "Taken once from each generated token's logit.", env=True
    )
    frequency_penalty: float = setting(0.0, _AMOUNT, "penalty", "The same, for each time it was generated.", env=True)
    dry: float = setting(
        0.0, _STRENGTH, "penalty", "Weakens tokens that would lengthen a repeated passage. Try 0.8.", env=True
    )
    no_repeat_ngram: int = setting(0, whole(), "penalty", "Never repeat a run of N tokens; 0 is off.", env=True)
    logit_bias: Mapping[int | str, float] = setting({}, BIASES, "penalty", "Add to a token's logit, by text or id.")

    seed: int | None = setting(
        None,
        whole(most=SEEDS - 1, wanted="a whole number from 0 to 2^64 - 1"),
        "seed",
        "Makes a run repeatable. Default: random.",
        env=True,
    )
    top: int = setting(5, whole(), "top", "Candidates shown or recorded a token.")
    speculate: bool = setting(
        True, SWITCH, "speed", "Draft ahead, for the same text sooner. Default: on.", "--speculate/--no-speculate"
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
