import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.running import count_rows, json_lines, run

WORDS = st.text("abc ", min_size=1, max_size=4).map("{}.".format)


@given(prompt=st.sampled_from(["The cat", "the fox "]), choices=st.lists(WORDS, min_size=1, max_size=40, unique=True))
def test_the_choice_is_the_most_likely_one_as_a_whole(model, prompt, choices):
    ranking = model.rank(prompt, choices)
    result = model.generate(prompt, choice=choices)
    assert (result.text, result.finish_reason) == (ranking.best, "stop")
    assert math.fsum(token.logprob for token in result.tokens) == max(choice.logprob for choice in ranking.choices)


@pytest.mark.parametrize(("said", "expected"), [("1.", "1"), ("10", "10")])
def test_a_choice_that_begins_another_does_not_take_its_probability(scripted, said, expected):
    assert run("generate", "The", "-m", scripted("The", said), "--choice", "1", "--choice", "10").out == f"{expected}\n"


def test_labels_are_the_same_each_time_unless_sampling_is_asked_for(tiny):
    def labels(*options):
        rows = "\n".join(f"Row {i}" for i in range(60))
        done = run("generate", "--batch", "-m", tiny, "--choice", "A", "--choice", "B", *options, stdin=rows)
        return [result["text"] for result in json_lines(done.out)]

    assert labels() == labels("--seed", 5) == labels("--config", "greedy") != labels("--temperature", 1, "--seed", 5)
    drawn = run("generate", "Row", "-m", tiny, "--choice", "A", "--choice", "B", "--samples", 60, "--seed", 1)
    assert set(drawn.out.split()) == {"A", "B"}


def test_thousands_of_choices_and_a_long_one_work(model, monkeypatch):
    choices = [f"label {i}." for i in range(2000)]
    passes = count_rows(model, monkeypatch)
    best = model.generate("The cat" * 40, choice=choices).text
    assert [count for count in passes if count > 20] == [80]
    assert best == model.rank("The cat" * 40, choices).best
    assert model.generate("The", choice=choices, temperature=1).text in choices
    assert model.generate("The", choice=["z" * 200]).matched


def test_the_likeliest_choice_needs_logits_only_to_search_and_for_its_own_tokens(model, monkeypatch):
    rows, project = [], model.backend.project
    monkeypatch.setattr(model.backend, "project", lambda hidden, *more: rows.extend(hidden) or project(hidden, *more))
    assert len(model.generate("The cat", choice=["q", "z"]).tokens) == 1
    assert len(rows) == 2


def test_a_choice_that_the_context_cuts_short_is_no_match(model):
    assert model.generate("z" * 397, choice=["qqq"]).matched
    assert model.generate("z" * 397, choice=["qqqq"]).matched is False
