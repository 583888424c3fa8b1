"""An agent on OpenAI's Agents SDK, for any chat endpoint. docs/agents.md shows how to train it."""

import openai
from agents import (
    Agent,
    MaxTurnsExceeded,
    ModelBehaviorError,
    OpenAIChatCompletionsModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)

set_tracing_disabled(True)  # The SDK would send every run to OpenAI.
HTTP = openai.DefaultAsyncHttpxClient(trust_env=False)  # One for all: each is slow to make.


@function_tool
def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b


@function_tool
def divide(a: int, b: int) -> int:
    """Divides, rounding down."""
    return a // b


@function_tool
def remainder(a: int, b: int) -> int:
    """Gives what is left after dividing."""
    return a % b


async def solve(base_url, api_key, model, prompt, answer):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=HTTP)
    calculator = Agent(
        name="calculator",
        model=OpenAIChatCompletionsModel(model, client),
        tools=[multiply, divide, remainder],
    )
    try:
        result = await Runner.run(calculator, prompt, max_turns=2)
    except (MaxTurnsExceeded, ModelBehaviorError, openai.BadRequestError):
        return 0.0  # The model's own mistakes should cost it.
    return float(result.final_output.strip() == answer)
