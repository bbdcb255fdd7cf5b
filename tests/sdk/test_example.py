"""The example plugin, installed from outside the tree, and used over a real socket."""

import json
import re
import shutil

import pytest

from infermux.sdk import contract
from tests import assets
from tests.sdk.support import install
from tests.support import config_file, error_of, serving, text_of

pytestmark = pytest.mark.slow

EXAMPLE = assets.ROOT / "examples/plugin"
PHRASES = {"Hello?": "Hello there.", "Rain?": 'I will ask. @@call weather {"city": "Oslo"} @@end'}
HOSTED = pytest.mark.parametrize("model", ["near", "isolated", "folder"])


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    environment = install(shutil.copytree(EXAMPLE, folder / "project"), folder / "site")
    shutil.rmtree(folder / "project")
    (folder / "book").mkdir()
    (folder / "book/m.phrases").write_text("PHRASES" + json.dumps(PHRASES))
    (folder / "damaged").write_text("PHRASES{")
    near = {"source": "book/m.phrases", "parser": "at-signs"}
    models = {
        "near": near,
        "isolated": near | {"isolation": "process"},
        "folder": near | {"source": "book", "task": "look_up"},
        "damaged": {"source": "damaged"},
    }
    with serving("--config", config_file(folder, models), env=environment) as (gateway, _):
        yield gateway


def test_it_uses_the_contract_alone():
    code = "".join(file.read_text() for file in EXAMPLE.rglob("*.py"))
    assert set(re.findall(r"(?:from|import) infermux\b.*", code)) == {"from infermux import sdk"}
    assert set(re.findall(r"\bsdk\.(\w+)", code)) <= set(contract.__all__)


@HOSTED
def test_its_format(gateway, model):
    response = gateway.chat("Hello?", model=model)
    assert (text_of(response), response.headers["x-infermux-engine"]) == (
        "Hello there.",
        "phrasebook",
    )


def test_its_format_is_told_by_content_and_checked(gateway):
    assert "is damaged" in error_of(gateway.chat(model="damaged"), 400, "invalid_model")


@HOSTED
def test_its_operation(gateway, model):
    response = gateway.http.post("/v1/look-up", json={"model": model, "word": "Rain"})
    assert response.json() == {"questions": ["Rain?"]}
    assert gateway.metric("requests_total", api="look_up", model=model, outcome="ok") == 1
    assert "look_up" in gateway.http.get(f"/v1/models/{model}").json()["operations"]


def test_its_operation_is_described_and_checked(gateway):
    assert "`word`" in error_of(gateway.http.post("/v1/look-up", json={}), 400, "invalid_request")
    refused = gateway.http.post("/v1/embeddings", json={"model": "near", "input": "a"})
    assert "It serves /v1/look-up and chat" in error_of(refused, 400, "invalid_request")
    assert {"/v1/look-up", "/lines/ask"} <= gateway.http.get("/schema").json()["paths"].keys()


def test_its_dialect(gateway):
    body = {"model": "NEAR", "question": "Hello?"}
    assert gateway.http.post("/lines/ask", json=body).json() == {"text": "Hello there."}
    streamed = gateway.http.post("/lines/ask", json=body | {"stream": True})
    assert streamed.headers["content-type"] == "application/x-ndjson"
    lines = [json.loads(line) for line in streamed.iter_lines()]
    assert (lines[0], lines[-1]) == ({"model": "near"}, {"tokens": 12})
    assert "".join(line.get("text", "") for line in lines) == "Hello there."


@pytest.mark.parametrize(
    ("method", "headers", "status"),
    [("POST", {}, 404), ("GET", {}, 405), ("POST", {"origin": "https://page.example"}, 403)],
)
def test_its_dialect_words_every_error(gateway, method, headers, status):
    body = {"model": "none", "question": ""}
    response = gateway.http.request(method, "/lines/ask", json=body, headers=headers)
    assert (response.status_code, list(response.json())) == (status, ["problem"])


@HOSTED
def test_its_tool_syntax(gateway, model):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    (choice,) = gateway.chat("Rain?", model=model, tools=tools).json()["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert call["function"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}
    assert (choice["message"]["content"], choice["finish_reason"]) == ("I will ask.", "tool_calls")
