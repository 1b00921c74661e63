from agents import Agent, Runner, function_tool
from task import FACT, GREETING, QUESTION, Person, get_weather, report

report(
    Runner.run_sync(Agent(name="Assistant", instructions="Be brief."), GREETING).final_output,
    Runner.run_sync(Agent(name="Assistant", tools=[function_tool(get_weather)]), QUESTION).final_output,
    Runner.run_sync(Agent(name="Assistant", output_type=Person), FACT).final_output,
)
