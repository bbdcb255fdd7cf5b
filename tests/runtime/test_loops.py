"""A reply that falls into repetition is ended, and one that repeats for a reason is not."""

import json
import random
import sysconfig
from pathlib import Path

import pytest

from infermux.runtime.repetition import LoopDetector
from infermux.sdk import (
    Finish,
    JsonFormat,
    Media,
    Message,
    ReasoningDelta,
    Request,
    Started,
    Text,
    Tool,
    ToolResult,
    Usage,
)
from infermux.testing import run_gateway
from tests.api.support import MESSAGES, function, ok, post, raw_gateway
from tests.prompting.support import QWEN3
from tests.support import http_server, scripted

SENTENCE = "Wait, let me check that once more. "
LOOP = SENTENCE * 400
TEXT_FILES = {".py", ".pyi", ".json", ".txt", ".md", ".rst", ".csv", ".js", ".h", ".html", ".xml"}


def user(*texts):
    return Message("user", tuple(map(Text, texts)))


def asking(*messages, **fields):
    return Request(messages=tuple(user(m) if isinstance(m, str) else m for m in messages), **fields)


def stops_at(text, request=None, *, in_thought=False, step=5):
    detector = LoopDetector(request or asking("Go on."))
    ends = range(step, len(text) + step, step)
    fed = (end for end in ends if detector.feed(text[end - step : end], in_thought=in_thought))
    return next(fed, None)


