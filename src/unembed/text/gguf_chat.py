"""Find a GGUF model's chat template, in its metadata or from what Ollama keeps beside it."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from unembed.checkpoint.ollama import Modelfile


class _TurnFormat(NamedTuple):
    """A turn is `start`, the role, `after_role`, the message and then `end`."""

    name: str
    renderers: tuple[str, ...]  # The names of Ollama's renderers for this format start with one of these.
    start: str
    after_role: str
    end: str
    renamed_roles: Mapping[str, str] = {}

    def template(self) -> str:
        roles = {role: self.renamed_roles.get(role, role) for role in ("system", "user", "assistant")}
        headers = json.dumps({role: self.start + name + self.after_role for role, name in roles.items()})
        return (
            f"{{% set headers = {headers} %}}{{% for m in messages if m.role in headers %}}"
            f"{{{{ headers[m.role] + m.content + {json.dumps(self.end)} }}}}{{% endfor %}}"
            "{{ headers.assistant if add_generation_prompt }}"
        )


_TURN_FORMATS = (
    _TurnFormat("Gemma", (), "<start_of_turn>", "\n", "<end_of_turn>\n", {"assistant": "model", "system": "user"}),
    _TurnFormat("Gemma 4", ("gemma4",), "<|turn>", "\n", "<turn|>\n", {"assistant": "model"}),
    _TurnFormat("Llama 3", (), "<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>"),
    _TurnFormat("Granite", (), "<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>\n"),
    _TurnFormat("ChatML", ("qwen3", "lfm", "olmo3"), "<|im_start|>", "\n", "<|im_end|>\n"),
)


def _turn_format(modelfile: Modelfile) -> _TurnFormat | None:
    """Return the format whose markers are all in Ollama's Go template, or that its renderer writes."""
    for each in _TURN_FORMATS:
        markers = (each.start, each.after_role.strip(), each.end.strip())
        if modelfile.renderer.startswith(each.renderers) or all(mark in modelfile.go_template for mark in markers):
            return each
    return None


def chat_config(metadata: Mapping[str, Any], modelfile: Modelfile | None) -> dict[str, Any]:
    """Return the chat templates as a tokenizer_config.json has them.

    `chat_template_note` says why there is no template, or that a plain one stands in for the model's own.
    `default_system_message` and `opening_messages` are from Ollama's Modelfile.
    """
    prefix = "tokenizer.chat_template"
    templates = {
        key.removeprefix(prefix).removeprefix(".") or "default": value
        for key, value in metadata.items()
        if (key == prefix or key.startswith(f"{prefix}.")) and isinstance(value, str) and value
    }
    config: dict[str, Any] = {}
    if modelfile and not templates:
        if turns := _turn_format(modelfile):
            templates["default"] = turns.template()
            config["chat_template_note"] = (
                f"The file has no Jinja chat template, and Ollama's own isn't run. Plain {turns.name} turns stand in "
                "for it, with no tools and no switch for thinking."
            )
        elif modelfile.renderer or modelfile.go_template.replace(" ", "").strip() not in ("", "{{.Prompt}}"):
            config["chat_template_note"] = "The file has no Jinja chat template, and Ollama's own can't be run here."
    if modelfile:
        config |= {"default_system_message": modelfile.system, "opening_messages": modelfile.messages}
    return config | {"chat_template": templates} if templates else config
