"""The view of `why`."""

from unembed.views.why import why_lines


def test_the_prompt_is_shown_in_whole_characters_though_tokens_split_them(model):
    result = model.inspect("a 猫猫 é", why=True)
    assert "\\x8c" in result.prompt_tokens
    assert "a 猫猫 é" in ["".join(text for text, _ in line) for line in why_lines(result, 80)]
