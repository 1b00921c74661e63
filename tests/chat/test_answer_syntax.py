"""Check that what is learned from a template agrees with it, and that the grammar and the parser agree too."""

import json
from itertools import pairwise

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chat_styles import (
    CLOCK,
    NATIVE,
    QUESTION,
    STYLES,
    WEATHER,
    calling,
    processor_for,
    their_text,
    tool,
)

import unembed
from unembed.chat.answer_parser import AnswerParser

PLAN = tool(
    "trip.plan",
    ["a_note"],
    a_note={"type": "string"},
    b_count={"anyOf": [{"type": "number"}, {"type": "null"}]},
    c_flag={"type": "boolean"},
    d_list={"type": "array", "items": {"type": "string"}},
    e_place={"type": "object", "properties": {"x": {"type": "integer"}, "y": {"type": "string"}}},
)
TEXTS = st.lists(st.sampled_from([*"ab1 \n\"'\\<>{},:é猫", "true", "12"]), max_size=6).map("".join)
WORDS = st.text("ab 1é", max_size=4)
ARGUMENTS = st.fixed_dictionaries(
    {"a_note": TEXTS},
    optional={
        "b_count": st.sampled_from([None, -2, 1.5]),
        "c_flag": st.booleans(),
        "d_list": st.lists(WORDS, max_size=2),
        "e_place": st.fixed_dictionaries({}, optional={"x": st.integers(0, 99), "y": WORDS}),
    },
)
PROSE = st.lists(st.sampled_from(["The cat", "<", "<m", "<a", "é", "1\n\n2"]), max_size=3).map(" ".join)


def in_order(value):
    return {key: in_order(value[key]) for key in sorted(value)} if isinstance(value, dict) else value


def parsed(processor, pieces):
    """Return the reasoning, the text and the calls of an answer, having checked that its deltas join to the calls."""
    parser = AnswerParser(processor.prompt.answer_format, processor.settings, "seed")
    deltas = [parser.push(piece, final=i == len(pieces)) for i, piece in enumerate(pieces, 1)]
    for index, call in enumerate(parser.calls):
        own = [each for delta in deltas for each in delta.tool_calls if each.index == index]
        assert [(each.id, each.name) for each in own] == [(call.id, call.name)] + [(None, None)] * (len(own) - 1)
        assert json.loads("".join(each.arguments for each in own)) == call.arguments
    calls = [(call.name, call.arguments) for call in parser.calls]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.text for delta in deltas), calls


@pytest.mark.parametrize("style", NATIVE)
def test_a_rendered_answer_parses_back_to_itself_however_it_is_cut(styled, style):
    model, tools = styled[style], [PLAN, CLOCK]
    processor = processor_for(model, [QUESTION], tools=tools, think_tokens=1000)
    form = processor.prompt.answer_format

    @given(reasoning=PROSE.map("So {}.".format), text=PROSE, arguments=ARGUMENTS.map(in_order), data=st.data())
    @settings(max_examples=15)
    def check(reasoning, text, arguments, data):
        calls = [("trip.plan", arguments), ("clock", {})][: data.draw(st.integers(1, 2 if form.calls.next_call else 1))]
        text = "" if style in ("bare json", "own quotes") else text  # These have no place for text before a call.
        thoughts = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], reasoning)
        whole = their_text(model, [QUESTION, calling(*calls, content=text, **thoughts)], tools=tools)
        assert whole.startswith(processor.prompt.text)
        answer = whole.removeprefix(processor.prompt.text).removesuffix("<|over|>\n").removesuffix("<result>")
        cuts = sorted(data.draw(st.sets(st.integers(0, len(answer)), max_size=8)))
        for pieces in ([answer], list(answer), [answer[a:b] for a, b in pairwise([0, *cuts, len(answer)])]):
            assert parsed(processor, pieces) == (reasoning if form.thinking else "", text, calls)

        cut_short = parsed(processor, [answer[: data.draw(st.integers(0, len(answer)))]])[2]
        assert cut_short == calls[: len(cut_short)]

    check()


