"""Loans between gateways, with a scripted engine whose device server echoes what it is sent."""

import asyncio
import contextlib
import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from infermux.config.load import parse_config
from infermux.core.errors import ConfigError
from infermux.core.paths import cache_dir
from infermux.fleet.pool.protocol import MAX_BLOCK_BYTES
from infermux.sdk import Capabilities, Layer, MemoryEstimate, Offload
from infermux.sdk.unstable import DeviceServer
from infermux.testing import ScriptedEngine, run_gateway, wait_until
from tests.api.support import bearer, ok
from tests.support import config_file, error_of, free_port, instances, text_of

GIB = 2**30
KEYS = {
    "api_keys": [{"name": "desk", "key": "k", "lend_devices": True}, "plain"],
    "admin_keys": "a",
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERMUX_HOME", str(tmp_path))


class Echo(DeviceServer):
    async def died(self):
        await asyncio.Future()


class SharingEngine(ScriptedEngine):
    """A model's `source` is its size in GiB. Each load sends `weights` to each of its lenders."""

    hosting = "server"
    request_header_bytes = 4

    def __init__(self, script=("Yes.",), build="b1", weights=b"w"):
        super().__init__(script)
        self._build, self.weights, self.before_load = build, weights, lambda: None
        self.servers = 0

    @property
    def device_sharing(self):
        return self

    def request_body_bytes(self, header):
        return int.from_bytes(header)

    def sharing_build(self):
        return self._build

    @contextlib.asynccontextmanager
    async def serve_devices(self, devices, threads):
        async def echo(reader, writer):
            with contextlib.closing(writer), contextlib.suppress(OSError):
                while data := await reader.read(2**20):
                    writer.write(data)

        listener, server = await asyncio.start_server(echo, "127.0.0.1", 0), Echo()
        server.port = listener.sockets[0].getsockname()[1]
        self.servers += 1
        try:
            yield server
        finally:
            self.servers -= 1
            listener.close()

    async def inspect(self, variant):
        await asyncio.to_thread(self.before_load)
        layers = (*[Layer(fixed=GIB // 4)] * (4 * int(variant.source)), Layer())
        memory = MemoryEstimate(fixed=int(variant.source) * GIB)
        return Capabilities(
            context=4096, memory=memory, offload=Offload(layers=layers), spread="any"
        )

    @contextlib.asynccontextmanager
    async def open(self, variant, placement):
        # As llama.cpp does, it connects more than once.
        for address in [*placement.peer_addresses.values()] * 2:
            reader, writer = await asyncio.open_connection(*address.split(":"))
            with contextlib.closing(writer):
                writer.write(request := len(self.weights).to_bytes(4) + self.weights)
                assert await reader.readexactly(len(request)) == request
        async with super().open(variant, placement) as model:
            yield model


def tables(lenders=None, key="k", server=None, **more):
    models = {f"m{size}": {"engine": "scripted", "source": str(size)} for size in (1, 2, 3, 9)}
    keys = {"borrow_devices": True, "only": [], "options": {"api_key": key}}
    remotes = {name: {"source": f"{url}/v1", **keys} for name, url in (lenders or {}).items()}
    server = KEYS | {"probe_interval": 0.1, "swap_grace": 0} | (server or {})
    budget = {"cpu": {"memory": "2GiB"}}
    return {"models": models, "remotes": remotes, "server": server, "devices": budget} | more


@contextlib.contextmanager
def machine(config, engine=None):
    engine = engine or SharingEngine()
    with run_gateway(config, [engine]) as gateway:
        gateway.http.headers.update(bearer("a"))
        gateway.engine = engine
        yield gateway


@contextlib.contextmanager
def pair(engine=None, lenders_tables=None, **borrowers_tables):
    with (
        machine(tables(**lenders_tables or {})) as attic,
        machine(tables({"attic": attic.url}, **borrowers_tables), engine) as desk,
    ):
        yield desk, attic


def where(reply):
    assert text_of(reply) == "Yes."
    return reply.headers["x-infermux-device"]


def test_only_a_model_that_does_not_fit_borrows():
    with pair() as (desk, attic):
        assert where(desk.chat(model="m2")) == "cpu"
        assert where(desk.chat(model="m3")) == "attic/cpu"
        lent = instances(attic)["lent to desk"]["memory"]["cpu"]
        assert lent == instances(desk)["m3"]["memory"]["attic/cpu"] == 1.25 * GIB
        assert attic.metric("device_memory_bytes", kind="lent") == lent
        assert desk.metric("peer_up", peer="attic") == 1
        assert "2.0 GiB on attic/cpu" in error_of(desk.chat(model="m9"), 400, "model_too_large")
        ok(desk.http.post("/admin/unload", json={"model": "m3"}))
        wait_until(lambda: not (instances(attic) or attic.engine.servers))


def test_a_lender_evicts_its_idle_model_and_takes_its_memory_back_after_the_reply():
    gate = threading.Event()
    with pair(SharingEngine([gate, "Yes."])) as (desk, attic), ThreadPoolExecutor(2) as threads:
        where(attic.chat(model="m2"))
        borrowing = threads.submit(desk.chat, model="m3")
        wait_until(lambda: desk.engine.active)
        assert list(instances(attic)) == ["lent to desk"]
        own = threads.submit(attic.chat, model="m2")
        wait_until(lambda: instances(desk)["m3"]["state"] == "draining")
        gate.set()
        assert (where(borrowing.result()), where(own.result())) == ("attic/cpu", "cpu")
        wait_until(lambda: not instances(desk))


def test_a_lenders_pinned_model_is_not_offered():
    models = {"p": {"engine": "scripted", "source": "2", "pinned": True}}
    with pair(lenders_tables={"models": models}) as (desk, attic):
        where(attic.chat(model="p"))
        wait_until(lambda: desk.chat(model="m3").status_code == 400)
        assert list(instances(attic)) == ["p"]


def test_two_gateways_that_borrow_from_each_other_at_once_both_serve(tmp_path):
    files = [tmp_path / name / "config.toml" for name in "ab"]
    for file in files:
        file.parent.mkdir()
        config_file(file.parent, **tables())
    with machine(files[0]) as one, machine(files[1]) as other, ThreadPoolExecutor(2) as threads:
        for gateway, file, peer in ((one, files[0], other), (other, files[1], one)):
            config_file(file.parent, **tables({"peer": peer.url}))
            ok(gateway.http.post("/admin/reload"))
            wait_until(lambda g=gateway: g.metric("peer_up"))
            wait_until(
                lambda g=gateway: ok(g.http.post("/admin/explain", json={"model": "m3"}))["fits"]
            )
        # Each has reserved its own memory before either asks for the other's.
        both_reserved = threading.Barrier(2)

        def wait_once(engine):
            engine.before_load = lambda: None
            both_reserved.wait(60)

        for gateway in (one, other):
            gateway.engine.before_load = functools.partial(wait_once, gateway.engine)
        replies = [threads.submit(gateway.chat, model="m3") for gateway in (one, other)]
        assert [where(reply.result()) for reply in replies] == ["peer/cpu"] * 2


@pytest.mark.parametrize("key", [None, "plain", "a"])
@pytest.mark.parametrize("server", [{}, {"api_keys": [], "admin_keys": []}])
def test_no_key_but_a_lending_one_may_borrow(key, server):
    headers = bearer(key) if key else {}
    with run_gateway(tables(server=server), [SharingEngine()]) as attic:
        for path in ("/pool/devices", "//pool//devices/"):
            error_of(attic.http.get(attic.url + path, headers=headers), 403, "forbidden")
        with pytest.raises(InvalidStatus, match="403"):
            connect(f"ws{attic.url[4:]}/pool/loan", additional_headers=headers, proxy=None)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"key": "plain"}, "Not attic: It refused the key (HTTP 403)."),
        ({"engine": SharingEngine(build="b2")}, "its gateway has 'b1', and ours is b2."),
        ({"devices": {"cpu": {"memory": "2GiB"}, "attic/cpu": {"enabled": False}}}, "disables it"),
    ],
)
def test_a_lender_that_cannot_be_used_is_named(keys, said):
    with pair(**keys) as (desk, attic):
        assert said in error_of(desk.chat(model="m3"), 400, "model_too_large")
        assert not attic.engine.servers


