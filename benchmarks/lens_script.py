"""TransformerLens on GPT-2: the sweeps of heads, positions and paths, as quickly as we could make it do them.

Each block's runs are one batch. It starts at the first block that changes, from the cached residual stream, and stops
at the last that it needs. The blocks are called directly, since `start_at_layer` still runs the earlier ones. Only the
last position goes through the last MLP and is unembedded. The script prints JSON. The package pins its own version of
Transformers, so it may need an environment of its own.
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
CAUSAL_MASK = torch.full((1, 1, POSITIONS, POSITIONS), -torch.inf).triu(1)


def run_blocks(stream, blocks, hooks):
    with model.hooks(fwd_hooks=hooks):
        for block in blocks:
            output = model.blocks[block](stream, attention_mask=CAUSAL_MASK)
            stream = output[0] if isinstance(output, tuple) else output
    return stream


def differences(stream, first_block, hooks=()):
    last_only = f"blocks.{BLOCKS - 1}.mlp.hook_in", lambda x, hook: x[:, -1:].contiguous()
    stream = run_blocks(stream, range(first_block, BLOCKS), [*hooks, last_only])
    logits = model.unembed(model.ln_final(stream[:, -1:]))[:, 0]
    return logits[:, pair[0]] - logits[:, pair[1]]


def cache_of(ids, *suffixes):
    return model.run_with_cache(ids, names_filter=lambda name: name.endswith(suffixes), stop_at_layer=BLOCKS)[1]


def stream_before(block, cache, rows=HEADS):
    return cache[f"blocks.{block}.hook_resid_pre"].repeat(rows, 1, 1)


def each_head(block, source=None):
    """Make the hook that changes head i in row i of the batch."""

    def change(z, hook):
        z[range(HEADS), :, range(HEADS)] = 0 if source is None else source[name][0].transpose(0, 1)
        return z

    name = f"blocks.{block}.attn.hook_z"
    return name, change


def zeroed_heads(source=None):
    own = cache_of(tokens, "hook_resid_pre")
    return [differences(stream_before(block, own), block, [each_head(block, source)]) for block in range(BLOCKS)]


def patched_heads():
    return zeroed_heads(cache_of(other_tokens, "hook_z"))


def patched_positions():
    source, own = cache_of(other_tokens, "hook_resid_post"), cache_of(tokens, "hook_resid_post")
    found = []
    for block in range(BLOCKS):
        name = f"blocks.{block}.hook_resid_post"
        stream = own[name].repeat(POSITIONS, 1, 1)
        stream[range(POSITIONS), range(POSITIONS)] = source[name][0]
        found.append(differences(stream, block + 1))
    return found


def patched_paths():
    source, own = cache_of(other_tokens, "hook_z"), cache_of(tokens, "hook_z", "hook_resid_pre")
    first, last = min(QUERIES)[0], max(QUERIES)[0]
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
        run_blocks(stream_before(block, own), range(block, last + 1), hooks)
        found.append(differences(stream_before(first, own), first, [write(*each) for each in QUERIES]))
    return [*found, plain.repeat(HEADS * (BLOCKS - last))]


plain = differences(stream_before(0, cache_of(tokens, "hook_resid_pre")), 0)[:1]  # This warms up too.
report = {}
for sweep in (zeroed_heads, patched_heads, patched_positions, patched_paths):
    started = time.perf_counter()
    changes = (torch.cat(sweep()) - plain).tolist()
    report[sweep.__name__] = {"seconds": time.perf_counter() - started, "changes": changes}
print(json.dumps(report))
