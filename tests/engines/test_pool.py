"""A model that fits on none of three gateways is served across them. See also `make test-pool`."""

import contextlib
import socket

import psutil
import pytest
import trustme

from infermux.testing import run_gateway
from tests.engines.variants import ENGINES
from tests.pool.machines import Machine
from tests.pool.small import check_losing_a_lender, small_pool, variant
from tests.support import QUESTION, infermux, text_of


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with small_pool(tmp_path_factory.mktemp("pool")) as found:
        yield found


def sent(pool):
    return pool.desk.gateway.metric("peer_bytes_total", kind="sent")


@pytest.mark.parametrize("engine", ENGINES)
def test_it_answers_as_on_one_machine_and_keeps_its_caches(pool, engine):
    with run_gateway({"models": {"m": variant(engine)}}) as alone:
        expected = text_of(alone.chat(QUESTION, temperature=0, max_tokens=7))
    reply = pool.answer(engine)
    assert text_of(reply) == expected == "The capital of France is Paris."
    assert reply.headers["x-infermux-device"] == "attic/cpu,cellar/cpu"
    assert pool.desk.reserved()["attic/cpu"] == pool.attic.reserved()["cpu"]

    notes = " ".join(f"Shelf {n} holds box {n + 100}." for n in range(30))
    messages = [{"role": "user", "content": f"{notes} Say OK."}]
    asked = {"model": engine, "messages": messages, "temperature": 0, "max_tokens": 7}
    first = pool.desk.gateway.chat(**asked)
    messages += [first.json()["choices"][0]["message"], {"role": "user", "content": QUESTION}]
    pool.desk.admin("unload", model=engine)
    pool.wait_until_all_is_free()

    before, cached = sent(pool), pool.desk.gateway.metric("peer_bytes_total", kind="cached")
    pool.desk.admin("load", model=engine)
    weights = pool.desk.gateway.metric("peer_bytes_total", kind="cached") - cached
    assert sent(pool) - before < weights / 20
    second = pool.desk.gateway.chat(**asked)
    assert "Paris" in text_of(second)
    restored = second.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert restored >= first.json()["usage"]["prompt_tokens"] - 8
    pool.desk.admin("unload", model=engine)


def test_the_rpc_server_has_no_environment_and_listens_only_on_loopback(pool):
    pool.desk.admin("load", model="llamacpp")
    (server,) = pool.attic.rpc_servers()
    assert not server.environ().keys() & {"A_SECRET", "HOME", "PATH", "INFERMUX_HOME"}
    listening = [one.laddr.ip for one in server.net_connections() if one.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    assert server.memory_info().rss < pool.attic.reserved()["cpu"]


def test_no_other_program_can_use_the_borrowers_end_of_a_tunnel(pool):
    pool.desk.admin("load", model="llamacpp")
    connections = psutil.Process(pool.desk.process.pid).net_connections()
    ports = {one.laddr.port for one in connections if one.status == "LISTEN"} - {pool.desk.port}
    assert len(ports) == 2
    for port in ports:
        stranger = socket.create_connection(("127.0.0.1", port), 300)
        with stranger, contextlib.suppress(ConnectionResetError):
            assert stranger.recv(1) == b""
    assert "Paris" in text_of(pool.answer("llamacpp"))


def test_the_commands_show_the_pool(pool):
    def said(machine, *command):
        return infermux(*command, "--url", machine.url, "--api-key", "admin-key").stdout

    pool.desk.admin("load", model="llamacpp")
    devices = said(pool.desk, "devices")
    assert "attic/cpu" in devices
    assert "cellar is up" in devices
    assert "layers on cellar/cpu" in said(pool.desk, "ps")
    assert "layers on attic/cpu" in said(pool.desk, "explain", "llama-server")
    assert "lent to desk" in said(pool.attic, "ps")
    assert pool.attic.gateway.http.get("/api/ps").json() == {"models": []}
    pool.desk.admin("unload", model="llamacpp")


@pytest.mark.parametrize(("engine", "how"), [("llamacpp", "frozen"), ("llama-server", "killed")])
def test_a_lender_that_is_lost_in_a_reply_costs_one_model(pool, engine, how):
    check_losing_a_lender(pool, engine, how, "reply")


def test_a_lender_with_tls_is_used_only_if_its_certificate_is_trusted(tmp_path):
    authority, pem, trusted = trustme.CA(), tmp_path / "attic.pem", tmp_path / "authority.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(trusted)
    attic = Machine(tmp_path / "attic", 1000, server={"tls_cert": str(pem)})
    url = attic.url.replace("http", "https")
    with attic:
        for number, env in enumerate(({}, {"SSL_CERT_FILE": str(trusted)})):
            desk = Machine(tmp_path / str(number), 340, {"m": variant("llamacpp")}, env=env)
            desk.borrow_from(attic=url)
            with desk:
                reply = desk.gateway.chat(QUESTION, model="m", temperature=0, max_tokens=7)
            assert ("Paris" if env else "Its certificate was refused") in reply.text
