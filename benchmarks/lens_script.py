"""TransformerLens on GPT-2: the sweeps of heads, positions and paths, as quickly as its hooks allow.

Each block's runs are one batch, only the last position is unembedded, and a run stops at the last block that it needs.
Its `start_at_layer` would gain nothing, since the earlier blocks still run. The script prints JSON. The package pins
its own version of Transformers, so it may need an environment of its own.
"""

import json
import sys
import time

import torch
from transformer_lens.model_bridge import TransformerBridge

prompt, other, right, wrong, threads, *receivers = sys.argv[1:]
torch.set_num_threads(int(threads))
torch.set_grad_enabled(False)
model = TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu")
tokens, other_tokens = model.to_tokens(prompt), model.to_tokens(other)
pair = [model.to_single_token(right), model.to_single_token(wrong)]
BLOCKS = HEADS = 12
POSITIONS = tokens.shape[1]
QUERIES = [tuple(map(int, name.split(".")[:2])) for name in receivers]


def differences(rows, hooks):
    last_only = "unembed.hook_in", lambda x, hook: x[:, -1:]
    logits = model.run_with_hooks(tokens.repeat(rows, 1), fwd_hooks=[*hooks, last_only])
    return logits[:, -1, pair[0]] - logits[:, -1, pair[1]]


def cache_of(ids, suffix):
    return model.run_with_cache(ids, names_filter=lambda name: name.endswith(suffix), return_type=None)[1]


def each_head(block, source=None):
    """Make the hook that changes head i in row i of the batch."""

    def change(z, hook):
        z[range(HEADS), :, range(HEADS)] = 0 if source is None else source[name][0].transpose(0, 1)
        return z

    name = f"blocks.{block}.attn.hook_z"
    return name, change


def zeroed_heads():
    return [differences(HEADS, [each_head(block)]) for block in range(BLOCKS)]


def patched_heads():
    source = cache_of(other_tokens, "hook_z")
    return [differences(HEADS, [each_head(block, source)]) for block in range(BLOCKS)]


def patched_positions():
    source = cache_of(other_tokens, "hook_resid_post")

    def each_position(name):
        def change(x, hook):
            x[range(POSITIONS), range(POSITIONS)] = source[name][0]
            return x

        return name, change

    return [differences(POSITIONS, [each_position(f"blocks.{block}.hook_resid_post")]) for block in range(BLOCKS)]


def patched_paths():
    source, own = cache_of(other_tokens, "hook_z"), cache_of(tokens, "hook_z")
    last = max(block for block, _ in QUERIES)
    seen = {}

    def hold(name):
        return name, lambda z, hook: own[name].repeat(HEADS, 1, 1, 1)

    def read(block, head):
        return f"blocks.{block}.attn.hook_q", lambda q, hook: seen.update({(block, head): q[:, :, head].clone()})

    def write(block, head):
        def change(q, hook):
            q[:, :, head] = seen[block, head]
            return q

        return f"blocks.{block}.attn.hook_q", change

    found = []
    for block in range(last):
        held = [hold(f"blocks.{later}.attn.hook_z") for later in range(block + 1, last + 1)]
        hooks = [each_head(block, source), *held, *(read(*each) for each in QUERIES)]
        model.run_with_hooks(tokens.repeat(HEADS, 1), fwd_hooks=hooks, stop_at_layer=last + 1)
        found.append(differences(HEADS, [write(*each) for each in QUERIES]))
    return [*found, plain.repeat(HEADS * (BLOCKS - last))]


plain = differences(1, [])
differences(HEADS, [])  # to warm up
report = {}
for sweep in (zeroed_heads, patched_heads, patched_positions, patched_paths):
    started = time.perf_counter()
    changes = (torch.cat(sweep()) - plain).tolist()
    report[sweep.__name__] = {"seconds": time.perf_counter() - started, "changes": changes}
print(json.dumps(report))
