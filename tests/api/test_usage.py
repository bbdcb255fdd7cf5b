"""What each key has used, and its allowances."""

import contextlib
import csv
import datetime
import io
import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest
from msgspec import structs

from infermux.config.load import parse_config
from infermux.core.errors import ConfigError
from infermux.core.paths import state_dir
from infermux.core.request import ReplyProgress
from infermux.observability import usage
from infermux.sdk import EngineFailed, Finish, ReasoningDelta, Started, Usage
from infermux.testing import ScriptedEngine, run_gateway, wait_until
from tests.api.support import CHAT, HELLO, MESSAGES, RESPONSES, bearer, function, ok, post
from tests.servers import unfinished_call
from tests.servers.raw import raw_variant
from tests.support import EVERYTHING, error_of, http_server, infermux

PRICE = {"input": 2, "cached_input": 0.5, "output": 10}
# It costs (600,000 x 2 + 400,000 x 0.5 + 100,000 x 10) / 1,000,000 = 2.4.
LARGE = ("Yes.", Finish("stop", Usage(1_000_000, 100_000, cached=400_000, reasoning=7)))
TEN_TOKENS = ("Yes.", Finish("stop", Usage(6, 4)))


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERMUX_HOME", str(tmp_path))


@pytest.fixture
def calendar(monkeypatch):
    """The test sets `day_now`, so that it does not depend on when it runs."""

    class Calendar:
        day_now = datetime.date(2031, 12, 30)
        fromisoformat = datetime.date.fromisoformat

        @classmethod
        def today(cls):
            return cls.day_now

    monkeypatch.setattr(usage, "date", Calendar)
    return Calendar


@contextlib.contextmanager
def gateway_with(script=TEN_TOKENS, keys=None, models=None, **limits):
    keys = keys or [{"name": "guest", "key": "g", **limits}, {"name": "other", "key": "o"}]
    engine = ScriptedEngine(script, capabilities=structs.replace(EVERYTHING, salts_cache=True))
    models = models or {"m": {"engine": "scripted", "slots": 128, "price": PRICE}}
    config = {"models": models, "server": {"api_keys": keys, "admin_keys": ["a"]}}
    with run_gateway(config, [engine]) as gateway:
        gateway.http.headers.update(bearer("g"))
        yield gateway, engine


def report(gateway, **question):
    return ok(gateway.http.get("/admin/usage", params=question, headers=bearer("a")))


def ended(gateway, count):
    wait_until(lambda: report(gateway)["total"]["requests"] == count)
    return report(gateway)["total"]


def cancel_the_request(gateway):
    (running,) = gateway.http.get("/admin/running", headers=bearer("a")).json()
    ok(gateway.http.post("/admin/cancel", json={"request": running["id"]}, headers=bearer("a")))


def test_tokens_and_cost_are_added_up_by_key_model_variant_and_day(calendar):
    with gateway_with(LARGE) as (gateway, _):
        for path in (CHAT, RESPONSES, MESSAGES):
            ok(post(gateway, path))
        ended(gateway, 3)
        calendar.day_now += datetime.timedelta(days=1)
        ok(post(gateway, "/v1/embeddings", bearer("o"), input="three short words"))
        ended(gateway, 4)
        guest, other = report(gateway, by="day, key,variant")["rows"]
        assert guest.pop("seconds") >= 0
        assert guest == {
            "day": "2031-12-30",
            "key": "guest",
            "model": "m",
            "variant": "scripted",
            "requests": 3,
            "input_tokens": 3_000_000,
            "cached_tokens": 1_200_000,
            "output_tokens": 300_000,
            "reasoning_tokens": 21,
            "cost": 7.2,
        }
        assert (other["day"], other["input_tokens"], other["cost"]) == ("2031-12-31", 3, 6e-6)
        assert [row["key"] for row in report(gateway, since="1d")["rows"]] == ["other"]
        assert report(gateway, since="2031-12")["since"] == "2031-12-01"
        gateway.http.headers.update(bearer("a"))
        assert gateway.metric("cost_total", key="guest") == pytest.approx(7.2)


