"""Constrained decoding follows real-world JSON schemas and Lark grammars."""

import json
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.running import run

import unembed
from unembed.decoding.constraints.schemas import enforceable
from unembed.settings.call import Settings


class Address(pydantic.BaseModel):
    zip: Annotated[str, pydantic.Field(max_length=3)]
    refund: bool = False


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    owner: Dog | None = None


class Order(pydantic.BaseModel):
    address: Address
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


FLAG = {"type": "boolean"}
A, B = ({"type": "object", "properties": {name: FLAG}, "required": [name]} for name in "ab")


def generated(model, schema, seed=0, **settings):
    return json.loads(model.generate("The", json_schema=schema, seed=seed, max_tokens=390, **settings).text)


@given(seed=st.integers(0, 10**6))
def test_a_pydantic_model_gets_its_own_keys_and_no_others(model, seed):
    order = generated(model, Order.model_json_schema(), seed, logit_bias={",": 5})
    assert Order.model_validate(order, extra="forbid")


@pytest.mark.parametrize(
    ("schema", "fits", "does_not_fit"),
    [
        (A, [{"a": True}], [{"a": True, "b": True}]),
        (A | {"additionalProperties": True}, [{"a": True, "b": 1}], []),
        (A | {"patternProperties": {"^x": FLAG}}, [{"a": True, "x": True}], []),
        (A | {"required": ["a", "c"]}, [{"a": True, "c": 1}], [{"a": True, "c": 1, "d": 1}]),
        ({"type": "object"}, [{"any": 1}], []),
        ({"allOf": [A, B]}, [{"a": True, "b": True}], [{"a": True, "b": True, "c": 1}]),
        ({"anyOf": [A, B]}, [{"a": True}, {"b": True}], [{"a": True, "b": True}]),
        (A | {"oneOf": [B]}, [{"a": True, "b": True}], [{"a": True, "b": True, "c": 1}]),
        (A | {"$ref": "#/$defs/b", "$defs": {"b": B}}, [{"a": True, "b": True}], [{"a": True, "b": True, "c": 1}]),
        ({"type": "array", "items": A}, [[{"a": True}]], [[{"a": True, "b": True}]]),
        ({"properties": {"properties": A}}, [{"properties": {"a": True}}], [{"properties": {"a": True, "b": 1}}]),
        ({"const": {"properties": {"a": 1}}}, [{"properties": {"a": 1}}], []),
        ({"properties": {"a": FLAG}}, [{"a": True}], ["a string"]),
        ({"properties": {"o": {"$ref": "#/$defs/a"}}, "$defs": {"a": A}, "nullable": True}, [{"o": {"a": True}}], []),
        (
            {"allOf": [{"properties": {"o": A}}, {"properties": {"o": B}}]},
            [{"o": {"a": True, "b": True}}],
            [{"o": {"a": True, "b": True, "c": 1}}],
        ),
        (A | {"nullable": True}, [None, {"a": True}], [1]),
    ],
)
def test_an_object_with_properties_is_closed_unless_the_schema_opens_it(model, schema, fits, does_not_fit):
    validator = jsonschema.Draft202012Validator(enforceable(schema))
    assert [validator.is_valid(value) for value in fits + does_not_fit] == [True] * len(fits) + [False] * len(
        does_not_fit
    )
    assert model.generate("The", json_schema=schema, max_tokens=1).tokens


@pytest.mark.parametrize(
    "wrapped",
    [
        {"name": "flags", "strict": True, "schema": A},
        {"type": "json_schema", "json_schema": {"name": "flags", "schema": A}},
        {"type": "function", "function": {"name": "flags", "parameters": A}},
        {"name": "flags", "description": "Some flags", "input_schema": A},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "flags", "schema": A}}},
    ],
)
def test_a_schema_is_taken_out_of_an_apis_wrapper(model, wrapped):
    assert generated(model, wrapped) == generated(model, A)


