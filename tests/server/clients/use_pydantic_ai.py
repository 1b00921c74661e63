from pydantic_ai import Agent
from task import FACT, GREETING, QUESTION, Person, get_weather, report

model = "openai:gpt-6.1-sol"
report(
    Agent(model, instructions="Be brief.").run_sync(GREETING).output,
    Agent(model, tools=[get_weather]).run_sync(QUESTION).output,
    Agent(model, output_type=Person).run_sync(FACT).output,
)
