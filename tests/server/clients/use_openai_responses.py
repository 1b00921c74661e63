import json

from openai import OpenAI
from task import FACT, GREETING, QUESTION, TOOL, Person, get_weather, report

client, model = OpenAI(), "gpt-6.2-sol"
greeting = client.responses.create(model=model, instructions="Be brief.", input=GREETING)

tools = [{"type": "function", **TOOL}]
asked = client.responses.create(model=model, input=QUESTION, tools=tools)
results = [
    {"type": "function_call_output", "call_id": item.call_id, "output": get_weather(**json.loads(item.arguments))}
    for item in asked.output
    if item.type == "function_call"
]
with client.responses.stream(model=model, previous_response_id=asked.id, input=results, tools=tools) as stream:
    weather = stream.get_final_response()

person = client.responses.parse(model=model, input=FACT, text_format=Person)
report(greeting.output_text, weather.output_text, person.output_parsed)
