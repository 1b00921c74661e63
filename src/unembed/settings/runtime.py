"""The settings of a loaded model."""

from dataclasses import dataclass

from unembed.errors import SettingError
from unembed.settings.declaring import SWITCH, declarations, one_of, place, setting, text, whole

MAX_THREADS = 256


@dataclass(frozen=True)
class Runtime:
    adapter: str | None = setting(None, place("PATH"), "model", "A PEFT LoRA adapter: a folder or Hub id.")
    tokenizer: str | None = setting(None, place("MODEL"), "model", "Take the tokenizer from this model or folder.")
    backend: str = setting("auto", one_of("auto", "kernels", "torch"), "model", "auto, kernels or torch.", env=True)
    device: str = setting("cpu", text("NAME"), "model", "cpu, cuda, cuda:N or mps.", env=True)
    threads: int | None = setting(
        None,
        whole(1, MAX_THREADS, f"a whole number from 1 to {MAX_THREADS}"),
        "model",
        "Default: the physical cores this process may use.",
        env=True,
    )
    quantize: str = setting(
        "none", one_of("none", "int8"), "model", "none, or int8 to trade exactness for speed.", env=True
    )
    compile: bool = setting(
        False, SWITCH, "model", "On CUDA, wait for the kernels to compile rather than start on torch.", "--compile"
    )
    prefix_cache: int | None = setting(
        None,
        whole(),
        "model",
        "Tokens kept for later rows and calls that start the same way. Default: 8,192, or what 1 GB holds.",
        env=True,
    )

    def __post_init__(self) -> None:
        for name, declared in RUNTIME.items():
            if getattr(self, name) is not declared.default:
                object.__setattr__(self, name, declared.check(getattr(self, name)))
        if self.quantize == "int8" and (self.backend == "torch" or self.device != "cpu"):
            raise SettingError(
                "`quantize` int8 runs on the CPU kernels, so it doesn't go with `backend` torch or another `device`."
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
