import json
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.running import error_message, json_lines, run

from unembed.decoding.constraints.grammar import GrammarConstraint
from unembed.settings.call import Settings

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "dog"]}},
}
seeds, prompts = st.integers(0, 10**6), st.sampled_from(["The cat", "The cat ", ""])


@given(seed=seeds, prompt=prompts, choices=st.lists(st.text(min_size=1, max_size=6), min_size=1, max_size=4))
def test_a_choice_is_generated_exactly(model, seed, prompt, choices):
    result = model.generate(prompt, seed=seed, choice=choices)
    assert result.matched
    assert result.text in choices


@given(
    seed=seeds,
    prompt=prompts,
    pattern=st.sampled_from([r"\d{2,4}-[a-f]+", r"^(yes|no)\.?$", r" ?a/b\n[é🙂]{2}", r"x?"]),
)
def test_output_that_finishes_matches_the_pattern(model, seed, prompt, pattern):
    result = model.generate(prompt, seed=seed, regex=pattern, max_tokens=12)
    assert result.matched == (result.finish_reason != "length")
    assert not result.matched or re.fullmatch(pattern, result.text)


@given(seed=seeds, prompt=prompts)
def test_json_fits_its_schema(model, seed, prompt):
    jsonschema.validate(json.loads(model.generate(prompt, seed=seed, json_schema=SCHEMA, max_tokens=300).text), SCHEMA)


def test_a_rejected_proposal_leaves_no_trace_in_the_mask(model):
    flags = {"type": "array", "items": {"type": "boolean"}}
    settings = Settings(
        json_schema={"type": "array", "items": {"anyOf": [{"type": "boolean"}, flags, {"type": "null"}]}}
    )
    used, fresh = (
        GrammarConstraint.of(settings, model.prompts.encode_for_generation("", settings), model.tokenizer)
        for _ in range(2)
    )
    proposal, real = (model.tokenizer.encode(text) for text in ("[[false", "[[]"))
    for length in range(len(proposal) + 1):
        used.allowed(proposal[:length])
    assert (used.allowed(real) == fresh.allowed(real)).all()


def test_a_rows_own_constraint_replaces_the_shared_one(model):
    own, broken, shared = model.generate_batch(
        [{"prompt": "", "regex": "b"}, {"prompt": "", "regex": "\ud800"}, ""], choice=["a"]
    )
    assert (own.text, shared.text) == ("b", "a")
    assert "UTF-8" in str(broken)


def test_a_schema_from_a_file_or_inline_on_a_real_model(smollm, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA, indent=1), encoding="utf-8-sig")
    texts = [
        run("generate", "A person: ", "--seed", 1, "--json-schema", s).out
        for s in (tmp_path / "schema.json", json.dumps(SCHEMA))
    ]
    jsonschema.validate(json.loads(texts[0]), SCHEMA)
    assert texts[0] == texts[1]


def test_output_cut_short_does_not_pass_for_a_match(tiny):
    options = ("-m", tiny, "--regex", "[0-9]{9}", "-n", 2)
    assert "before the constraint was met" in run("generate", "a", *options, status=1).err
    assert json_lines(run("generate", "a", *options, "--format", "json", status=1).out)[0]["matched"] is False
    assert "constraint" in json_lines(run("generate", "--batch", *options, stdin="a", status=1).out)[0]["error"]
    assert "constraint" in run("generate", "a", "--samples", 2, *options, status=1).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--regex", "(a"], "unclosed group"),
        (["--regex", "a(?=b)"], "look-around"),
        (["--json-schema", '{"type": "wizard"}'], "wizard"),
        (["--json-schema", '{"type": "array", "uniqueItems": true}'], "a list rather than a set"),
        (["--json-schema", '{"years": "integer"}'], "has no keyword"),
        (["--json-schema", '{"properties": {"years": "integer"}}'], 'at /properties/years, "integer" is not a schema'),
        (["--json-schema", '{"type": "string", "maxlength": 3}'], "Did you mean 'maxLength'"),
        (["--json-schema", '{"type": "object", "a": {"type": "null"}}'], 'under "properties"'),
        (["--json-schema", '{"type": "string", "format": "colour"}'], "the format 'colour' can't be enforced"),
        (["--grammar", "start: nothing"], "nothing"),
        (["--json-schema", "{nope"], "not valid JSON"),
        (["--json-schema", "missing.json"], "Can't read missing.json"),
        (["--choice", "a", "--regex", "b"], "only one"),
        (["--choice", "a", "--stop", "b"], "--stop"),
    ],
)
def test_a_bad_constraint_is_rejected_before_the_model_runs(tiny, fresh_cache, options, message):
    assert message in error_message("generate", "a", "-m", tiny, *options)
    assert not list(fresh_cache.glob("model-*"))