@pytest.mark.parametrize(
    "unit",
    [
        SENTENCE,
        "\n",
        " \\n",
        "我需要再检查一下这个答案。",
        "import os\nfrom sys import path\n",
        "".join(f"Step {word} is to look at it again. " for word in "abcdefghijklmnopqrstuvwxyz"),
    ],
)
def test_a_loop_is_found_wherever_it_begins(unit):
    opening = "".join(f"Line {number} is new. " for number in range(3000))
    found = stops_at(opening + unit * (50_000 // len(unit)))
    assert 3000 <= found - len(opening) <= max(3200, 25 * len(unit))


def test_a_thought_needs_less_evidence_and_need_not_be_prose():
    assert 1000 <= stops_at("x = 2 + 3 = 5, so " * 999, in_thought=True) < 1200


@pytest.mark.parametrize(
    "unit",
    [
        "0, ",
        "| name | town | to be decided |\n",
        "alice,paris,engineer\n",
        "alice\tparis\tengineer\n",
        '{"description": "nothing has been written about this thing yet"},\n',
        "AAAA",
        "GATTACA\n",
        "#..#..#\n",
        "        0,\n",
        "    false,\\n",
        "false, ",
        "nan ",
        "red, green, blue, black, white, ",
        f"#{' ' * 78}#\n",
    ],
)
def test_tables_and_data_run(unit):
    assert stops_at(unit * 9000, step=50) is None


@pytest.mark.parametrize(
    "request_",
    [
        asking("Make up a sentence, and write it 400 times."),
        asking("Make up a sentence, and write it four hundred times."),
        asking("One sentence, x400."),
        asking("Say something, over and over."),
        asking("Schreibe einen Satz hundertmal."),
        asking("编一个句子，写四百遍"),  # noqa: RUF001
        asking(f"Fill the page with this: {SENTENCE}"),
        asking("Write a line 400 times.", "Again."),
        asking(Message("system", (Text("Give each answer 400 times."),)), "Hello."),
        asking(Message("tool", (ToolResult("1", (Text(f"7\t{SENTENCE}\n" * 9),)),))),
        asking(Message("user", (Media("image"), Text("Transcribe this.")))),
        asking("Go on.", extra={"ignore_eos": True}),
        asking("Go on.", response_format=JsonFormat({"type": "string", "minLength": 9000})),
        asking("Go on.", tools=(Tool("fill", parameters={"minItems": 300}),)),
        Request(prompt=SENTENCE * 3),
        Request(prompt=(1, 2, 3)),
    ],
)
def test_repetition_that_may_be_wanted_runs(request_):
    assert stops_at(LOOP, request_) is None


@pytest.mark.parametrize("row", ['    "[?] ",\n', "#  .  #\n", "[] {} ", "+--+\\n"])
def test_a_thought_may_copy_rows_that_have_no_words(row):
    copying = asking(Message("tool", (ToolResult("1", (Text(row * 50),)),)))
    assert stops_at(row * 900, copying, in_thought=True) is None
    assert stops_at(row * 900, in_thought=True)


@pytest.mark.parametrize("blank", ["\n", "\\n", " \\n"])
def test_line_breaks_in_the_prompt_do_not_excuse_a_loop_of_them(blank):
    assert stops_at(blank * 9000, asking(f"One{blank}two{blank}three{blank}four"))


def test_what_an_agent_adds_to_a_request_does_not_ask_for_repetition():
    note = "<system-reminder>Never repeat yourself. Lines have 100 columns.</system-reminder>"
    system = Message("system", (Text("Do not repeat the 50 rules."),))
    earlier_loop = Message("assistant", (Text(LOOP),))
    request = asking(system, user(note, "Fix v1.25 by 2026-12-31."), earlier_loop, "Well?")
    assert stops_at(LOOP, request)


@pytest.mark.slow
def test_no_real_file_is_taken_for_a_loop():
    """The files are Python's library and the installed packages', with their data and tables."""
    roots = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")}
    paths = sorted({p for root in roots for p in root.rglob("*") if p.suffix in TEXT_FILES})
    long_enough = [path for path in paths if path.is_file() and path.stat().st_size > 4000]
    alarms = []
    for path in random.Random(1).sample(long_enough, 3000):
        text = path.read_text(errors="replace")[:100_000]
        copying = asking(Message("tool", (ToolResult("1", (Text(text),)),)))
        written = stops_at(text, step=128) or stops_at(json.dumps(text), step=128)
        if written or stops_at(text, copying, in_thought=True, step=128):
            alarms.append(path)
    assert not alarms


def facts(gateway):
    report = gateway.http.get("/admin/requests").json()[0]
    return report["loop"], gateway.metric("loops_total", outcome=report["loop"] or "ended")


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("written", "fields"),
    [
        (LOOP, {}),
        (f'<tool_call>\n{{"name": "write", "arguments": {{"path": "{LOOP}', {}),
        (f'"{LOOP}', {"response_format": {"type": "json_object"}}),
        (f"<think>\n{LOOP}", {}),
    ],
    ids=["answer", "call", "json", "second thought"],
)
def test_an_engine_in_process_ends_a_loop(tmp_path, written, fields):
    with raw_gateway(tmp_path, lambda job: written, QWEN3) as (gateway, _):
        reply = ok(post(gateway, tools=None if fields else [function("write")], **fields))
        assert facts(gateway) == ("ended", 1)
    assert reply["choices"][0]["finish_reason"] == "length"
    assert "tool_calls" not in reply["choices"][0]["message"]
    assert 3000 <= reply["usage"]["completion_tokens"] < 4500


@pytest.mark.downloads
def test_a_looping_thought_is_closed_and_the_model_answers_without_seeing_the_repeats(tmp_path):
    def write(job):
        return "Five." if "</think>" in job.text else f"<think>\nIt is five. {LOOP}"

    with raw_gateway(tmp_path, write, QWEN3) as (gateway, engine):
        reply = ok(post(gateway, MESSAGES, thinking={"type": "adaptive"}))
        assert facts(gateway) == ("thought_closed", 1)
    thought, answer = reply["content"]
    assert (answer["text"], reply["stop_reason"]) == ("Five.", "end_turn")
    assert 1000 < len(thought["thinking"]) < 1200
    lead = engine.jobs[1].text.removeprefix(engine.jobs[0].text)
    assert lead.startswith("<think>\nIt is five. Wait") and lead.endswith("...\n</think>\n\n")
    assert lead.count("Wait") < 7


@pytest.mark.downloads
def test_a_forced_call_does_not_see_the_repeats_either(tmp_path):
    def write(job):
        if job.schema:
            return '{"path": "a"}'
        return "No." if "</think>" in job.text else f"<think>\n{LOOP}"

    with raw_gateway(tmp_path, write, QWEN3) as (gateway, engine):
        reply = ok(post(gateway, tools=[function("write")], tool_choice="required"))
    assert reply["choices"][0]["finish_reason"] == "tool_calls"
    assert engine.jobs[2].text.count("Wait") == engine.jobs[1].text.count("Wait") < 7


def ask_server(deltas_for, **fields):
    def handle(request):
        if request.command == "GET":
            request.answer(200, {"data": [{"id": "m"}]})
            return
        body = json.loads(request.rfile.read(int(request.headers["content-length"])))
        chunks = [{"choices": [{"delta": delta}]} for delta in deltas_for(body)]
        usage = {"prompt_tokens": 9, "completion_tokens": len(chunks)}
        chunks.append({"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage})
        request.answer(200, "".join(f"data: {json.dumps(one)}\n\n" for one in chunks).encode())

    with (
        http_server(handle) as url,
        run_gateway({"models": {"m": {"source": f"{url}/v1"}}}) as gateway,
    ):
        return ok(post(gateway, **fields)), facts(gateway)


@pytest.mark.parametrize(
    "delta",
    [
        {"content": SENTENCE},
        {"tool_calls": [{"index": 0, "id": "a", "function": {"name": "w", "arguments": SENTENCE}}]},
        {"reasoning_content": SENTENCE},
    ],
)
def test_a_servers_loop_is_ended(delta):
    reply, told = ask_server(lambda body: [delta] * 400, tools=[function("w")])
    assert told == ("ended", 1)
    assert reply["choices"][0]["finish_reason"] == "length"
    assert "tool_calls" not in reply["choices"][0]["message"]
    assert reply["usage"]["prompt_tokens"] > 0 and 50 < reply["usage"]["completion_tokens"] < 400


def test_a_server_whose_thought_loops_is_asked_again_without_thinking():
    def deltas_for(body):
        if body.get("chat_template_kwargs", {}).get("enable_thinking") is False:
            return [{"content": "Five."}]
        return [{"reasoning_content": SENTENCE}] * 400

    reply, told = ask_server(deltas_for)
    assert told == ("thought_closed", 1)
    assert reply["choices"][0]["message"]["content"] == "Five."
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (9, 33)


def test_a_server_repeats_what_the_user_asked_for():
    messages = [{"role": "user", "content": "Say something 400 times."}]
    reply, told = ask_server(lambda body: [{"content": SENTENCE}] * 400, messages=messages)
    assert (reply["choices"][0]["message"]["content"], told) == (LOOP, (None, 0))


@pytest.mark.parametrize(("takes_budget", "answer"), [(True, "Five."), (False, "")])
def test_a_server_that_stops_inside_its_thought_is_asked_for_the_answer(takes_budget, answer):
    def script(request):
        yield Started(limits_thinking=takes_budget)
        if request.thinking_budget == 0:
            yield "Five."
        else:
            yield from (ReasoningDelta("Hm."), Finish("stop", Usage(1, 3)))

    with scripted(script) as (gateway, _):
        reply = ok(post(gateway))
        assert facts(gateway) == (None, 0)
    assert (reply["choices"][0]["message"]["content"] or "") == answer
    assert reply["usage"]["completion_tokens"] == 3 + takes_budget
