"""What a user of llama-cpp-python would write: python llama_script.py MODEL.gguf PROMPT TOKENS THREADS FLASH"""

import sys

from llama_cpp import Llama

path, prompt, count, threads, flash = sys.argv[1:]
model = Llama(
    path, n_threads=int(threads), n_threads_batch=int(threads), flash_attn=flash == "1", seed=1, verbose=False
)
for piece in model(prompt, max_tokens=int(count), stream=True, logit_bias={model.token_eos(): -1e9}):
    print(piece["choices"][0]["text"], end="", flush=True)
