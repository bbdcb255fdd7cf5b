"""A person beside a batch job, inside an engine."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from infermux.testing import run_gateway
from tests import assets
from tests.engines.variants import ENGINES, exact

# Only one token can be written, so that no reply depends on rounding or ends early.
ENDLESS = {"temperature": 0, "logit_bias": {"1000": 100}}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("context", [2048, 256])
def test_a_stream_gives_way_and_is_still_whole(engine, context):
    def complete(prompt, tokens, priority):
        body = {"prompt": prompt, "max_tokens": tokens, "stream": True} | ENDLESS
        headers = {"x-infermux-priority": priority}
        with gateway.http.stream("POST", "/v1/completions", json=body, headers=headers) as reply:
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line[6:])["choices"][0]["text"]

    model = exact(engine, assets.smol_gguf(), context=context)
    with run_gateway({"models": {"m": model}}) as gateway, ThreadPoolExecutor(1) as pool:
        piece = gateway.http.post("/detokenize", json={"tokens": [1000]}).json()["content"]
        job, texts = complete("a " * 100, 140, "low"), []
        texts.append(next(job))
        reading = pool.submit(lambda: [texts.append(text) for text in job])
        person = complete("b " * 150, 90, "normal")
        assert "".join(person) == piece * 90
        reading.result()
    assert "".join(texts) == piece * 140
