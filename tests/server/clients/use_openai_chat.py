import json

from openai import OpenAI
from task import FACT, GREETING, QUESTION, TOOL, Person, get_weather, report

completions, model = OpenAI().chat.completions, "gpt-6.2-sol"
greeting = completions.create(model=model, messages=[{"role": "user", "content": GREETING}])

tools = [{"type": "function", "function": TOOL}]
messages = [{"role": "user", "content": QUESTION}]
with completions.stream(model=model, messages=messages, tools=tools) as stream:
    messages.append(stream.get_final_completion().choices[0].message)
for call in messages[-1].tool_calls:
    result = get_weather(**json.loads(call.function.arguments))
    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
weather = completions.create(model=model, messages=messages, tools=tools)

person = completions.parse(model=model, messages=[{"role": "user", "content": FACT}], response_format=Person)
report(greeting.choices[0].message.content, weather.choices[0].message.content, person.choices[0].message.parsed)