def test_large_and_loosely_written_schemas_work(model):
    many = {"type": "object", "properties": {f"key{i}": FLAG for i in range(500)}, "minProperties": 0}
    assert set(generated(model, many, logit_bias={"}": 4})) <= set(many["properties"])
    assert generated(model, {"enum": [f"label {i}" for i in range(2000)]}).startswith("label")
    assert len(generated(model, {"type": "string", "maxLength": 5.0})) <= 5
    assert isinstance(generated(model, pydantic.TypeAdapter(Path).json_schema() | {"maxLength": 4}), str)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"title": "string", "description": "string"}, "no keyword"),
        ({"type": "object", "year": "integer"}, 'under "properties"'),
        ({"type": "array", "min_items": 2}, "'minItems'"),
        ({"type": "integer", "ge": 1}, "'minimum'"),
        ({"type": "string", "choices": ["a"]}, "'enum'"),
        ({"oneOf": [{"type": "object", "properties": {"a": FLAG}}] * 2}, 'Use "anyOf"'),
        ({"$ref": "other.json"}, "points outside"),
    ],
)
def test_a_schema_that_would_not_do_what_it_seems_to_is_rejected(model, schema, message):
    with pytest.raises(unembed.InputError, match=message):
        model.generate("The", json_schema=schema)


def test_a_digit_is_an_ascii_digit(model):
    assert model.generate("The", regex=r"\d{40}", seed=1, temperature=9, top_k=0).text.isascii()


def test_a_key_generated_twice_in_an_open_object_is_an_error(scripted):
    model = unembed.load(scripted("The", '{"a": 1, "a": 2}'))
    with pytest.raises(unembed.UnembedError, match="the key 'a' twice"):
        model.generate("The", json_schema={"type": "object"})


def test_a_schema_file_may_be_fenced(tiny, tmp_path):
    (tmp_path / "schema").write_text(f"```json\r\n{json.dumps(A, indent=2)}\r\n```\r\n")
    assert set(json.loads(run("generate", "The", "-m", tiny, "--json-schema", tmp_path / "schema").out)) == {"a"}


SUMS = 'start: term ("+" term)~0..3\nterm: DIGIT | "(" DIGIT "*" DIGIT ")"  // not <|end|>\nDIGIT: /\\d/\n'


@given(seed=st.integers(0, 999), prompt=st.sampled_from(["The", "The "]))
def test_a_grammar_is_followed(model, seed, prompt):
    text = model.generate(prompt, grammar=SUMS, seed=seed).text
    assert 0 <= eval(text) <= 4 * 81
    assert " " not in text


def test_a_grammar_comes_inline_or_from_a_file_and_can_name_tokens(tiny, tmp_path):
    (tmp_path / "one.lark").write_text(grammar := 'start: "a" <|end|> "<|eot|>"')
    for source in (grammar, tmp_path / "one.lark"):
        assert run("generate", "The", "-m", tiny, "--grammar", source).out == "a<|end|><|eot|>\n"


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DICTIONARY = {"type": "object", "additionalProperties": {"type": "integer"}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, "a.b@c.de", "a..b@c.de"),
        ({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-1.5", "-."),
        ({"type": "string", "pattern": r"^(?=.{2,3}$)[a-z]+$"}, "abc", "abcd"),
        ({"type": "string", "format": "cuid2", "pattern": "^[0-9a-z]+$"}, "a1", "A"),
        ({"type": "string", "pattern": ZOD_EMAIL}, "a.b@c.de", ".a@c.de"),
        ({"type": "string", "format": "date", "pattern": "^(?=2024-)"}, "2024-01-01", "2023-01-01"),
        ({"type": "string", "format": "base64", "pattern": "^Y"}, "YQ==", "Y?"),
        (DICTIONARY | {"propertyNames": {"format": "date"}}, {"2024-01-31": 1}, {"2024-02-30": 1}),
        ({"type": "string", "format": "base64"}, "YQ==", "Y"),
        (DICTIONARY | {"propertyNames": {"type": "string"}}, {"any": 1}, {"any": "x"}),
        (DICTIONARY | {"propertyNames": {"enum": ["x", "y"]}}, {"y": 1}, {"z": 1}),
        (DICTIONARY | {"propertyNames": {"pattern": "^a+$"}}, {"aa": 1}, {"b": 1}),
        (DICTIONARY | {"propertyNames": {"minLength": 2}}, {"ab": 1}, {"a": 1}),
        ({"type": "array", "items": {"not": {}}}, [], [1]),
    ],
)
def test_what_schema_libraries_write_is_enforced(model, schema, good, bad):
    def is_allowed(value):
        processor = model.logits_processor("The", Settings(json_schema=schema))
        ids = [model.tokenizer.token_bytes.search(bytes([byte]), ())[0] for byte in json.dumps(value).encode()]
        return all(processor.constraint.allowed(ids[:i])[token] for i, token in enumerate(ids))

    assert (is_allowed(good), is_allowed(bad)) == (True, False)
