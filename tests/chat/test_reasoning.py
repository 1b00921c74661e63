import json

import pytest
from support.chat_styles import QUESTION, WEATHER, calling, processor_for, scripted_model, their_text

import unembed

THINKING = "<muse>\nThe cat sat.\n</muse>\n\n"


@pytest.fixture(scope="module", params=["json", "json, markers in pieces"])
def thinker(request, styled, tmp_path_factory):
    """A model that thinks "The cat sat." and then answers "The cat"."""
    return scripted_model(
        tmp_path_factory.mktemp("thinker"), styled[request.param], request.param, THINKING + "The cat"
    )


def part_text(result, part):
    return b"".join(token.bytes for token in result.tokens if token.part == part).decode()


@pytest.mark.parametrize(
    ("style", "opening", "closing"),
    [
        ("json", "<muse>\n", "\n</muse>\n\n"),
        ("python", "<muse>", "</muse>"),
        ("own quotes", "<muse>aside\n", "\n</muse>"),
        ("tools but no calls", "<muse>\n", "\n</muse>\n\n"),
        ("list by vocabulary", "<think>", "</think>"),
    ],
)
def test_the_markers_are_learned_from_the_template_or_else_the_vocabulary(styled, style, opening, closing):
    markers = styled[style].prompts.chat.thinking
    assert ("".join(markers[:2]), "".join(markers[2:5])) == (opening, closing)


def test_a_model_with_no_markers_ignores_a_budget(styled, caplog):
    model = styled["no tools"]
    assert not model.prompts.can_think
    budgeted, plain = (model.generate([QUESTION], max_tokens=6, seed=1, think_tokens=n) for n in (1, None))
    assert (budgeted.tokens, budgeted.reasoning, caplog.messages) == (plain.tokens, None, [])


def test_reasoning_is_kept_apart_from_the_answer(thinker):
    *steps, result = thinker.stream([QUESTION], temperature=0)
    assert (result.reasoning, result.text, result.finish_reason) == ("The cat sat.", "The cat", "eos")
    assert ("".join(step.reasoning for step in steps), "".join(step.text for step in steps)) == (
        "The cat sat.",
        "The cat",
    )
    assert (part_text(result, "reasoning"), part_text(result, None)) == (THINKING, "The cat")
    assert result.usage.reasoning_tokens == len(thinker.tokenizer.encode(THINKING))
    assert result.message == {"role": "assistant", "content": "The cat", "reasoning_content": "The cat sat."}


def test_a_prompt_that_opens_the_thinking_starts_within_it(styled, tmp_path):
    model = scripted_model(tmp_path, styled["tags"], "tags", "The cat\n</muse>\n\nsat")
    result = model.generate([QUESTION], temperature=0)
    assert (result.reasoning, result.text) == ("The cat", "sat")
    assert model.generate([QUESTION], think=False, max_tokens=2, seed=0).reasoning is None


def test_stop_strings_see_only_the_answer_and_max_tokens_counts_everything(thinker):
    stopped = thinker.generate([QUESTION], temperature=0, stop=" cat")
    assert (stopped.reasoning, stopped.text, stopped.finish_reason) == ("The cat sat.", "The", "stop")
    cut = thinker.generate([QUESTION], temperature=0, max_tokens=len(thinker.tokenizer.encode("<muse>\nThe cat")))
    assert (cut.reasoning, cut.text, cut.finish_reason) == ("The cat", "", "length")


def test_a_budget_ends_the_thinking_as_the_template_would(thinker):
    result = thinker.generate([QUESTION], temperature=0, think_tokens=2, regex="a")
    assert (part_text(result, "reasoning"), result.text) == ("<muse>\nThe cat\n</muse>\n\n", "a")
    assert thinker.generate([QUESTION], temperature=0, think_tokens=50).text == "The cat"
    assert thinker.generate([QUESTION], think_tokens=0, max_tokens=0).prompt.endswith("<muse>\n\n</muse>\n\n")


def test_a_budget_of_nothing_closes_thinking_that_has_no_switch(styled):
    model = styled["python"]
    opening = model.tokenizer.inner.token_to_id("<muse>")
    result = model.generate([QUESTION], think_tokens=0, max_tokens=2, logit_bias={opening: 100})
    assert [token.token for token in result.tokens] == ["<muse>", "</muse>"]


