from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from task import FACT, GREETING, QUESTION, Person, get_weather, report

model = "openai:gpt-6.1-sol"
agent = create_agent(model, tools=[get_weather])
report(
    init_chat_model(model).invoke(GREETING).text,
    agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})["messages"][-1].text,
    init_chat_model(model).with_structured_output(Person).invoke(FACT),
)
