"""Tests which settings come from a model's generation_config.json, and which from its caller."""

import logging

import pytest
import transformers
from support.checkpoints import edit_json
from support.running import run, run_json

import unembed
from unembed.settings.call import Settings, checked
from unembed.settings.defaults import IGNORED, OBEYED


def configured(folder, **fields):
    edit_json(folder / "generation_config.json", **fields)
    return unembed.load(folder)


def test_asking_for_sampling_turns_it_on(folder):
    model, options = configured(folder, do_sample=False), ("generate", "The", "-m", folder, "-n", 12, "--seed", 1)
    greedy = model.generate("The", max_tokens=12, temperature=0).text
    assert run_json(*options)["text"] == greedy
    for asked in (["--top-p", 0.9], ["--top-k", 30], ["--samples", 1]):
        assert run_json(*options, *asked)["text"] != greedy
    assert len(set(run(*options, "--samples", 3, "--format", "json").out.split('"text": ')[1:])) == 3
    assert len({result.text for result in model.samples("The", 3, max_tokens=12)}) == 3


def test_suppressed_tokens_and_stop_strings_are_obeyed(folder, model):
    first, second, third = (each.id for each in model.inspect("The").positions[0].top_logprobs[:3])
    banning = configured(folder, suppress_tokens=[first], bad_words_ids=[[second]], stop_strings=["q"])
    assert banning.generate("The", temperature=0, logit_bias={0: -1}).tokens[0].id == third
    assert banning.generate("The", logit_bias={"q": 99}).finish_reason == "stop"
    assert banning.generate("The", regex="qq").text == "qq"


def test_what_is_not_obeyed_is_named_once(folder, caplog):
    model = configured(folder, num_beams=4, min_new_tokens=0, bad_words_ids=[[5, 6]], max_length=400, use_cache=False)
    with caplog.at_level(logging.WARNING):
        model.generate("The")
        model.generate("The")
    [message] = caplog.messages
    assert message.endswith("generation_config.json: num_beams, bad_words_ids of several tokens.")


def test_every_field_that_transformers_knows_is_obeyed_named_or_leaves_the_text_alone():
    harmless = (
        "output_",
        "assistant_",
        "cache",
        "compile",
        "_token_id",
        "batching",
        "transformers_version",
        "lookbehind",
    )
    harmless += ("_from_model", "return_", "is_assistant", "prefill", "low_memory", "speculation", "use_mtp")
    harmless += ("prompt_lookup", "max_matching_ngram", "renormalize", "remove_invalid")
    only_for_beams = {"early_stopping", "length_penalty", "diversity_penalty"}
    handled = {*OBEYED, *IGNORED, "do_sample", "suppress_tokens", "bad_words_ids", *only_for_beams}
    fields = transformers.GenerationConfig().to_dict()
    assert [name for name in fields if name not in handled and not any(part in name for part in harmless)] == []


@pytest.mark.parametrize("name", ["generate", "inspect-logits", "score", "explore"])
def test_each_command_takes_what_applies_to_it_from_a_preset_that_has_everything(tiny, tmp_path, name):
    (tmp_path / "all.toml").write_text(
        f"model = '{tiny}'\nmax_tokens = 2\nstop = 'x'\ntop-k = 3\nbos = true\nthreads = 1"
    )
    done = run("unembed", name, "The", "--config", tmp_path / "all.toml", status=2 if name == "explore" else 0)
    assert done.out or "must be a terminal" in done.err


def test_slide_rejects_a_steering_matrix_even_if_the_same_site_is_replaced():
    given = {"slide": True, "steer": {"1": [[1.0], [2.0]]}, "replace": {"1": [0.0]}}
    with pytest.raises(unembed.InputError, match="one vector"):
        Settings(**checked(given))