def test_each_choice_pays_for_its_prompt_though_the_client_counts_it_once():
    with gateway_with(LARGE) as (gateway, _):
        told = ok(post(gateway, n=2))["usage"]["prompt_tokens"]
        total = ended(gateway, 1)
    assert (total["input_tokens"], total["cost"]) == (told, 4.8)


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
def test_a_reply_that_is_cut_short_is_counted(ending):
    last = threading.Event() if ending == "cancelled" else EngineFailed("It died.")
    script = [Started(prompt_tokens=50), ReasoningDelta("Hm"), "a", "b", "c", last]
    with gateway_with(script) as (gateway, _):
        with gateway.stream() as chunks:
            next(one for one in chunks if one["choices"][0]["delta"].get("content") == "c")
        total = ended(gateway, 1)
    counts = [total[f"{kind}_tokens"] for kind in ("input", "output", "reasoning")]
    assert (counts, total["cost"]) == ([50, 4, 1], 140e-6)


def test_a_request_that_an_engine_refuses_costs_nothing():
    with gateway_with([EngineFailed("No.")]) as (gateway, _):
        error_of(post(gateway), 502, "engine_failed")
        total = ended(gateway, 1)
    assert (total["input_tokens"], total["cost"]) == (0, 0)


@pytest.mark.parametrize(
    ("question", "said"),
    [({"since": "31/01/2027"}, "is not a day"), ({"by": "modle"}, "Did you mean 'model'")],
)
def test_a_wrong_question_is_refused(question, said):
    with gateway_with() as (gateway, _):
        answer = gateway.http.get("/admin/usage", params=question, headers=bearer("a"))
        assert said in error_of(answer, 400, "invalid_request")
        error_of(gateway.http.get("/admin/usage"), 403, "forbidden")


def test_spent_tokens_get_each_dialects_429_until_the_next_day(calendar):
    with gateway_with(tokens_per_day=10) as (gateway, engine):
        ok(post(gateway))
        ended(gateway, 1)
        with (
            openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="g") as client,
            pytest.raises(openai.RateLimitError) as refused,
        ):
            client.responses.create(model="m", input="Hello.")
        assert refused.value.code == refused.value.type == "insufficient_quota"
        assert "renews at 2031-12-31T00:00:00" in refused.value.message
        assert int(refused.value.response.headers["retry-after"]) > 0
        with (
            anthropic.Anthropic(base_url=gateway.url, api_key="g") as client,
            pytest.raises(anthropic.RateLimitError, match="renews at") as refused,
        ):
            client.messages.create(model="m", messages=HELLO, max_tokens=5)
        assert refused.value.body["error"]["type"] == "rate_limit_error"
        ollama = gateway.http.post("/api/chat", json={"model": "m", "messages": HELLO})
        assert (ollama.status_code, "renews at" in ollama.json()["error"]) == (429, True)
        error_of(post(gateway, "/v1/embeddings"), 429, "insufficient_quota")
        # Neither client retried.
        assert gateway.metric("key_requests_total", outcome="insufficient_quota") == 4
        assert gateway.metric("allowance_left", key="guest", kind="tokens") == 0
        ok(post(gateway, headers=bearer("o")))
        assert len(engine.requests) == 2
        calendar.day_now += datetime.timedelta(days=1)
        ok(post(gateway))


def test_spent_money_leaves_the_variants_that_have_no_price(calendar):
    paid = {"name": "paid", "engine": "scripted", "price": PRICE}
    models = {"m": {"variants": [paid, {"name": "free", "engine": "scripted"}]}, "dear": paid}
    with gateway_with(LARGE, models=models, spend_per_month=2) as (gateway, _):
        served = []
        for count in (1, 2):
            served.append(post(gateway, model="m").headers["x-infermux-variant"])
            ended(gateway, count)
        assert served == ["paid", "free"]
        said = error_of(post(gateway, model="dear"), 429, "insufficient_quota")
        assert "renews at 2032-01-01T00:00:00" in said
        calendar.day_now = datetime.date(2032, 1, 1)
        ok(post(gateway, model="dear"))


