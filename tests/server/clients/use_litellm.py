import json

from litellm import completion
from task import FACT, GREETING, QUESTION, TOOL, Person, get_weather, report

model = "openai/gpt-6.1-sol"
greeting = completion(model=model, messages=[{"role": "user", "content": GREETING}])

tools = [{"type": "function", "function": TOOL}]
messages = [{"role": "user", "content": QUESTION}]
messages.append(completion(model=model, messages=messages, tools=tools).choices[0].message)
for call in messages[-1].tool_calls:
    result = get_weather(**json.loads(call.function.arguments))
    messages.append({"role": "tool", "tool_call_id": call.id, "name": call.function.name, "content": result})
weather = completion(model=model, messages=messages, tools=tools)

filled = completion(model=model, messages=[{"role": "user", "content": FACT}], response_format=Person)
person = Person.model_validate_json(filled.choices[0].message.content)
report(greeting.choices[0].message.content, weather.choices[0].message.content, person)
