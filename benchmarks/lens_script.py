"""TransformerLens on GPT-2: its first result, and zeroing each head in turn, one run a head and in batches.

It prints JSON. The package pins its own version of Transformers, so it may need an environment of its own.
"""

import json
import sys
import time

started = time.perf_counter()

import torch  # noqa: E402
from transformer_lens.model_bridge import TransformerBridge  # noqa: E402

prompt, right, wrong, threads = sys.argv[1:]
torch.set_num_threads(int(threads))
torch.set_grad_enabled(False)
model = TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu")
tokens = model.to_tokens(prompt)
pair = [model.to_single_token(right), model.to_single_token(wrong)]


def differences(logits):
    return (logits[:, -1, pair[0]] - logits[:, -1, pair[1]]).tolist()


def zeroed(block, heads):
    """A row of the batch for each head."""

    def hook(z, hook):
        z[range(len(heads)), :, heads] = 0
        return z

    batch = tokens.repeat(len(heads), 1)
    return differences(model.run_with_hooks(batch, fwd_hooks=[(f"blocks.{block}.attn.hook_z", hook)]))


[plain] = differences(model(tokens))
report = {"first": time.perf_counter() - started}
for name, groups in {"loop": [[head] for head in range(12)], "batched": [list(range(12))]}.items():
    started = time.perf_counter()
    changes = [value - plain for block in range(12) for heads in groups for value in zeroed(block, heads)]
    report[name] = time.perf_counter() - started
print(json.dumps(report | {"changes": changes}))