@pytest.mark.parametrize("max_tokens", [None, 4])
@pytest.mark.parametrize("limit", [{"tokens_per_day": 95}, {"spend_per_month": 9.5 * 52e-6}])
def test_a_hundred_at_once_overshoot_by_at_most_one(limit, max_tokens, calendar):
    gate = threading.Event()
    with (
        gateway_with([gate, *TEN_TOKENS], **limit) as (gateway, _),
        ThreadPoolExecutor(100) as pool,
    ):
        replies = [pool.submit(post, gateway, max_tokens=max_tokens) for _ in range(100)]
        # The gateway's own client has only a hundred connections.
        with httpx.Client(base_url=gateway.url, headers=bearer("a"), trust_env=False) as admin:
            wait_until(lambda: len(ok(admin.get("/admin/running"))) == 100)
        gate.set()
        statuses = [reply.result().status_code for reply in replies]
    assert sorted(statuses) == [200] * 10 + [429] * 90


def test_requests_that_the_allowance_covers_run_side_by_side():
    gate = threading.Event()
    limits = {"tokens_per_day": 100_000, "spend_per_month": 1}
    with gateway_with([gate, *TEN_TOKENS], **limits) as (gateway, engine):
        with ThreadPoolExecutor(8) as pool:
            replies = [pool.submit(post, gateway, max_tokens=100) for _ in range(8)]
            wait_until(lambda: engine.active == 8)
            gate.set()
        assert {reply.result().status_code for reply in replies} == {200}


def test_a_cancelled_request_gives_up_its_hold():
    def script(request):
        return ["a", threading.Event()] if request.max_tokens is None else TEN_TOKENS

    with gateway_with(script, tokens_per_day=100) as (gateway, _):
        with gateway.stream() as chunks:
            next(chunks)
        ok(post(gateway, max_tokens=5))


def test_an_allowance_survives_a_restart_and_a_reordering(calendar):
    keys = [{"key": "g", "tokens_per_day": 10}, {"key": "o", "tokens_per_day": 10}]
    with gateway_with(keys=keys) as (gateway, _):
        ok(post(gateway))
    with gateway_with(keys=keys[::-1]) as (gateway, _):
        error_of(post(gateway), 429, "insufficient_quota")
        assert [row["key"] for row in report(gateway)["rows"]] == ["api_keys[1]"]
        ok(post(gateway, headers=bearer("o")))


def test_a_named_key_keeps_its_allowance_when_its_secret_changes(calendar):
    with gateway_with(tokens_per_day=10) as (gateway, _):
        ok(post(gateway))
    with gateway_with(keys=[{"name": "guest", "key": "n", "tokens_per_day": 10}]) as (gateway, _):
        error_of(post(gateway, headers=bearer("n")), 429, "insufficient_quota")


def test_a_key_with_an_allowance_cannot_go_round_it_by_upstream():
    models = {"m": {"engine": "scripted", "open_upstream": True}}
    with gateway_with(models=models, tokens_per_day=10) as (gateway, _):
        assert "allowance" in error_of(gateway.http.get("/upstream/m/x"), 403, "forbidden")


def test_a_damaged_database_costs_no_reply_and_loses_no_usage(calendar):
    (file := state_dir("database", "state.sqlite")).parent.mkdir(parents=True)
    file.write_bytes(b"not a database" * 100)
    with gateway_with(tokens_per_day=10) as (gateway, _):
        ok(post(gateway))
        error_of(post(gateway), 429, "insufficient_quota")
        answer = gateway.http.get("/admin/usage", headers=bearer("a"))
        assert "is damaged" in error_of(answer, 400, "disk_error")
        file.unlink()
        assert ended(gateway, 1)["output_tokens"] == 4


