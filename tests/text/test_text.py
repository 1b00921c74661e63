import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import edit_json, save_random, sentencepiece_tokenizer

import unembed
from unembed.settings.call import Settings
from unembed.text.detokenizer import Detokenizer


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    folder = save_random(tmp_path_factory.mktemp("sp"), tokenizer=sentencepiece_tokenizer(), bos_token_id=1)
    return unembed.load(folder)


@given(ids=st.lists(st.integers(0, 280), max_size=20))
def test_streamed_pieces_join_to_the_one_shot_decode(model, ids):
    stream = Detokenizer()
    pieces = [stream.push(model.tokenizer.piece(token).bytes) for token in ids] + [stream.push(b"", final=True)]
    assert "".join(pieces) == model.tokenizer.inner.decode(ids, skip_special_tokens=False)


@given(text=st.text(min_size=1).filter(lambda text: "▁" not in text))
def test_token_bytes_spell_the_text_exactly(model, sentencepiece, text):
    for tokenizer in (model.tokenizer, sentencepiece.tokenizer):
        assert tokenizer.token_bytes.bytes_of(tokenizer.encode_continuation(text)) == text.encode()


@given(
    pieces=st.lists(st.text("abé", max_size=3), max_size=8),
    stops=st.lists(st.text("abé", min_size=1, max_size=4), max_size=2),
)
def test_no_part_of_a_stop_string_leaks_and_nothing_else_is_lost(pieces, stops):
    stream, seen, emitted = Detokenizer(stops), "", ""
    for i, piece in enumerate(pieces):
        seen, emitted = seen + piece, emitted + stream.push(piece.encode(), final=i == len(pieces) - 1)
        if stream.stopped:
            break
    assert emitted == seen[: min((seen.index(stop) for stop in stops if stop in seen), default=None)]


def test_sentencepiece_tokens_keep_their_space(sentencepiece):
    [sat] = sentencepiece.tokenizer.encode_continuation(" sat")
    push = {"logit_bias": {" sat": 1000}}
    assert sentencepiece.generate("The cat", max_tokens=2, **push).text == " sat sat"
    assert sentencepiece.generate("The cat ", max_tokens=2, **push).text == "sat sat"
    assert sentencepiece.generate("The cat ", choice=["sat"]).text == "sat"
    assert sentencepiece.generate("The cat", choice=["sat"]).text == "sat"
    [found] = sentencepiece.inspect("The cat", tokens=[" sat"]).named[0].pieces
    assert (found.id, found.token) == (sat, " sat")


@pytest.mark.parametrize("family", ["llama", "mistral", "phi3"])
@pytest.mark.parametrize("legacy", [True, False])
def test_sentencepiece_spaces_are_where_transformers_puts_them(tmp_path, family, legacy):
    save_random(tmp_path, family, tokenizer=sentencepiece_tokenizer(), bos_token_id=1)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=legacy)
    ours, theirs = unembed.Model(tmp_path).tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in ("The cat</s>\nThe", " The cat", "<s>The"):
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)
    assert ours.piece(ours.encode_continuation("sat</s>\n")[0]).bytes == b"s"


def test_there_is_exactly_one_bos(sentencepiece):
    folder = sentencepiece.checkpoint.folder
    edit_json(
        folder / "tokenizer_config.json", bos_token="<s>", chat_template="{{ bos_token }}{{ messages[0].content }}"
    )
    for prompt in ("The cat", "<s>The cat", "", [{"role": "user", "content": "The cat"}]):
        ids = unembed.Model(folder).prompts.encode_for_generation(prompt, Settings()).ids
        assert (ids[0], ids.count(1)) == (1, 1)
    for text in ("The cat", "<s>The cat"):
        assert [token.token for token in sentencepiece.score(text).tokens] == [" The", " cat"]


def test_an_accent_that_the_normaliser_joins_to_its_letter_is_not_lost():
    pythia = unembed.load("pythia-160m", backend="torch")  # which needs no prepared copy
    assert pythia.score("cafe\u0301").logprob == pythia.score("caf\u00e9").logprob
