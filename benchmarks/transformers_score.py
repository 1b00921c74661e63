"""Perplexity with Transformers, in the windows `unembed score` uses: python transformers_score.py FOLDER FILE"""

import sys
from pathlib import Path

import torch
from peers import transformers_model
from tokenizers import Tokenizer

CHUNK = 256  # positions whose logits are held at once
folder, text = Path(sys.argv[1]), Path(sys.argv[2]).read_text()
model = transformers_model(folder)
ids = torch.tensor([model.config.bos_token_id, *Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids])
window, done, loss = min(4096, model.config.max_position_embeddings), 1, 0.0
for begin in range(0, len(ids), window // 2):
    end = min(begin + window, len(ids))
    if end > done:
        hidden = model.base_model(ids[None, begin : end - 1], use_cache=False).last_hidden_state[0, done - end :]
        for states, targets in zip(hidden.split(CHUNK), ids[done:end].split(CHUNK), strict=True):
            loss += torch.nn.functional.cross_entropy(model.lm_head(states), targets, reduction="sum").item()
        done = end
print(-loss)
