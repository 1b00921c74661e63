"""What every client is asked to do: answer in words, answer with a tool's help, and fill in a schema."""

import json

from pydantic import BaseModel

GREETING = "Say hello."
QUESTION = "What is the weather in Paris?"
FACT = "Ada is 36 years old. Give her name and age."
TOOL = {
    "name": "get_weather",
    "description": "Get the weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
cities = []


class Person(BaseModel):
    name: str
    age: int


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    cities.append(city)
    return f"It is 23 degrees and sunny in {city}."


def report(greeting, weather, person):
    print(json.dumps({"greeting": greeting, "cities": cities, "weather": weather, "person": person.model_dump()}))
