"""llama.cpp and Transformers, on the same weights."""

from contextlib import contextmanager

from common import THREADS, WORK, seconds

from unembed.checkpoint.places import hub_id


def gguf(name, kind=None):
    import to_gguf

    path = WORK / f"{name}-{kind or 'stored'}.gguf"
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
    """Only llama_decode is timed, with no sampling."""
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