@pytest.mark.parametrize(
    ("constraint", "text"),
    [({"choice": ["A dog", "The cat"]}, "The cat"), ({"regex": " \n1"}, " \n1"), ({"json_schema": {"const": 3}}, "3")],
)
def test_a_constraint_applies_after_the_thinking(thinker, constraint, text):
    result = thinker.generate([QUESTION], think=True, temperature=0, **constraint)
    assert (result.reasoning, result.text, result.matched) == ("The cat sat.", text, True)
    assert thinker.generate([QUESTION], temperature=0, **constraint).reasoning is None


def test_a_constrained_answer_cannot_end_within_the_thinking(styled):
    model = styled["tags"]
    end = model.tokenizer.inner.token_to_id("<|over|>")
    result = model.generate([QUESTION], think_tokens=4, regex="a", logit_bias={end: 100}, seed=0)
    assert (result.text, result.matched) == ("a", True)


def test_speculation_changes_nothing_across_the_end_of_the_thinking(styled):
    model = unembed.load(styled["tags"].checkpoint.folder, backend="kernels")
    for more in ({"choice": ["The cat", "The dog sat"]}, {"tools": [WEATHER], "tool_choice": "required", "seed": 2}):
        fast, plain = (
            model.generate([QUESTION], **{"seed": 1, "max_tokens": 70} | more, think_tokens=9, speculate=speculate)
            for speculate in (True, False)
        )
        assert fast.timings.accepted > 0
        assert (fast.tokens, fast.message) == (plain.tokens, plain.message)


def test_a_session_keeps_reasoning_apart(thinker, tmp_path):
    chat = thinker.chat(tmp_path / "session.json", temperature=0)
    *_, result = chat.say(QUESTION["content"])
    assert json.loads((tmp_path / "session.json").read_text()) == [QUESTION, result.message]
    chat.take_answer(chat.explore())
    assert chat.messages == [QUESTION, result.message]
    chat.set(system="Be brief.")
    chat.clear()
    assert thinker.chat(tmp_path / "session.json").messages == [{"role": "system", "content": "Be brief."}]


def test_history_is_rendered_as_the_template_wants_it_even_from_an_older_session(styled):
    def prompt(style, answer):
        return processor_for(styled[style], [QUESTION, {"role": "assistant", **answer}, QUESTION]).prompt.text

    apart = {"content": "Yes", "reasoning_content": "The cat sat."}
    history = [QUESTION, {"role": "assistant", **apart}, QUESTION]
    assert prompt("json", apart) == their_text(styled["json"], history, add_generation_prompt=True)
    assert prompt("json", apart) == prompt("json", {"content": THINKING + "Yes"})
    assert "<muse>The cat sat.</muse>Yes" in prompt("python", apart)
    assert "cat sat." not in prompt("tools but no calls", {"content": THINKING + "Yes"})


def test_reasoning_before_a_call_is_kept_until_the_user_speaks_again(styled):
    model = styled["tools but no calls"]
    loop = [QUESTION, calling(("weather", {}), reasoning_content="The cat sat."), {"role": "tool", "content": "1"}]
    assert THINKING + "<tool_call>" in processor_for(model, loop).prompt.text
    assert "<muse>" not in processor_for(model, [*loop, QUESTION]).prompt.text


@pytest.mark.parametrize("content", ["<muse>aside\nhm", "So <muse>"])
def test_a_marker_that_the_template_removes_leaves_its_next_token_alone(styled, content):
    model = styled["own quotes"]
    ids = processor_for(model, [QUESTION, {"role": "assistant", "content": content}, QUESTION]).prompt.ids
    assert ids.count(model.tokenizer.inner.token_to_id("<|over|>")) == 3


@pytest.mark.large
def test_a_real_model_thinks_and_then_answers_chooses_or_calls():
    model = unembed.load("HuggingFaceTB/SmolLM3-3B")
    settings = {"system": "Be brief.", "temperature": 0, "speculate": False, "max_tokens": 300}

    free = model.generate("What is 2 + 3?", think_tokens=30, **settings)
    assert free.reasoning and "5" in free.text and free.finish_reason == "eos"
    assert "think>" not in free.text + free.reasoning

    chosen = model.generate("What is 2 + 3?", think_tokens=20, choice=["4", "5", "6"], **settings)
    assert chosen.text == "5" and free.reasoning.startswith(chosen.reasoning)

    called = model.generate("What is the weather in Oslo?", think_tokens=20, tools=[WEATHER], **settings)
    assert [(call.name, call.arguments["city"]) for call in called.tool_calls] == [("weather", "Oslo")]
