"""A model whose template has no tools, on the engine of the default install."""

import json
import re

import pytest

from infermux.testing import run_gateway
from tests import assets

pytestmark = pytest.mark.downloads


def tool(name, description, parameter, meaning):
    schema = {
        "type": "object",
        "properties": {parameter: {"type": "string", "description": meaning}},
    }
    function = {"name": name, "description": description}
    return {
        "type": "function",
        "function": function | {"parameters": schema | {"required": [parameter]}},
    }


TOOLS = [
    tool("get_weather", "Gives the current weather in a city.", "city", "The city's name."),
    # Asked for a `path` and told no more, this model makes up a folder.
    tool("read_file", "Gives the text of a file.", "filename", "The file's name."),
    tool("get_stock_price", "Gives the current price of a share.", "symbol", "Its ticker symbol."),
]
# A question, the right call, its result, and what an answer must then say.
LOOPS = [
    ("What is the weather in Oslo?", "get_weather", "Oslo", "17 degrees, cloudy", "17"),
    ("Is it raining in Lima right now?", "get_weather", "Lima", "Heavy rain, 21 degrees", "rain"),
    ("How warm is it in Cairo?", "get_weather", "Cairo", '{"celsius": 34}', "34"),
    ("Tell me today's weather for Tokyo.", "get_weather", "Tokyo", "Snow, -2 degrees", "snow"),
    ("What does notes.txt say?", "read_file", "notes.txt", "Buy more lentils.", "lentils"),
    ("Which port is set in app.ini?", "read_file", "app.ini", "[server]\nport = 8443", "8443"),
    ("Read VERSION.md and tell me the version.", "read_file", "VERSION.md", "3.7.1", "3.7.1"),
    ("What is the share price of AAPL?", "get_stock_price", "AAPL", '{"usd": 212}', "212"),
    ("How much does one share of MSFT cost?", "get_stock_price", "MSFT", "431 dollars", "431"),
    ("Look up the price of NVDA stock.", "get_stock_price", "NVDA", "118.5 USD", "118.5"),
]


def test_ten_questions_lead_to_calls_and_then_to_answers():
    variant = {"engine": "openvino", "source": str(assets.large_gguf()), "context": 2048}
    with run_gateway({"models": {"m": variant}}) as gateway:

        def reply(*messages):
            body = {"model": "m", "messages": messages, "tools": TOOLS, "max_tokens": 60}
            found = gateway.http.post(
                "/v1/chat/completions", json=body | {"temperature": 0}, timeout=900
            )
            return found.raise_for_status().json()["choices"][0]["message"]

        wrong_calls, wrong_answers = [], []
        for question, name, argument, result, fact in LOOPS:
            asked = {"role": "user", "content": question}
            message = reply(asked)
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            made = [(one["name"], *json.loads(one["arguments"]).values()) for one in functions]
            if made != [(name, argument)]:
                wrong_calls.append(message)
                continue
            key = message["tool_calls"][0]["id"]
            answer = reply(asked, message, {"role": "tool", "tool_call_id": key, "content": result})
            text = answer["content"] or ""
            print(question, repr(text))
            if answer.get("tool_calls") or fact not in text.lower() or re.search("[<{]", text):
                wrong_answers.append(answer)
    # It does not see that app.ini is a file.
    assert len(wrong_calls + wrong_answers) <= 1, (wrong_calls, wrong_answers)
