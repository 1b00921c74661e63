"""Chat templates with reasoning and tool calls, one for each way in which published templates write them.

The markers are made up wherever they are meant to be learned, so that no table could know them.
"""

import json
from typing import NamedTuple

import transformers

import unembed
from support.checkpoints import byte_level_tokenizer, edit_json, save_random, save_scripted
from support.tokenizers import with_tokens
from unembed.settings.call import Settings, checked

_TURNS = """
{%- if tools %}{{ '<|turn|>system\\n' + tools | tojson + '<|over|>\\n' }}{% endif %}
{%- for m in messages %}
  {{- '<|turn|>' + m.role + '\\n' }}
  {%- if m.role == 'assistant' %}ANSWER{% elif m.role == 'tool' %}{{ '<result>' + m.content + '</result>' }}
  {%- else %}{{ m.content }}{% endif %}
  {{- '<|over|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|turn|>assistant\\n' }}PROMPT{% endif %}"""
_MUSING = "{% if m.reasoning_content %}{{ '<muse>\\n' + m.reasoning_content + '\\n</muse>\\n\\n' }}{% endif %}"
_NO_MUSING = "{{ '<muse>\\n\\n</muse>\\n\\n' if enable_thinking is false }}"
_TAGGED_JSON = """{{ m.content }}
{%- for call in m.tool_calls %}
  {{- '\\n' if m.content or not loop.first }}
  {{- '<ask>\\n{"name": "' + call.function.name + '", "arguments": ' + call.function.arguments | tojson }}
  {{- '}\\n</ask>' }}
{%- endfor %}"""
_BARE_JSON = """
{%- if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}
{%- for call in m.tool_calls %}{{ {'name': call.function.name, 'with': call.function.arguments} | tojson }}
{%- else %}{{ m.content }}{% endfor %}"""
_NAME_THEN_JSON = """{{ m.content }}
{%- for call in m.tool_calls %}{{ '[ASK]' + call.function.name + '[WITH]' + call.function.arguments | tojson }}
{%- endfor %}"""
_TAGS = """{{ m.content }}
{%- for call in m.tool_calls %}
  {{- '<ask>\\n<do=' + call.function.name + '>\\n' }}
  {%- for key, value in call.function.arguments.items() %}
    {{- '<set=' + key + '>\\n' + (value | tojson if value is iterable and value is not string else value | string) }}
    {{- '\\n</set>\\n' }}
  {%- endfor %}
  {{- '</do>\\n</ask>' + ('' if loop.last else '\\n') }}
{%- endfor %}"""
_PYTHON = """{{ m.content }}
{%- for call in m.tool_calls %}
  {{- ('<ask>[' if loop.first else ', ') + call.function.name + '(' }}
  {%- for key, value in call.function.arguments.items() %}
    {{- key + '=' + (value | tojson if value is mapping or value is iterable and value is not string and value
      and value[0] is mapping else ([value] | string)[1:-1]) + ('' if loop.last else ', ') }}
  {%- endfor %}
  {{- ')]</ask>' if loop.last else ')' }}
{%- endfor %}"""
# This one keeps reasoning only before calls, removes it from any text, and goes on with the same turn after results.
_OWN_QUOTES = """
{%- macro write(value) %}
  {%- if value is string %}{{ '<q>' + value + '<q>' }}
  {%- elif value is mapping %}{{ '{' }}
    {%- for key in value | sort %}{{ key + ':' + write(value[key]) + ('' if loop.last else ',') }}{% endfor %}{{ '}' }}
  {%- elif value is iterable %}[{% for each in value %}{{ write(each) + ('' if loop.last else ',') }}{% endfor %}]
  {%- else %}{{ value | tojson }}{% endif %}
{%- endmacro %}
{%- if tools %}{{ '<|turn|>system\\n' + write(tools) + '<|over|>\\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}{{ write(m.content) + '</result>' }}
  {%- else %}
    {{- '<|turn|>' + m.role + '\\n' if loop.first or loop.previtem.role != 'tool' }}
    {{- '<muse>aside\\n' + m.reasoning + '\\n</muse>' if m.reasoning and m.tool_calls }}
    {%- for call in m.tool_calls %}{{ '<ask>do:' + call.function.name + write(call.function.arguments) + '</ask>' }}
    {%- endfor %}
    {{- m.content.split('<muse>')[0] if m.role == 'assistant' else m.content }}
    {{- '<result>' if m.tool_calls else '<|over|>\\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}
  {{- '<|turn|>assistant\\n' + ('' if enable_thinking else '<muse>aside\\n</muse>') }}
{%- endif %}"""
_ALTERNATING = """
{%- for m in messages %}
  {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate') }}{% endif %}
  {{- '<|turn|>' + m.role + '\\n' + m.content + '<|over|>\\n' }}
{%- endfor %}
{{- '<|turn|>assistant\\n' if add_generation_prompt }}"""
_MARKERS = ("<muse>", "</muse>", "<ask>", "</ask>", "<result>", "</result>")


