"""SmolLM3 over three gateways, each in a network namespace of its own. This needs root."""

import os
import subprocess
import sys

import pytest

from infermux.testing import run_gateway, wait_until
from tests import assets
from tests.engines.variants import ENGINES
from tests.pool.machines import ADMIN_KEY, Machine, Network
from tests.real import tool_loops
from tests.support import QUESTION, error_of, text_of

# The weights alone are 1,826 MiB.
BUDGET_MIB = 1280
SURE = {"temperature": 0, "max_tokens": 8, "reasoning_effort": "none"}
# Prints which of the ports take a connection, on the host that it is given.
_PROBE = """
import socket, sys
print([port for port in sys.argv[2:] if not socket.socket().connect_ex((sys.argv[1], int(port)))])
"""


def variant(engine):
    return {"engine": engine, "source": str(assets.smollm3_gguf("Q4_K_M")), "context": 4096}


@pytest.fixture(scope="module")
def network():
    # The subnet is from the range that is reserved for benchmarks.
    with Network(f"imx{os.getpid()}", "198.18.77") as made:
        yield made


@pytest.fixture(scope="module")
def machines(network, tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("pool"), {name: variant(name) for name in ENGINES}
    desk, attic, cellar = (
        Machine(folder / name, BUDGET_MIB, models, **network.add_host())
        for name in ("desk", "attic", "cellar")
    )
    desk.borrow_from(attic=attic.url, cellar=cellar.url)
    with attic, cellar, desk:
        desk.gateway.http.timeout = 3600
        yield desk, attic, cellar


def test_no_machine_holds_it_alone(machines):
    for lender in machines[1:]:
        error_of(lender.gateway.chat(model="llamacpp"), 400, "model_too_large")


@pytest.mark.parametrize("engine", ENGINES)
def test_it_answers_as_on_one_machine_and_completes_a_tool_loop(machines, engine):
    desk, *lenders = machines
    with run_gateway({"models": {"m": variant(engine)}}) as alone:
        expected = text_of(alone.chat(QUESTION, **SURE))
    reply = desk.gateway.chat(QUESTION, model=engine, **SURE)
    assert text_of(reply) == expected
    assert "Paris" in expected
    assert reply.headers["x-infermux-device"] == "attic/cpu,cellar/cpu"
    calling, answering = tool_loops.through_openai(
        desk.gateway, engine, stream=True, thinking=False, key=ADMIN_KEY
    )
    assert calling.calls == [(tool_loops.NAME, {"city": "Oslo"})]
    assert "17" in answering.text
    for lender in lenders:
        (server,) = lender.rpc_servers()
        print(lender.folder.name, "holds", server.memory_info().rss, "of", lender.reserved())
        assert server.memory_info().rss < lender.reserved()["cpu"] <= BUDGET_MIB * 2**20


def test_only_the_gateways_ports_are_reachable_from_another_namespace(machines):
    machines[0].admin("load", model=ENGINES[-1])
    for target in machines:
        table = subprocess.check_output([*target.prefix, "ss", "-Hltn"], text=True)
        ports = {line.split()[3].rpartition(":")[2] for line in table.splitlines()}
        assert len(ports) > 1
        for other in (one for one in machines if one is not target):
            probe = [*other.prefix, sys.executable, "-c", _PROBE, target.host, *ports]
            assert subprocess.check_output(probe, text=True).strip() == f"['{target.port}']"


def test_the_pool_recovers_when_an_unplugged_machine_returns(machines, network):
    desk, attic, cellar = machines
    asked = {"model": ENGINES[-1], "max_tokens": 2000, "ignore_eos": True}
    with desk.gateway.stream(**asked) as chunks:
        next(chunks), next(chunks)
        network.plug(cellar, up=False)
        assert "cellar" in [*chunks][-1]["error"]["message"]
    wait_until(lambda: not (desk.reserved() or attic.reserved() or cellar.rpc_servers()))
    network.plug(cellar, up=True)
    desk.wait_for_peers()
    assert "Paris" in text_of(desk.gateway.chat(QUESTION, model=ENGINES[-1], **SURE))
