"""A tiny model that is scripted to answer one question with reasoning, some text and two tool calls."""

import json

import unembed
from support.checkpoints import byte_level_tokenizer, save_scripted

TEMPLATE = """\
{%- if tools %}tools:{% for tool in tools %}{{ tool.function | tojson }}{% endfor %}<|end|>{% endif %}
{%- for m in messages %}{{ m.role }}:
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|endoftext|>
{%- endfor %}
{%- if add_generation_prompt %}assistant:{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 9}}, "required": ["city"]}
FUNCTIONS = [{"name": "rain", "parameters": CITY}, {"name": "time"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
QUESTION = "Wet?"
REASONING = "I must \x1b[2J ask."  # A terminal would act on that if it weren't escaped.
TEXT = "Wait."
CALLS = [{"name": "rain", "arguments": {"city": "Köln"}}, {"name": "time", "arguments": {}}]
WRITTEN_CALLS = "".join(f"<call>{json.dumps(call, ensure_ascii=False)}</call>" for call in CALLS)


def save_thinker(folder):
    """Save and prepare the model. It follows its script only after QUESTION with TOOLS."""
    tokenizer = byte_level_tokenizer().from_str(byte_level_tokenizer().to_str())
    tokenizer.add_tokens(["<think>", "</think>", "<call>", "</call>"])
    save_scripted(folder, [0] * 1000, tokenizer)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    prompt = unembed.Model(folder).tokenize(QUESTION, tools=TOOLS).ids
    script = prompt + tokenizer.encode(f"<think>{REASONING}</think>{TEXT}{WRITTEN_CALLS}").ids
    return unembed.load(save_scripted(folder, script + [0] * 400, tokenizer))
