from hypothesis import given
from hypothesis import strategies as st

from unembed.decoding.speculative.prompt_lookup import PromptLookup


@given(st.lists(st.sampled_from([0, 1, 0xD800, 250_000]), min_size=1, max_size=40), st.integers(1, 40))
def test_a_match_is_real_and_no_shorter_than_any_of_up_to_four_tokens(tokens, known):
    lookup = PromptLookup.of(tokens[:known])
    for token in tokens[known:]:
        lookup = lookup.after(token)
    ends = range(1, len(tokens))
    longest = max(
        (n for n in range(1, 5) for end in ends if end >= n and tokens[end - n : end] == tokens[-n:]), default=0
    )
    assert lookup.length >= longest
    if lookup.length:
        assert tokens[lookup.source - lookup.length : lookup.source] == tokens[-lookup.length :]
        assert lookup.next_token == tokens[lookup.source]