def _turns(answer, prompt=""):
    return _TURNS.replace("ANSWER", answer).replace("PROMPT", prompt)


class Style(NamedTuple):
    template: str
    plain: tuple[str, ...] = _MARKERS  # These are added tokens that aren't special.
    special: tuple[str, ...] = ()


# These templates write calls themselves.
NATIVE = {
    "json": Style(_turns(_MUSING + _TAGGED_JSON, _NO_MUSING)),
    "json, markers in pieces": Style(_turns(_MUSING + _TAGGED_JSON, _NO_MUSING), plain=()),
    "bare json": Style(_turns(_BARE_JSON), (), ("<|python_tag|>",)),
    "name then json": Style(_turns(_NAME_THEN_JSON), (), ("[ASK]", "[WITH]")),
    "tags": Style(_turns(_MUSING + _TAGS, _NO_MUSING + "{{ '<muse>\\n' if enable_thinking is not false }}")),
    "python": Style(_turns("{{ '<muse>' + m.thinking + '</muse>' if m.thinking }}" + _PYTHON)),
    "own quotes": Style(_OWN_QUOTES, (), (*_MARKERS, "<q>")),
}
STYLES = NATIVE | {
    "tools but no calls": Style(_turns("{{ m.content }}", _NO_MUSING), (*_MARKERS, "<tool_call>", "</tool_call>")),
    "python by vocabulary": Style(_turns("{{ m.content }}"), ("<|tool_call_start|>", "<|tool_call_end|>")),
    "list by vocabulary": Style(_ALTERNATING, ("<think>", "</think>"), ("<|tool_call|>", "<|/tool_call|>")),
    "no tools": Style(_ALTERNATING, (">x", ">\n")),
}


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "", "parameters": parameters}}


WEATHER = tool("weather", ["city"], city={"type": "string"}, days={"type": "integer", "minimum": 1, "maximum": 9})
CLOCK = tool("clock")
QUESTION = {"role": "user", "content": "The cat sat?"}


def calling(*calls, content="", **more):
    """Return an assistant's message with calls, each of which is a name and its arguments."""
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    tool_calls = [{"id": f"call{i}", "type": "function", "function": each} for i, each in enumerate(functions)]
    return {"role": "assistant", "content": content, "tool_calls": tool_calls} | more


def style_tokenizer(style):
    return with_tokens(byte_level_tokenizer(), ["<|turn|>", "<|over|>", *STYLES[style].special], STYLES[style].plain)


def _with_template(folder, style):
    edit_json(folder / "tokenizer_config.json", chat_template=STYLES[style].template, eos_token="<|endoftext|>")
    return folder


def save_style(folder, style):
    """Save a random model that has this style's template."""
    save_random(folder, tokenizer=style_tokenizer(style), max_position_embeddings=4096)
    return _with_template(folder, style)


def processor_for(model, messages, **settings):
    return model.logits_processor(messages, Settings(**checked(settings)))


def scripted_model(folder, model, style, answer, messages=(QUESTION,), **settings):
    """Load a model like `model` that, whatever it has been made to write so far, next wants the answer's next token."""
    ids = processor_for(model, list(messages), **settings).prompt.ids + model.tokenizer.encode(answer + "<|over|>")
    return unembed.load(_with_template(save_scripted(folder, ids, style_tokenizer(style)), style), backend="torch")


def their_text(model, messages, **options):
    """Render messages with Transformers."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model.checkpoint.folder)
    return tokenizer.apply_chat_template(json.loads(json.dumps(messages)), tokenize=False, **options)
