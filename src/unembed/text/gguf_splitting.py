"""The ways of splitting text into words before byte-level BPE, by the names that `tokenizer.ggml.pre` gives them.

A GGUF file stores only the name, so these have to match llama.cpp's. A name that isn't here is rejected.
"""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # Each in turn splits the pieces so far, at both ends of its matches.
    whole_words: bool = False  # A word that is in the vocabulary is one token, whatever the merges would give.
    adds_bos: bool = False  # This applies if the file doesn't say.


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_START = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS, _ANY_DIGITS = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
# In llama.cpp only ASCII letters have a case here. In these models' own tokenizers, all letters do.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_DEEPSEEK_SCRIPTS = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_LETTERS = (  # These are the letters that have a case, less some ranges.
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]"
)


def _gpt4_style(digits: str, letter: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_WORD_START}[{letter}]+|{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _split_by_case(digits: str, word_end: str = "") -> str:
    words = f"{_WORD_START}{_UPPER}*{_LOWER}+{word_end}|{_WORD_START}{_UPPER}+{_LOWER}*{word_end}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_LLAMA3 = _gpt4_style(_THREE_DIGITS)
_QWEN35 = _gpt4_style(_DIGIT, r"\p{L}\p{M}")
_BY_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, _ANY_DIGITS, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling mellum a.x-4.0 gigachat exaone4": Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting((_DIGIT, _GPT2)),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Splitting((_LLAMA3,), whole_words=True, adds_bos=True),
    "dbrx smaug-bpe": Splitting((_LLAMA3,)),
    "minicpm5": Splitting((_THREE_DIGITS, _gpt4_style(_ANY_DIGITS)), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo": Splitting((_gpt4_style(_DIGIT),)),
    "qwen35": Splitting((_QWEN35,)),
    "tekken pixtral": Splitting((_split_by_case(_DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2": Splitting((_split_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)),
    "deepseek-llm": Splitting(
        (
            r"[\r\n]",
            rf"\s?{_DEEPSEEK_LETTERS}+",
            r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+\z",
            _DEEPSEEK_SCRIPTS,
            _ANY_DIGITS,
        )
    ),
}
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names.split()}