@pytest.mark.parametrize(
    ("message", "said"),
    [
        ('{"type":"Ask","build":"b2","claims":{"cpu":1},"seniority":[0,""]}', "b1, not 'b2'"),
        ('{"type":"Ask","build":"b1","claims":{"x/cpu":1},"seniority":[0,""]}', "no device"),
        ('{"type":"Ask","build":"b1","claims":{"cpu":9e9},"seniority":[0,""]}', None),
        ('{"type":"Ask","build":"b1","claims":{"cpu":9000000000},"seniority":[0,""]}', "2.0 GiB"),
        ('{"type":"Open"}', None),
        (b"bytes", None),
    ],
)
def test_the_lender_checks_a_request_itself(message, said):
    with machine(tables()) as attic:
        url = f"ws{attic.url[4:]}/pool/loan"
        with connect(url, additional_headers=bearer("k"), proxy=None) as socket:
            socket.send(message)
            answers = [one for one in socket if "Heartbeat" not in one]
        assert [said in one for one in answers] == [True] * bool(said)
        assert not instances(attic)


def test_a_peer_that_is_down_gives_a_503_or_the_next_variant():
    models = {"m3": {"engine": "scripted", "source": "3"}}
    models["either"] = {"engine": "scripted", "variants": [{"source": "3"}, {"source": "1"}]}
    with machine(tables({"attic": f"http://127.0.0.1:{free_port()}"}, models=models)) as desk:
        assert "Not attic: It is not answering." in error_of(
            desk.chat(model="m3"), 503, "no_device"
        )
        assert where(desk.chat(model="either")) == "cpu"
        assert desk.metric("peer_up") == 0


