"""Rebuild a `tokenizers.Tokenizer` from a GGUF file's metadata, so that it gives the ids that llama.cpp does.

There are three kinds: byte-level BPE, SentencePiece's BPE, whose merges follow from its tokens' scores, and Gemma 4's,
which has SentencePiece's alphabet but lists its merges.
"""

import logging
from collections.abc import Collection, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from unembed.checkpoint.gguf.defaults import end_ids, token_id
from unembed.checkpoint.gguf.header import StringArray, raise_damaged, read_metadata
from unembed.errors import MissingPart
from unembed.text.gguf_splitting import SPLITTINGS, Splitting
from unembed.text.token_bytes import InnerTokenizer

log = logging.getLogger(__name__)
_SPACE = "▁"
_REMEDY = "Give `tokenizer` the model that it was made from."
_MAX_MERGED_CHARACTERS = 1 << 8  # Finding a token's merges takes the square of its length. Real ones stay under 50.
# Files seldom list all the tokens that end generation, so llama.cpp knows them by name.
_END_NAMES = (
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]", "<｜end▁of▁sentence｜>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<EOT>", "_<EOT>", "[EOT]"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|fim_repo|>", "<fim-repo>", "<|repo_name|>", "<reponame>"),
    "<|file_sep|>",
)
# These end it only if they are control tokens. Qwen and Gemma write `</s>` to close a tag of HTML.
_END_NAMES_IF_CONTROL = ("</s>", "<PAD>", "[PAD]", "<REPO>")
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class GGUFVocabulary:
    """The tokenizer's metadata in the GGUF file at `path`. Only `build` reads all the tokens."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.metadata = read_metadata(path)
        self._architecture = self.metadata.get("general.architecture")
        self._kind = self._get("model", str, "none")
        if self._kind == "llama" and self._architecture == "gemma4":  # Ollama's files say this.
            self._kind = "gemma4"
        if self._kind not in ("gpt2", "llama", "gemma4"):
            problem = "no tokenizer" if self._kind in ("none", "no_vocab") else f"the unknown tokenizer {self._kind!r}"
            raise MissingPart(f"{path} has {problem}. {_REMEDY}")
        self._tokens: StringArray = self._get("tokens", StringArray)
        self._splitting = self._find_splitting() if self._kind == "gpt2" else Splitting((), adds_bos=True)

    def _get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.metadata.get(f"tokenizer.ggml.{key}", default)
        if not isinstance(value, kind):
            raise_damaged(self._path, f"`tokenizer.ggml.{key}` is missing or has the wrong type")
        return value

    def _for_each_token(self, key: str, default: float) -> list[Any]:
        values: list[Any] = self._get(key, list, [default] * len(self._tokens))
        if len(values) < len(self._tokens):
            raise_damaged(self._path, f"`tokenizer.ggml.{key}` has fewer items than there are tokens")
        return values

    def _find_splitting(self) -> Splitting:
        name = self._get("pre", str, "")
        if name in ("", "default"):  # Some of Ollama's files lack the name, and Ollama supplies it in these cases.
            if self._architecture == "llama" and self._tokens[128009:128010] == ["<|eot_id|>"]:
                name = "llama-bpe"
            elif self._architecture in ("mistral3", "lfm2"):
                name = "tekken" if self._architecture == "mistral3" else "lfm2"
        if name not in SPLITTINGS:
            problem = f"has the unknown pre-tokenizer {name!r}" if name else "doesn't name its pre-tokenizer"
            raise MissingPart(f"{self._path} {problem}, so how to split text into words isn't known. {_REMEDY}")
        if name == "default":
            log.warning("The file names llama.cpp's default pre-tokenizer, which may not be the model's own.")
        return SPLITTINGS[name]

    def _id(self, role: str) -> int | None:
        token = token_id(self.metadata, role)
        if token is None and self._kind == "llama":
            token = {"unknown": 0, "bos": 1, "eos": 2}.get(role)
        return token if token is not None and token < len(self._tokens) else None

    def _listed_merges(self, vocab: Collection[str]) -> list[tuple[str, str]]:
        merges = []
        for merge in dict.fromkeys(self._get("merges", StringArray)):
            space = merge.find(" ", 1)
            left, right = merge[:space], merge[space + 1 :]
            if space > 0 and left in vocab and right in vocab and left + right in vocab:
                merges.append((left, right))
        return merges

    def _merges_by_score(self, names: Sequence[str], types: list[int]) -> list[tuple[str, str]]:
        """List every way to make a token from two others, with the best-scoring token first, as SentencePiece merges.

        It breaks a tie by position, which merges can't express. Runs of spaces do tie, and come out the same if the
        merge with the longer left part goes first.
        """
        scores = self._for_each_token("scores", 0.0)
        pieces = {name: token for token, name in enumerate(names) if types[token] == TokenType.NORMAL}
        ranked = [
            (-scores[token], token if name.strip(_SPACE) else -1, -cut, name[:cut], name[cut:])
            for name, token in pieces.items()
            if len(name) <= _MAX_MERGED_CHARACTERS
            for cut in range(1, len(name))
            if name[:cut] in pieces and name[cut:] in pieces
        ]
        return [merge[3:] for merge in sorted(ranked)]

    def _byte_level(self, vocab: dict[str, int]) -> tokenizers.Tokenizer:
        splitting = self._splitting
        inner = tokenizers.Tokenizer(
            tokenizers.models.BPE(vocab, self._listed_merges(vocab), ignore_merges=splitting.whole_words)
        )
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
        inner.decoder = decoders.ByteLevel()
        return inner

    def _sentencepiece(self, vocab: dict[str, int], names: list[str], types: list[int]) -> tokenizers.Tokenizer:
        merges = self._merges_by_score(names, types) if self._kind == "llama" else self._listed_merges(vocab)
        unknown = {} if (token := self._id("unknown")) is None or token >= len(names) else {"unk_token": names[token]}
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, byte_fallback=True, **unknown))
        adds_space = self._kind == "llama" and self._get("add_space_prefix", bool, True)
        escape = normalizers.Replace(" ", _SPACE)
        if self._get("metaspace.prepend_scheme", str, "") == "first" and (adds_space or self._kind == "gemma4"):
            inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:  # Prepending happens after every added token too.
            inner.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), escape]) if adds_space else escape
        inner.decoder = decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
        return inner

    def _added_tokens(self, names: list[str], types: list[int]) -> list[AddedToken]:
        """Return the tokens that are found whole in a text before it is split."""
        # A converter marks some of Gemma 4's special tokens as user-defined, only so that llama.cpp shows them.
        special_types = {TokenType.CONTROL, TokenType.UNKNOWN, *[TokenType.USER_DEFINED] * (self._kind == "gemma4")}
        ends = set(_END_NAMES)
        # The file doesn't record that Phi-3's tokens take the white space after them, so llama.cpp goes by this name.
        is_phi3 = "phi3" in str(self.metadata.get("general.name")).lower().replace("phi-3", "phi3")
        return [
            AddedToken(name, special=special, normalized=False, rstrip=is_phi3 and name not in _PHI3_KEEPS_SPACE_AFTER)
            for name, kind in zip(names, types, strict=False)
            if (special := kind in special_types or name in ends) or kind == TokenType.USER_DEFINED
        ]

    def build(self) -> tokenizers.Tokenizer:
        types = self._for_each_token("token_type", TokenType.NORMAL)
        names = [name or f"[EMPTY_{token}]" for token, name in enumerate(self._tokens)]
        while names and types[len(names) - 1] == TokenType.UNUSED:  # These stand for rows that pad the embedding.
            names.pop()
        vocab = {name: token for token, name in enumerate(names)}
        if len(vocab) < len(names) or not names:
            raise_damaged(self._path, "two of its tokens have the same text" if names else "it has no tokens")
        inner = self._byte_level(vocab) if self._kind == "gpt2" else self._sentencepiece(vocab, names, types)
        inner.add_tokens(self._added_tokens(names, types))
        bos = self._id("bos")
        if bos is not None and bos < len(names) and self._get("add_bos_token", bool, self._splitting.adds_bos):
            start = {"id": "bos", "ids": [bos], "tokens": [names[bos]]}
            inner.post_processor = tokenizers.processors.TemplateProcessing("bos $A", special_tokens=[start])
        return inner

    def special_tokens_map(self, inner: InnerTokenizer) -> dict[str, str]:
        """Map `bos_token` and its like to the names of those tokens, as a tokenizer_config.json does."""
        ids = {"bos": self._id("bos"), "eos": self._id("eos"), "unk": self._id("unknown"), "pad": self._id("padding")}
        return {f"{k}_token": name for k, i in ids.items() if i is not None and (name := inner.id_to_token(i))}

    def end_ids(self, inner: InnerTokenizer) -> list[int]:
        """Return the tokens that end generation: those that the file lists, and then those known by name."""
        added = inner.get_added_tokens_decoder()
        named = map(inner.token_to_id, (*_END_NAMES, *_END_NAMES_IF_CONTROL))
        return [*end_ids(self.metadata), *(token for token in named if token in added and added[token].special)]
