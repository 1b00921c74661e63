"""The supported model families. Each is a translation of its config and a table of its tensor names."""

from dataclasses import replace

from unembed.checkpoint.config import Config
from unembed.checkpoint.families import gemma, gpt, hybrids, llama
from unembed.checkpoint.spec import Spec, TensorLayout
from unembed.errors import CheckpointError

FAMILIES = llama.FAMILIES | gemma.FAMILIES | hybrids.FAMILIES | gpt.FAMILIES
# A multimodal model runs text through an ordinary text model. This maps its type to that model's default type.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "lfm2_vl": "lfm2",
    "lfm3_vl": "lfm3",
    "mistral3": "mistral",
    "llava": "llama",
    "idefics3": "llama",
    "smolvlm": "llama",
    "internvl": "qwen2",
}
_TIED_BY_DEFAULT = ("gemma3", "gemma4", "gemma4_unified", "lfm2_vl", "lfm3_vl", "mistral3", "internvl")
_ENCODERS = ("bert", "electra", "mpnet")
_OTHER_HEADS = ("Classification", "QuestionAnswering")


def read_spec(config: Config) -> Spec:
    """Translate a config.json into a Spec, or raise a CheckpointError that says why the model can't be run."""
    model_type = config.get("model_type")
    architecture = str(config.get("architectures", ""))
    if not isinstance(model_type, str):
        config.invalid("model_type", f"one of {', '.join(FAMILIES)}")
    if config.get("quantization_config") or config.get("quantization"):
        method = config.section("quantization_config").get("quant_method", "unnamed method")
        raise CheckpointError(
            f"These weights are pre-quantised ({method}). Use the original checkpoint; it can be run in int8."
        )
    if config.get("is_encoder_decoder") or "MaskedLM" in architecture or any(name in model_type for name in _ENCODERS):
        shape = "an encoder-decoder" if config.get("is_encoder_decoder") else "an encoder"
        raise CheckpointError(f"This is {shape} model ({model_type}). Use a decoder-only model, such as gpt2.")
    if model_type not in FAMILIES and model_type not in MULTIMODAL:
        config.unsupported("model_type", f"The families implemented are {', '.join(FAMILIES)}.")
    if any(head in architecture for head in _OTHER_HEADS):
        config.unsupported("architectures", "That head doesn't predict tokens: use the model it was tuned from.")
    has_remote_code = config.section("auto_map").get("AutoModelForCausalLM")
    if has_remote_code and model_type != "phi3":  # Phi-3's remote code is the standard model.
        config.unsupported("auto_map", "Code in a checkpoint is never run; remove it if the model is a standard one.")
    if model_type in MULTIMODAL:
        if config.section("text_config").get("model_type", "") in tuple(MULTIMODAL):
            config.invalid("text_config", "the config of a text model")
        spec = read_spec(Config({"model_type": MULTIMODAL[model_type]} | config.section("text_config").values))
        return replace(spec, tied=spec.tied or config.flag("tie_word_embeddings", model_type in _TIED_BY_DEFAULT))
    if model_type not in ("gemma4_text", "gemma4_unified_text"):
        config.forbid("per_layer_config")
    family = FAMILIES[model_type]
    return replace(
        family.translate(config), layout=TensorLayout(family.names, family.quirks, family.blocks, family.aliases)
    )