def test_a_reply_does_not_wait_for_a_locked_database():
    with gateway_with(tokens_per_day=1000) as (gateway, _):
        ok(post(gateway))
        ended(gateway, 1)
        with contextlib.closing(sqlite3.connect(state_dir("database", "state.sqlite"))) as other:
            other.execute("BEGIN IMMEDIATE")
            ok(post(gateway))
        ended(gateway, 2)


def test_the_database_holds_no_text_and_no_key():
    with gateway_with(keys=["g", "secret-key"]) as (gateway, _):
        ok(gateway.http.post(CHAT, json={"messages": HELLO}, headers=bearer("secret-key")))
    stored = b"".join(file.read_bytes() for file in state_dir("database").iterdir())
    assert b"scripted" in stored
    assert not any(text in stored for text in (b"Hello", b"Yes.", b"secret-key"))


@pytest.mark.slow
def test_the_command_prints_a_table_and_csv_that_is_safe_in_a_spreadsheet(tmp_path):
    name = '=HYPERLINK("a,b")'
    with gateway_with(LARGE, models={name: {"engine": "scripted", "price": PRICE}}) as (gateway, _):
        ok(post(gateway))
        ended(gateway, 1)
        asked = "usage", "--since", "2d", "--url", gateway.url, "--api-key", "a"
        table = infermux(*asked).stdout.splitlines()
    assert table[2].split()[:5] == ["guest", "1", "1,000,000", "400,000", "100,000"]
    # With no gateway running, the command reads the database itself.
    (config := tmp_path / "config.toml").write_text("server.port = 1\n[models]\n")
    printed = infermux("usage", "--since", "2d", "--by", "model", "--csv", "--config", config)
    (row,) = csv.DictReader(io.StringIO(printed.stdout))
    assert (row["model"], row["cost"]) == (f"'{name}", "2.4")


@pytest.mark.parametrize(
    "wrong",
    [
        {"server": {"api_keys": [{"key": "k", "spend_per_month": float("nan")}]}},
        {"server": {"api_keys": [{"key": "k", "tokens_per_day": -1}]}},
        {"models": {"m": {"source": "http://a/v1", "price": {"input": -1}}}},
        {"models": {"m": {"source": "http://a/v1", "price": {"ouput": 1}}}},
    ],
)
def test_a_wrong_amount_is_refused(wrong):
    with pytest.raises(ConfigError, match=r"spend_per_month|tokens_per_day|price\."):
        parse_config(wrong)


def test_a_reply_whose_server_counts_nothing_is_estimated():
    with gateway_with(["one ", "two ", "six ", Finish("stop", Usage())]) as (gateway, _):
        ok(post(gateway))
        total = ended(gateway, 1)
    assert (total["output_tokens"], total["input_tokens"] > 0, total["cost"] > 0) == (3, True, True)


@pytest.mark.parametrize(("priority", "choices"), [("low", 1), ("normal", 3)])
def test_what_a_cancelled_request_had_not_yet_sent_is_counted(priority, choices):
    def script(_):
        yield from (Started(prompt_tokens=100), "one ", "two ")
        written.append(True)
        yield threading.Event()

    written, keys = [], [{"name": "guest", "key": "g", "priority": priority}]
    with gateway_with(script, keys) as (gateway, _), ThreadPoolExecutor() as pool:
        pool.submit(post, gateway, n=choices)
        wait_until(lambda: len(written) == choices)
        cancel_the_request(gateway)
        total = ended(gateway, 1)
    assert (total["input_tokens"], total["output_tokens"]) == (100 * choices, 2 * choices)
    assert total["cost"] == pytest.approx(choices * (100 * 2 + 2 * 10) / 1e6)


