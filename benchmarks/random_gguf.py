"""A GGUF file of random blocks, with the shapes and types of Llama 3 8B as Q4_K_M."""

import itertools

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

LAYERS, WIDTH, MLP_WIDTH, HEADS, KV_HEADS, VOCAB = 32, 4096, 14_336, 32, 8, 128_256
KV_WIDTH = WIDTH // HEADS * KV_HEADS
KV_BYTES_PER_TOKEN = LAYERS * 2 * KV_WIDTH * 4  # in float32
Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K
# A block's float16 fields by their place, which give weights a mean near 0 and a spread near 0.02.
_HALVES = {Q4_K: {0: 8e-5, 1: 6e-4}, Q6_K: {-1: 1.5e-5}}


def _matrices():
    """Yield each one's name, outputs, inputs and type. Half of the blocks give 6 bits to two of theirs."""
    yield "token_embd", VOCAB, WIDTH, Q4_K
    yield "output", VOCAB, WIDTH, Q6_K
    for layer in range(LAYERS):
        finer = Q6_K if layer < LAYERS // 8 or layer >= 7 * LAYERS // 8 or (layer - LAYERS // 8) % 3 == 2 else Q4_K
        for name, outputs in {"attn_q": WIDTH, "attn_k": KV_WIDTH, "attn_output": WIDTH}.items():
            yield f"blk.{layer}.{name}", outputs, WIDTH, Q4_K
        yield f"blk.{layer}.attn_v", KV_WIDTH, WIDTH, finer
        yield f"blk.{layer}.ffn_gate", MLP_WIDTH, WIDTH, Q4_K
        yield f"blk.{layer}.ffn_up", MLP_WIDTH, WIDTH, Q4_K
        yield f"blk.{layer}.ffn_down", WIDTH, MLP_WIDTH, finer


def _random_blocks(rng, weights, kind):
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 2**16, (weights // length, size // 2), np.uint16).view(np.float16)
    for place, value in _HALVES[kind].items():
        blocks[:, place] = value
    return blocks.view(np.uint8)


def _add_tokenizer(writer):
    """Every byte, then pairs of bytes, then triples. "a" is in no merge."""
    alphabet = sorted(ByteLevel.alphabet())
    letters = [letter for letter in alphabet if letter != "a"]
    pairs = list(itertools.product(letters, letters))
    triples = itertools.product(map("".join, pairs), letters)
    merges = list(itertools.islice(itertools.chain(pairs, triples), VOCAB - len(alphabet) - 1))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([*alphabet, *map("".join, merges), "<|end_of_text|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * (VOCAB - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(list(map(" ".join, merges)))
    writer.add_bos_token_id(VOCAB - 1)
    writer.add_eos_token_id(VOCAB - 1)


def write_llama_8b(path):
    """Write the file's 4.9 GB, a tensor at a time."""
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_block_count(LAYERS)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(MLP_WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500_000)
    _add_tokenizer(writer)
    norms = ["output_norm", *(f"blk.{layer}.{part}_norm" for layer in range(LAYERS) for part in ("attn", "ffn"))]
    for name in norms:
        writer.add_tensor_info(f"{name}.weight", (WIDTH,), np.float32, 4 * WIDTH)
    for name, outputs, inputs, kind in _matrices():
        shape = gguf.quant_shape_to_byte_shape((outputs, inputs), kind)
        writer.add_tensor_info(f"{name}.weight", shape, np.uint8, shape[0] * shape[1], kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _ in norms:
        writer.write_tensor_data(np.ones(WIDTH, np.float32))
    for _, outputs, inputs, kind in _matrices():
        writer.write_tensor_data(_random_blocks(rng, outputs * inputs, kind))
    writer.close()
