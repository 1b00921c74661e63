"""`--device cuda` beside compiled Transformers: python benchmarks/gpu.py [--tokens 256] [--rounds 5] [SHAPE ...]

The weights are random, in the shapes of the real models, so nothing is downloaded.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from common import alternate, cold, report, scratch, seconds
from tokenizers import Tokenizer, models, pre_tokenizers

import unembed

# vocabulary, width, MLP width, layers, heads, KV heads
SHAPES = {"135M": (49152, 576, 1536, 30, 9, 3), "1.7B": (49152, 2048, 8192, 24, 32, 32)}
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}


def random_model(folder, shape):
    config = transformers.LlamaConfig(
        **dict(zip(("vocab_size", "hidden_size", "intermediate_size"), shape[:3], strict=True)),
        **dict(zip(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), shape[3:], strict=True)),
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({str(i): i for i in range(config.vocab_size)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    return model.eval().requires_grad_(False)


def finished(work):
    work()
    torch.cuda.synchronize()


def memory_bandwidth():
    """In bytes a second: the better of reading 8 GB, and of copying 4 GB with the reads and the writes counted."""
    memory = torch.rand(2, 1 << 30, device="cuda")
    works = {"read": memory.sum, "copy": partial(memory[0].copy_, memory[1])}
    repeated = {name: partial(finished, lambda work=work: [work() for _ in range(10)]) for name, work in works.items()}
    spent = alternate(3, **{name: partial(seconds, work) for name, work in repeated.items()})
    return 10 * memory.nbytes / min(spent.values())


def compare(name, tokens, rounds, folder):
    theirs = random_model(folder, SHAPES[name])
    ours = unembed.load(folder, device="cuda", backend="kernels")
    size = sum(parameter.nbytes for parameter in theirs.parameters())
    ids = np.random.default_rng(0).integers(3, SHAPES[name][0], (64, 512))
    compiling = transformers.CompileConfig(mode="reduce-overhead")

    def their_generate(rows):
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        prompts = torch.tensor(ids[:rows, :16], device="cuda")
        theirs.generate(
            prompts, do_sample=True, cache_implementation="static", compile_config=compiling, **lengths, **SAMPLING
        )

    def our_generate(rows):
        prompts = [" ".join(map(str, row)) for row in ids[:rows, :16]]
        list(ours.generate_batch(prompts, max_tokens=tokens, ignore_eos=True, **SAMPLING))

    text, long = " ".join(map(str, ids[0])), torch.tensor(ids[:1], device="cuda")
    works = {
        "Decode": (tokens, partial(our_generate, 1), partial(their_generate, 1)),
        "Decode 64 rows": (64 * tokens, partial(our_generate, 64), partial(their_generate, 64)),
        "Prefill 512": (512, partial(ours.inspect, text), partial(theirs, long, logits_to_keep=1)),
        "Score 512": (512, partial(ours.score, text), partial(theirs, long, labels=long)),
    }
    for work, (count, mine, other) in works.items():
        contestants = {"ours": partial(cold, ours, mine), "theirs": partial(seconds, partial(finished, other))}
        alternate(1, warm_up=False, **contestants)  # both sides capture their graphs only in a second run
        rate, peer = (count / spent for spent in alternate(rounds, **contestants).values())
        share = ""
        if work == "Decode":
            bandwidth = memory_bandwidth()
            share = f"{rate * size / bandwidth:.1%} of {bandwidth / 1e9:,.0f} GB/s"
        report(work, f"{name}, random weights", rate, peer, "tok/s", "", "Transformers", share=share)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES))
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name())
    for shape in arguments.shapes:
        with scratch() as temporary:
            compare(shape, arguments.tokens, arguments.rounds, temporary)