@pytest.mark.parametrize("isolation", ["none", pytest.param("process", marks=pytest.mark.slow)])
def test_a_tool_call_that_is_cancelled_half_written_is_counted(isolation, tmp_path, monkeypatch):
    progress, written = ReplyProgress(), len(unfinished_call.TOKENS)
    monkeypatch.setattr("infermux.request_path.dispatch.ReplyProgress", lambda: progress)
    variant = raw_variant(tmp_path, "{{ messages[-1].content }}{{ tools | length }}", 1024)
    models = {"m": variant | {"parser": "gemma4", "isolation": isolation}}
    with (
        ThreadPoolExecutor() as pool,
        run_gateway({"models": models}, [unfinished_call]) as gateway,
    ):
        pool.submit(post, gateway, tools=[function("save")])
        wait_until(lambda: progress.tokens == written)
        cancel_the_request(gateway)
        assert ended(gateway, 1)["output_tokens"] == written


def test_a_tool_call_that_a_paid_server_breaks_off_is_billed():
    def break_off(request):
        if request.command == "GET":
            request.answer(200, {"data": [{"id": "m"}]})
            return
        request.rfile.read(int(request.headers["content-length"]))
        functions = [{"name": "save"}, *({"arguments": piece} for piece in ('{"a', '":', '"b'))]
        chunks = ({"choices": [{"delta": {"tool_calls": [{"function": f}]}}]} for f in functions)
        body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        request.answer(200, body.encode(), {"content-type": "text/event-stream"})

    with http_server(break_off) as url:
        models = {"m": {"source": f"{url}/v1", "price": {"output": 10}}}
        with gateway_with(models=models) as (gateway, _):
            error_of(post(gateway, tools=[function("save")]), 502, "engine_failed")
            assert ended(gateway, 1)["cost"] == pytest.approx(3 * 10 / 1e6)


def test_an_embedding_that_is_cancelled_is_estimated():
    with gateway_with([threading.Event()]) as (gateway, engine), ThreadPoolExecutor() as pool:
        pool.submit(post, gateway, "/v1/embeddings", input=[[1, 2, 3], [4, 5]])
        wait_until(lambda: engine.active)
        cancel_the_request(gateway)
        total = ended(gateway, 1)
    assert (total["input_tokens"], total["cost"]) == (5, 10e-6)


def test_a_key_with_money_cannot_use_a_priced_operation_that_has_no_tokens():
    body = {"model": "m", "input": "Hello.", "voice": "alloy"}
    with gateway_with(spend_per_month=5) as (gateway, _):
        refused = gateway.http.post("/v1/audio/speech", json=body)
        assert "no tokens to price" in error_of(refused, 403, "forbidden")
        assert gateway.http.post("/v1/audio/speech", json=body, headers=bearer("o")).is_success


def test_a_fallback_with_no_known_window_does_not_make_a_key_wait_for_itself():
    variants = [{"engine": "scripted"}, {"source": "http://127.0.0.1:1/v1"}]
    go_on, models = threading.Event(), {"m": {"variants": variants}}
    with (
        gateway_with([go_on, *TEN_TOKENS], models=models, tokens_per_day=10**6) as (
            gateway,
            engine,
        ),
        ThreadPoolExecutor() as pool,
    ):
        replies = [pool.submit(post, gateway) for _ in range(3)]
        try:
            wait_until(lambda: len(engine.requests) == 3)
        finally:
            go_on.set()
        assert all(reply.result().is_success for reply in replies)


def test_a_plugins_tests_leave_the_users_own_usage_alone(tmp_path, monkeypatch):
    monkeypatch.delenv("INFERMUX_HOME")
    monkeypatch.setattr("platformdirs.user_state_path", lambda *_, **__: tmp_path / "state")
    with gateway_with() as (gateway, _):
        ok(post(gateway))
        assert ended(gateway, 1)["output_tokens"] == 4
    assert not list(tmp_path.rglob("state.sqlite"))