@pytest.mark.parametrize("style", NATIVE)
def test_the_grammar_allows_the_tokens_that_the_template_writes(styled, style):
    model, tools = styled[style], [PLAN, CLOCK]
    arguments = {"a_note": "a <b>\n", "b_count": None, "c_flag": True, "d_list": ["x", "y"], "e_place": {"y": "z"}}
    processor = processor_for(model, [QUESTION], tools=tools, think=False)
    calls = [("trip.plan", arguments), ("clock", {})][: 1 if style == "bare json" else 2]
    answer = their_text(model, [QUESTION, calling(*calls)], tools=tools).rpartition("assistant\n")[2]
    ids = list(processor.prompt.ids)
    for token in model.tokenizer.encode(answer.rstrip("\n")):
        if not processor.is_over(ids):
            mask = processor.allowed(ids)
            assert mask is None or mask[token], model.tokenizer.token_bytes.bytes_of([*ids[-9:], token])
            ids.append(token)
    assert processor.is_over(ids)


NODE = {"type": "object", "properties": {"n": {"enum": [1, "one", None]}, "next": {"$ref": "#/$defs/node"}}}
HARD = tool(
    "hard",
    ["zip", "when", "pair", "tree", "some", "either"],
    zip={"type": "string", "pattern": r"^\d{2}-[a-c]$"},
    when={"type": "string", "format": "date"},
    short={"type": "string", "minLength": 1, "maxLength": 2},
    pair={"type": "array", "prefixItems": [{"type": "boolean"}, {"const": "it's"}], "minItems": 2, "maxItems": 2},
    some={"type": "array", "items": {"type": "integer", "minimum": 3, "maximum": 5}, "minItems": 1, "maxItems": 3},
    tree={"$ref": "#/$defs/node"},
    either={"oneOf": [{"type": "null"}, {"type": "string", "maxLength": 3}]},
    table={"type": "object", "additionalProperties": {"type": "boolean"}},
    **{"two words": {"allOf": [{"$ref": "#/$defs/node"}]}},
)
HARD["function"]["parameters"]["$defs"] = {"node": NODE}


def random_answer(processor, seed):
    """Walk through the allowed tokens at random, leaning towards those that close something."""
    random = np.random.default_rng(seed)
    tokenizer, ids = processor.tokenizer, list(processor.prompt.ids)
    weights = np.array([40 if data[:1] in b"\"':,]})<\n" else 1 for data in tokenizer.token_bytes.table])
    while not processor.is_over(ids):
        allowed = processor.allowed(ids)
        chances = weights * (True if allowed is None else allowed)
        ids.append(int(random.choice(len(chances), p=chances / chances.sum())))
        assert len(ids) < len(processor.prompt.ids) + 3000
    generated = [token for token in ids[len(processor.prompt.ids) :] if token not in processor.prompt.end_ids]
    return tokenizer.token_bytes.bytes_of(generated).decode(errors="replace")


@pytest.mark.parametrize("style", STYLES)
def test_whatever_the_grammar_allows_parses_to_valid_arguments(styled, style):
    for seed in range(6):
        processor = processor_for(styled[style], [QUESTION], tools=[WEATHER, HARD], tool_choice="hard", think_tokens=3)
        _, text, [(name, arguments)] = parsed(processor, [random_answer(processor, seed)])
        assert (text, name) == ("", "hard")
        jsonschema.validate(arguments, HARD["function"]["parameters"], format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("style", ["json", "own quotes"])
def test_a_loose_schema_is_enforced_as_far_as_it_can_be_unless_it_is_strict(styled, style):
    loose = tool(
        "loose",
        ["a", "b", "c"],
        a={"type": "string", "format": "colour", "pattern": r"(.)\1", "maxLength": 2, "default": 3, "regex": "a"},
        b={"type": "array", "uniqueItems": True, "items": {"enum": [7]}, "minItems": 1, "maxItems": 1},
        c={"const": 5, "description": "<|turn|>", "x": {"type": "string"}},
    )
    processor = processor_for(styled[style], [QUESTION], tools=[loose], tool_choice="loose", think=False)
    [(_, arguments)] = parsed(processor, [random_answer(processor, 0)])[2]
    assert (len(arguments["a"]) <= 2, arguments["b"], arguments["c"]) == (True, [7], 5)

    broken = tool("broken", ["a"], a={"type": "text"}, b={"$ref": "other.json"}, c={"enum": 1})
    processor = processor_for(styled[style], [QUESTION], tools=[broken], tool_choice="broken", think=False)
    assert parsed(processor, [random_answer(processor, 0)])[2][0][0] == "broken"

    loose["function"]["strict"] = True
    with pytest.raises(unembed.InputError, match="'loose' is strict"):
        processor_for(styled[style], [QUESTION], tools=[loose])
