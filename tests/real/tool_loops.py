"""One question that needs a tool, through each of the three official clients."""

import json
from typing import NamedTuple

import anthropic
import ollama

from tests.support import openai_client

QUESTION = "What is the temperature in Oslo right now? Use the tool."
RESULT = '{"celsius": 17}'
NAME, DESCRIPTION = "get_temperature", "Get the current temperature in a city."
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {
    "type": "function",
    "function": {"name": NAME, "description": DESCRIPTION, "parameters": PARAMETERS},
}
MOST_TOKENS = 2000


class Turn(NamedTuple):
    text: str
    thought: str
    # Each one's name and arguments.
    calls: list


def through_openai(gateway, model, *, stream, thinking, key="unused"):
    messages = [{"role": "user", "content": QUESTION}]
    asked = {"model": model, "messages": messages, "tools": [FUNCTION], "temperature": 0}
    asked |= {"max_tokens": MOST_TOKENS, "reasoning_effort": "medium" if thinking else "none"}

    def turn(client):
        if stream:
            with client.chat.completions.stream(**asked) as chunks:
                message = chunks.get_final_completion().choices[0].message
        else:
            message = client.chat.completions.create(**asked).choices[0].message
        calls = message.tool_calls or []
        messages.append(message.model_dump(exclude_none=True))
        messages.extend({"role": "tool", "tool_call_id": c.id, "content": RESULT} for c in calls)
        parsed = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        return Turn(
            message.content or "", getattr(message, "reasoning_content", None) or "", parsed
        )

    with openai_client(gateway, key) as client:
        client.timeout = gateway.http.timeout.read
        return turn(client), turn(client)


def through_anthropic(gateway, model, *, stream, thinking):
    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"name": NAME, "description": DESCRIPTION, "input_schema": PARAMETERS}]
    asked = {"model": model, "messages": messages, "tools": tools, "max_tokens": MOST_TOKENS}
    asked["thinking"] = (
        {"type": "enabled", "budget_tokens": 1500} if thinking else {"type": "disabled"}
    )
    asked["extra_body"] = {"temperature": 0}

    def turn(client):
        if stream:
            with client.messages.stream(**asked) as events:
                blocks = events.get_final_message().content
        else:
            blocks = client.messages.create(**asked).content
        calls = [block for block in blocks if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": RESULT} for c in calls]
        messages.extend(
            [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
        )
        return Turn(
            "".join(block.text for block in blocks if block.type == "text"),
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            [(call.name, call.input) for call in calls],
        )

    settings = {"api_key": "unused", "max_retries": 0, "timeout": gateway.http.timeout.read}
    with anthropic.Anthropic(base_url=gateway.url, **settings) as client:
        return turn(client), turn(client)


def through_ollama(gateway, model, *, stream, thinking):
    messages = [{"role": "user", "content": QUESTION}]
    asked = {"model": model, "messages": messages, "tools": [FUNCTION], "think": thinking}
    asked["options"] = {"temperature": 0, "num_predict": MOST_TOKENS}

    def turn(client):
        reply = client.chat(**asked, stream=stream)
        parts = [part.message for part in (reply if stream else [reply])]
        text = "".join(part.content or "" for part in parts)
        thought = "".join(part.thinking or "" for part in parts)
        calls = [call for part in parts for call in part.tool_calls or ()]
        messages.append(
            {"role": "assistant", "content": text, "thinking": thought, "tool_calls": calls}
        )
        messages.extend({"role": "tool", "tool_name": NAME, "content": RESULT} for _ in calls)
        return Turn(text, thought, [(c.function.name, dict(c.function.arguments)) for c in calls])

    with ollama.Client(gateway.url, trust_env=False) as client:
        return turn(client), turn(client)


CLIENTS = {"openai": through_openai, "anthropic": through_anthropic, "ollama": through_ollama}
