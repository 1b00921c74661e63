"""Declares the settings that are fixed when a model is loaded."""

from dataclasses import dataclass
from functools import partial

from unembed.errors import SettingError
from unembed.settings.declaring import SWITCH, declarations, integer, name_or_path, one_of, setting, text

MAX_THREADS = 256
NO_DRAFT = "none"
_runtime = partial(setting, "model", env=True)


@dataclass(frozen=True)
class Runtime:
    """Holds the settings that decide how a model is loaded and where it runs."""

    adapter: str | None = _runtime(
        None,
        name_or_path("PATH"),
        "Apply a LoRA adapter in PEFT's format, from a folder or a Hugging Face id.",
        env=False,
    )
    tokenizer: str | None = _runtime(
        None, name_or_path("MODEL"), "Use the tokenizer of this model, folder or GGUF file.", env=False
    )
    draft: str | None = _runtime(
        None,
        name_or_path("MODEL"),
        "A smaller model with the same vocabulary, for speculative decoding on a CPU. The text is the same, only "
        "faster. Default: one that suits the model, if its alias names any; none turns that off.",
        env=False,
    )
    backend: str = _runtime(
        "auto",
        one_of("auto", "kernels", "torch"),
        "What runs the model: kernels (unembed's own, faster), torch (PyTorch), or auto to use kernels if possible.",
    )
    device: str = _runtime("cpu", text("NAME"), "Where the model runs: cpu, cuda, cuda:N or mps.")
    threads: int | None = _runtime(
        None,
        integer(1, MAX_THREADS, f"a whole number from 1 to {MAX_THREADS}"),
        "How many CPU threads to use. Default: one for each available physical core.",
    )
    quantize: str = _runtime(
        "none",
        one_of("none", "int8"),
        "Quantisation: int8 is faster but changes the results slightly, and none is exact.",
    )
    compile: bool = _runtime(
        False, SWITCH, "On CUDA, wait for the kernels to compile instead of starting on PyTorch.", env=False
    )
    prefix_cache: int | None = _runtime(
        None,
        integer(),
        "How many tokens of KV cache to keep for later prompts that start the same way. "
        "Default: 8,192, or as many as fit in 1 GB if that is fewer.",
    )

    def __post_init__(self) -> None:
        for name, declared in RUNTIME.items():
            if getattr(self, name) is not declared.default:
                object.__setattr__(self, name, declared.check(getattr(self, name)))
        if self.quantize == "int8" and (self.backend == "torch" or self.device != "cpu"):
            raise SettingError(
                "`quantize` int8 needs the CPU kernels, so it can't be used with `backend` torch or another `device`."
            )
        if self.backend == "kernels" and not (self.device == "cpu" or self.is_on_cuda):
            raise SettingError("`backend` kernels needs the `device` cpu or cuda.")

    @property
    def needs_kernels(self) -> bool:
        return self.backend == "kernels" or self.quantize == "int8"

    @property
    def is_on_cuda(self) -> bool:
        return self.device.startswith("cuda")


RUNTIME = declarations(Runtime)
