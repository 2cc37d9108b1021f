"""A loop of question, call, result and answer by OpenAI's Agents SDK, which prints what happened as JSON.

python agent.py PORT MODEL {auto,required}
"""

import asyncio
import json
import sys
from typing import Literal

import agents
import openai


async def run(model, tool_choice, streamed):
    asked = []

    # A model whose template has no place for tools takes them only while a call is forced.
    @agents.function_tool(is_enabled=lambda *_: tool_choice == "auto" or not asked)
    def weather(city: Literal["Oslo", "Rome"]) -> str:
        """Gives the weather in a city."""
        asked.append(city)
        return f"It is snowing in {city}."

    settings = agents.ModelSettings(tool_choice=tool_choice, temperature=0, max_tokens=128)
    agent = agents.Agent("forecaster", model=model, tools=[weather], model_settings=settings)
    if not streamed:
        return asked, (await agents.Runner.run(agent, "What is the weather in Oslo?")).final_output
    result = agents.Runner.run_streamed(agent, "What is the weather in Oslo?")
    async for _ in result.stream_events():
        pass
    return asked, result.final_output


async def main(port, name, tool_choice):
    agents.set_tracing_disabled(True)
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    client = openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=direct)
    models = [kind(name, client) for kind in (agents.OpenAIChatCompletionsModel, agents.OpenAIResponsesModel)]
    print(json.dumps([await run(model, tool_choice, streamed) for model in models for streamed in (False, True)]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
