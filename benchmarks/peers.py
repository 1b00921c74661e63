"""llama.cpp and Transformers, on the same weights."""

from contextlib import contextmanager
from itertools import pairwise, product
from pathlib import Path

from common import THREADS, WORK, seconds

from unembed.checkpoint.resolve import hub_id


def gguf(name, kind=None):
    """The path of a model's GGUF file, which is made once. `name` may be such a path already."""
    if name.endswith(".gguf"):
        return name
    import to_gguf

    path = WORK / f"{Path(name).name}-{kind or 'stored'}.gguf"
    if not path.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        unfinished = str(path.with_suffix(".new"))
        to_gguf.convert(hub_id(name)[0], unfinished)
        if kind:
            to_gguf.quantize(unfinished, kind)
        path.with_suffix(".new").rename(path)
    return str(path)


@contextmanager
def llama_cpp(name, kind=None, context=1024, threads=THREADS, **options):
    """The model with flash attention on and off. The faster one counts."""
    from llama_cpp import Llama

    settings = {"n_ctx": context, "n_threads": threads, "n_threads_batch": threads, "verbose": False} | options
    models = {f"flash_{flash}": Llama(gguf(name, kind), flash_attn=flash, **settings) for flash in (True, False)}
    yield models
    for model in models.values():
        model.close()


def llama_seconds(model, untimed, steps):
    """Only `Llama.eval` is timed, with no sampling."""
    model.reset()
    if untimed:
        model.eval(untimed)
    return seconds(lambda: [model.eval(step) for step in steps])


def transformers_model(folder):
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(THREADS)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval().requires_grad_(False)


def batched_seconds(model, prompts, new, flash):
    """For all the prompts at once, and then `new` logits for each. Sampling and setting up aren't timed."""
    import llama_cpp

    rows, length = len(prompts), len(prompts[0])
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_seq_max, settings.n_batch = rows * max(256, length + new), rows, rows * length
    settings.n_threads = settings.n_threads_batch = THREADS
    settings.flash_attn_type = int(flash)
    context = llama_cpp.llama_init_from_model(model.model, settings)
    batch = llama_cpp.llama_batch_init(rows * length, 0, 1)

    def decode(start, stop):
        batch.n_tokens = rows * (stop - start)
        for i, (row, position) in enumerate(product(range(rows), range(start, stop))):
            batch.token[i] = prompts[row][position % length]
            batch.pos[i] = position
            batch.n_seq_id[i] = 1
            batch.seq_id[i][0] = row
            batch.logits[i] = position == stop - 1
        if llama_cpp.llama_decode(context, batch):
            raise RuntimeError("llama.cpp failed to decode a batch.")

    spent = seconds(lambda: [decode(*span) for span in pairwise([0, *range(length, length + new)])])
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    return spent
