"""Fills in the settings that a caller leaves out, from the model's generation_config.json and then our defaults."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from unembed.errors import CheckpointError, InputError
from unembed.settings.call import CONSTRAINTS, PENALTIES, Settings, checked, names_in
from unembed.settings.declaring import SWITCH

log = logging.getLogger(__name__)
_SAMPLING = names_in("sampling")
# This maps the fields of generation_config.json that are obeyed to the settings' names.
OBEYED = {name: name for name in (*_SAMPLING, "presence_penalty", "frequency_penalty")} | {
    "max_new_tokens": "max_tokens",
    "repetition_penalty": "repeat_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "stop_strings": "stop",
}
# These fields change the text in Transformers or llama.cpp, but not here. Each has the value at which it does nothing.
IGNORED: dict[str, Any] = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "max_length": 20,  # Transformers writes this for "not set".
    "max_time": None,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "force_words_ids": [],
    "constraints": [],
    "token_healing": False,
    "dola_layers": None,
    "watermarking_config": None,
    "mirostat": 0,
    "xtc_probability": 0,
}


class Defaults:
    """Holds the settings from a model's generation_config.json, which is given as `config`.

    `source` is what messages call it, since a GGUF file has the same settings in another form.
    """

    def __init__(
        self, config: Mapping[str, Any], vocab: int, max_positions: int, source: str = "generation_config.json"
    ) -> None:
        self._source = source
        self._is_greedy = config.get("do_sample") is False
        self._ignored = [name for name, neutral in IGNORED.items() if config.get(name) not in (None, neutral)]
        if isinstance(config.get("max_length"), int) and config["max_length"] >= max_positions:
            self._ignored = [name for name in self._ignored if name != "max_length"]
        values = {ours: config.get(theirs) for theirs, ours in OBEYED.items()}
        if values["top_k"] == -1:  # vLLM writes this for "off".
            values["top_k"] = 0
        try:
            self._values = checked(values)
            banned = list(config.get("suppress_tokens") or [])
            words = config.get("bad_words_ids") or []
            banned += [word[0] for word in words if len(word) == 1]
            self._bans = {token: -math.inf for token in banned if 0 <= token < vocab}
        except (InputError, TypeError) as error:
            raise CheckpointError(f"In the model's {source}: {error}") from error
        if any(len(word) > 1 for word in words):
            self._ignored.append("bad_words_ids of several tokens")

    def _warn_once(self) -> None:
        ignored, self._ignored = self._ignored, []
        if ignored:
            log.warning("Ignoring these fields of the model's %s: %s.", self._source, ", ".join(ignored))

    def settings(
        self, given: Mapping[str, Any], sampling: bool | None = None, fallback: Mapping[str, Any] = {}
    ) -> Settings:
        """Complete the settings in `given`, which must have been checked.

        `sampling` turns sampling on even if the model or a choice would be greedy. `fallback` replaces our defaults.
        """
        self._warn_once()
        values = dict(self._values)
        if any(name in given for name in CONSTRAINTS):
            for name in ("stop", "no_repeat_ngram"):  # These could keep a constraint from being met.
                values.pop(name, None)
        if given.get("ignore_eos"):
            values.pop("stop", None)  # Ollama's models list their end tokens here too.
        if given.get("tools"):
            values.pop("no_repeat_ngram", None)  # A call repeats what the prompt says about its tool.
        if sampling is not None:
            SWITCH.check("sampling", sampling)
        sampling = sampling or any(name in given for name in _SAMPLING)
        if sampling and not values.get("temperature", True):
            del values["temperature"]
        if self._is_greedy and not sampling:
            values["temperature"] = 0.0
        values = {**fallback, **values, **given}

        penalised = any(name in given for name in PENALTIES)
        if "choice" in given and not penalised and (not sampling or given.get("temperature") == 0):
            values["temperature"] = 0.0  # Take the likeliest choice, by the model's own probabilities.
            return Settings(**{name: value for name, value in values.items() if name not in PENALTIES})
        if self._bans:
            values["logit_bias"] = self._bans | values.get("logit_bias", {})
        return Settings(**values)
