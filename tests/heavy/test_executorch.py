"""The real ExecuTorch, in an environment of its own."""

from infermux.testing.conformance import EngineConformance
from infermux_plugins.executorch.program import read_program
from tests.assets import formats
from tests.in_process import counting
from tests.plugins.support import Multilingual, cached_tokens, second_turn
from tests.support import error_of


def test_the_header_of_a_real_program():
    program = read_program(formats.smol_pte() / "model.pte")
    assert (program.context, program.delegates) == (2048, {"XnnpackBackend"})
    assert program.constant("get_vocab_size") == 49152
    assert [len(tensor.sizes) for tensor in program.methods["forward"]] == [2, 1]


class TestSmol(EngineConformance, Multilingual):
    @classmethod
    def variant(cls):
        python = formats.executorch_env() / "python"
        return {"source": str(formats.smol_pte()), "python": str(python), "context": 8192}

    def test_config_cannot_enlarge_the_compiled_context(self, gateway):
        assert gateway.http.get("/v1/models/subject").json()["context_length"] == 2048
        response = gateway.http.post("/v1/completions", json={"prompt": [1000] * 2048})
        error_of(response, 400, "context_length_exceeded")
        body = {"prompt": counting(100, 500)[:2046], "temperature": 0}
        reply = gateway.http.post("/v1/completions", json=body | {"max_tokens": 50}).json()
        assert reply["usage"]["total_tokens"] == 2048
        assert reply["choices"][0]["text"] == "50"

    def test_a_prompt_of_several_steps_is_read_in_order(self, gateway):
        body = {"prompt": counting(100, 80), "temperature": 0, "max_tokens": 10}
        reply = gateway.http.post("/v1/completions", json=body).json()
        assert reply["usage"]["prompt_tokens"] > 3 * 128
        assert reply["choices"][0]["text"] == counting(180, 2)

    def test_a_second_turn_finds_the_first_cached(self, gateway):
        first, second = second_turn(gateway)
        assert cached_tokens(second) >= first["usage"]["total_tokens"] - 1
