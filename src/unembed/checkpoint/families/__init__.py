"""Each family of models is a translation of its config and a table of its tensor names."""

from dataclasses import replace

from unembed.checkpoint.config import Config
from unembed.checkpoint.families import gemma, gpt, hybrids, llama
from unembed.checkpoint.spec import Spec, TensorLayout
from unembed.errors import CheckpointError

FAMILIES = llama.FAMILIES | gemma.FAMILIES | hybrids.FAMILIES | gpt.FAMILIES
# Models that also read images or sound, and run text through a plain text model. Each has its usual kind of that.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_vl": "qwen3_vl_text",
    "lfm2_vl": "lfm2",
    "mistral3": "mistral",
    "llava": "llama",
    "idefics3": "llama",
    "smolvlm": "llama",
    "internvl": "qwen2",
}
_TIED_UNLESS_SAID = ("gemma3", "gemma4", "lfm2_vl", "mistral3", "internvl")
_ENCODERS = ("bert", "electra", "mpnet")
_OTHER_HEADS = ("Classification", "QuestionAnswering")


def read_spec(config: Config) -> Spec:
    """Translate a config, or say what kind of model it is and why that can't be run."""
    kind = config.get("model_type")
    architecture = str(config.get("architectures", ""))
    if not isinstance(kind, str):
        config.invalid("model_type", f"one of {', '.join(FAMILIES)}")
    if config.get("quantization_config") or config.get("quantization"):
        method = config.section("quantization_config").get("quant_method", "unnamed method")
        raise CheckpointError(
            f"These weights are pre-quantised ({method}). Use the original checkpoint; it can be run in int8."
        )
    if config.get("is_encoder_decoder") or "MaskedLM" in architecture or any(name in kind for name in _ENCODERS):
        shape = "an encoder-decoder" if config.get("is_encoder_decoder") else "an encoder"
        raise CheckpointError(f"This is {shape} model ({kind}). Use a decoder-only model, such as gpt2.")
    if kind not in FAMILIES and kind not in MULTIMODAL:
        config.unsupported("model_type", f"The families implemented are {', '.join(FAMILIES)}.")
    if any(head in architecture for head in _OTHER_HEADS):
        config.unsupported("architectures", "That head doesn't predict tokens: use the model it was tuned from.")
    brings_code = config.section("auto_map").get("AutoModelForCausalLM")
    if brings_code and kind != "phi3":  # Phi-3's own code is the standard one
        config.unsupported("auto_map", "Code in a checkpoint is never run; remove it if the model is a standard one.")
    if kind in MULTIMODAL:
        if config.section("text_config").get("model_type", "") in tuple(MULTIMODAL):
            config.invalid("text_config", "the config of a text model")
        spec = read_spec(Config({"model_type": MULTIMODAL[kind]} | config.section("text_config").values))
        return replace(spec, tied=spec.tied or config.flag("tie_word_embeddings", kind in _TIED_UNLESS_SAID))
    if kind != "gemma4_text":
        config.forbid("per_layer_config")
    family = FAMILIES[kind]
    return replace(family.translate(config), layout=TensorLayout(family.names, family.quirks, family.blocks))