def test_one_gateway_under_two_names_is_counted_once():
    with machine(tables()) as attic, machine(tables({"a": attic.url, "b": attic.url})) as desk:
        problems = [peer["problem"] for peer in ok(desk.http.get("/admin/devices"))["peers"]]
    assert sorted(str(problem)[:22] for problem in problems) == ["It is the same gateway", "None"]


def test_taking_the_right_from_a_key_ends_its_loan(tmp_path):
    file = config_file(tmp_path, **tables())
    with machine(file) as attic, machine(tables({"attic": attic.url})) as desk:
        where(desk.chat(model="m3"))
        config_file(tmp_path, **tables(server={"api_keys": [{"name": "desk", "key": "k"}]}))
        ok(attic.http.post("/admin/reload"))
        wait_until(lambda: not (instances(attic) or instances(desk)))


def reload_and_count(desk):
    """Returns the bytes of weights that a load sends."""
    before = desk.metric("peer_bytes_total", kind="sent")
    ok(desk.http.post("/admin/unload", json={"model": "m3"}))
    where(desk.chat(model="m3"))
    return (desk.metric("peer_bytes_total", kind="sent") - before) // 2**16 * 2**16


def test_weights_are_cached_within_the_budget_and_a_damaged_block_is_sent_again():
    engine = SharingEngine(weights=random.Random(0).randbytes(1024 + 3 * MAX_BLOCK_BYTES))
    with pair(engine, {"pool": {"cache": 2 * MAX_BLOCK_BYTES}}) as (desk, _):
        reload_and_count(desk)
        # The third block has no room, and the engine sends its weights twice.
        assert reload_and_count(desk) == 2 * MAX_BLOCK_BYTES
        first, second = cache_dir("lent-weights", "v1").iterdir()
        first.write_bytes(first.read_bytes()[:-1])
        assert reload_and_count(desk) > 2 * MAX_BLOCK_BYTES
        assert reload_and_count(desk) == 2 * MAX_BLOCK_BYTES
        assert first.stat().st_size == second.stat().st_size


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ({"remotes": {"a/b": {"source": "http://a/v1", "borrow_devices": True}}}, "Rename it"),
        ({"devices": {"attic/cpu": {"enabled": False}}}, "borrow_devices"),
        ({"pool": {"timeout": 0}}, "at least 2 seconds"),
    ],
)
def test_a_wrong_setting_is_refused(wrong, said):
    with pytest.raises(ConfigError, match=said):
        parse_config(wrong)
