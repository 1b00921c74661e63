from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from unembed.decoding.penalties import TokenHistory


@given(st.lists(st.tuples(st.integers(0, 300), st.lists(st.integers(0, 3), max_size=150)), max_size=8))
def test_the_token_history_is_right_after_any_appends_and_rollbacks(edits):
    history, tokens = TokenHistory(prompt_length=3, ngram_sizes={0, 2}), []
    for kept, more in edits:
        history.update(tokens := tokens[:kept] + more)
        assert history.array.tolist() == tokens
        assert (history.counts, history.generated_counts) == (Counter(tokens), Counter(tokens[3:]))
        assert history.repeats(2).tolist() == [i for i in range(2, len(tokens)) if tokens[i - 2 : i] == tokens[-2:]]
        assert history.repeats(0).tolist() == list(range(len(tokens)))
