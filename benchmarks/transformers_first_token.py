"""Load a model with Transformers and print one token: python transformers_first_token.py FOLDER DTYPE PROMPT"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

folder, dtype, prompt = sys.argv[1:]
tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=1)
print(tokenizer.decode(ids[0, -1]), flush=True)
