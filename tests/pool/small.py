"""SmolLM2 over three gateways on loopback, and what may go wrong there."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

from infermux.testing import wait_until
from tests import assets
from tests.engines.variants import ENGINES
from tests.pool.cable import Cable
from tests.pool.machines import Machine
from tests.support import QUESTION, alive, error_of, text_of

# With this context, the model needs 370 MiB on one machine.
_CONTEXT, _BORROWER_MIB, _LENDER_MIB = 8192, 340, 250
LONG_REPLY = {"max_tokens": 8000, "ignore_eos": True}


class Pool(NamedTuple):
    desk: Machine
    attic: Machine
    cellar: Machine
    # The link from the desk to the cellar.
    cable: Cable

    def answer(self, engine):
        return self.desk.gateway.chat(QUESTION, model=engine, temperature=0, max_tokens=7)

    def wait_until_all_is_free(self, *machines):
        for machine in machines or self[:3]:
            wait_until(lambda one=machine: not (one.reserved() or one.rpc_servers()))


def variant(engine):
    return {"engine": engine, "source": str(assets.smol_gguf()), "context": _CONTEXT}


@contextlib.contextmanager
def small_pool(folder, **lenders_tables):
    attic, cellar = (
        Machine(folder / n, _LENDER_MIB, **lenders_tables) for n in ("attic", "cellar")
    )
    desk = Machine(folder / "desk", _BORROWER_MIB, {engine: variant(engine) for engine in ENGINES})
    with Cable(cellar.port) as cable:
        desk.borrow_from(attic=attic.url, cellar=cable.url)
        with attic, cellar, desk:
            desk.wait_for_peers()
            yield Pool(desk, attic, cellar, cable)


@contextlib.contextmanager
def lender_lost(pool, how):
    """The cellar is lost within the block, and is back after it."""
    gateway = psutil.Process(pool.cellar.process.pid)
    tree = [gateway, *gateway.children(recursive=True)]
    if how == "killed":
        gateway.kill()
    elif how == "server killed":
        pool.cellar.rpc_servers()[0].kill()
    for process in tree if how == "frozen" else ():
        process.suspend()
    (pool.cable.cut if how == "cut off" else pool.cable.mend)()
    try:
        yield
    finally:
        pool.cable.mend()
        for process in tree if how == "frozen" else ():
            process.resume()
    if how == "killed":
        wait_until(lambda: not any(alive(process.pid) for process in tree[1:]))
        pool.cellar.start()


@contextlib.contextmanager
def request_in(phase, pool, engine):
    """Yields while a request is in its "load" or its "reply". The function gives its error."""
    gateway = pool.desk.gateway
    if phase == "reply":
        with gateway.stream("Tell a story.", model=engine, **LONG_REPLY) as chunks:
            next(one for one in chunks if one["choices"][0]["delta"].get("content"))
            yield lambda: [*chunks][-1]["error"]["message"]
        return
    # The lenders have no cache, so that the weights have to pass the cable.
    pool.cable.cut_after(2**22)
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(pool.answer, engine)
        wait_until(lambda: pool.cable.is_cut or reply.done())
        yield lambda: error_of(reply.result(), 503, "no_device")


def check_losing_a_lender(pool, engine, how, phase):
    with request_in(phase, pool, engine) as error, lender_lost(pool, how):
        assert "cellar" in error()
        pool.wait_until_all_is_free(pool.desk, pool.attic)
        assert pool.desk.serves_its_own_model()
        assert pool.attic.serves_its_own_model()
        if how != "server killed":
            assert "cellar" in error_of(pool.answer(engine), 503, "no_device")
        if how in ("cut off", "server killed"):
            pool.wait_until_all_is_free(pool.cellar)
            assert pool.cellar.serves_its_own_model()
    pool.wait_until_all_is_free()
    pool.desk.wait_for_peers()
    wait_until(lambda: pool.answer(engine).is_success, 120)
    assert "Paris" in text_of(pool.answer(engine))
    pool.desk.admin("unload", model=engine)
    pool.wait_until_all_is_free()
