"""Small tokenizers of many kinds, and chat templates in the manner of several families."""

from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from support.checkpoints import CORPUS, byte_level_tokenizer, edit_json, save_random, sentencepiece_tokenizer

LETTERS = "abcdefghijklmnopqrstuvwxyz .,?12\n"
WORDS = ["to", "be", "or", "not", "that", "is", ",", "tomato"]


def copied(tokenizer):
    return Tokenizer.from_str(tokenizer.to_str())


def numbered(*names):
    return {name: i for i, name in enumerate(["<eos>", *names])}


def ended(tokenizer, decoder=None, splitter=None):
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.decoder, tokenizer.pre_tokenizer = decoder, splitter
    return tokenizer


def trained(model, trainer, decoder=None):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator([*CORPUS, " ".join(WORDS)], trainer)
    tokenizer.decoder = decoder
    return tokenizer


def nfc_with_added_tokens():
    tokenizer = copied(byte_level_tokenizer())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(["<plan>", "</plan>"])
    return tokenizer


def unigram():
    pieces = [("<eos>", 0.0), ("<unk>", 0.0), *((c, -5.0) for c in LETTERS.replace(" ", "▁") + "<>"), ("▁be", -3.0)]
    tokenizer = ended(Tokenizer(models.Unigram(pieces, 1, False)), decoders.Metaspace(), pre_tokenizers.Metaspace())
    tokenizer.add_special_tokens(["<unk>"])
    return tokenizer


QUIET = {"special_tokens": ["<eos>", "<unk>"], "show_progress": False}
KINDS = {
    "bytes": byte_level_tokenizer,
    "nfc": nfc_with_added_tokens,
    "sentencepiece": sentencepiece_tokenizer,
    "unigram": unigram,
    "characters": lambda: ended(Tokenizer(models.BPE(numbered(*LETTERS), []))),
    "split characters": lambda: ended(
        Tokenizer(models.WordLevel(numbered("<unk>", *LETTERS), "<unk>")),
        decoders.Fuse(),
        pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"),
    ),
    "words": lambda: ended(
        Tokenizer(models.WordLevel(numbered("<unk>", *WORDS), "<unk>")), splitter=pre_tokenizers.Whitespace()
    ),
    "words with no unknown": lambda: ended(
        Tokenizer(models.WordLevel(numbered(*WORDS), "<unk>")), splitter=pre_tokenizers.WhitespaceSplit()
    ),
    "bpe after whitespace": lambda: trained(models.BPE(), trainers.BpeTrainer(**QUIET)),
    "word ends": lambda: trained(
        models.BPE(), trainers.BpeTrainer(end_of_word_suffix="</w>", **QUIET), decoders.BPEDecoder("</w>")
    ),
    "wordpiece": lambda: trained(
        models.WordPiece(unk_token="<unk>"), trainers.WordPieceTrainer(**QUIET), decoders.WordPiece()
    ),
}

THINKING = """
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + '\\n' }}
  {%- if m.role == 'assistant' %}
    {%- set parts = m.content.split('</think>') %}
    {%- if loop.last %}
      {%- set thought = parts[0].replace('<think>', '').strip() if parts[1:] else '' %}
      {{- '<think>\\n' + thought + '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- parts[-1].lstrip('\\n') }}
  {%- else %}{{ m.content }}{% endif %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\\n' }}
  {%- if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}
{%- endif %}"""
TURNS = """{{ bos_token }}
{%- for m in messages %}
  {%- if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Roles must alternate') }}{% endif %}
  {{- '<start_of_turn>' + m.role.replace('assistant', 'model') + '\\n' + m.content | trim + '<end_of_turn>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"""
INSTRUCTIONS = """
{%- for m in messages %}
  {%- if m.role == 'assistant' %}{{ ' ' + m.content.strip() + ' ' + eos_token }}
  {%- else %}{{ bos_token + '[INST] ' + m.content.strip() + ' [/INST]' }}{% endif %}
{%- endfor %}"""
ROLE_TAGS = """
{%- for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content + '<|end|>\\n' }}{% endfor %}
{{- '<|assistant|>\\n' if add_generation_prompt else eos_token }}"""


def with_tokens(tokenizer, special=(), plain=()):
    tokenizer = copied(tokenizer)
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(plain))
    return tokenizer


@cache
def chat_styles():
    """Map each style to a tokenizer, a chat template and the token that ends a turn."""
    bytes_, pieces = nfc_with_added_tokens(), sentencepiece_tokenizer()
    stripping = [AddedToken(f"<|{name}|>", rstrip=True, normalized=False) for name in ("user", "assistant", "end")]
    turns = ["<|im_start|>", "<|im_end|>"]
    return {
        "qwen3": (with_tokens(bytes_, turns, ["<think>", "</think>"]), THINKING, "<|im_end|>"),
        "turn tokens not special": (with_tokens(bytes_, plain=[*turns, "<think>", "</think>"]), THINKING, "<|im_end|>"),
        "gemma": (with_tokens(pieces, ["<start_of_turn>", "<end_of_turn>"], ["<b>"]), TURNS, "<end_of_turn>"),
        "llama2": (pieces, INSTRUCTIONS, "</s>"),
        "phi3": (with_tokens(pieces, stripping), ROLE_TAGS, "<|end|>"),
    }


def save_chat_model(folder, style):
    tokenizer, template, _ = chat_styles()[style]
    has_bos = tokenizer.token_to_id("<s>") is not None
    save_random(folder, "mistral", tokenizer=tokenizer, bos_token_id=1 if has_bos else 0)
    names = {"bos_token": "<s>", "eos_token": "</s>"} if has_bos else {"eos_token": "<|endoftext|>"}
    edit_json(folder / "tokenizer_config.json", chat_template=template, **names)
    return folder
