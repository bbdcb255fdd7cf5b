"""Comparing a reply with that of a cold, plain run."""

import contextlib
from typing import NamedTuple

import pytest

from infermux.testing import run_gateway
from tests import assets
from tests.engines.exact import EXACT_LLAMACPP

EXACT = EXACT_LLAMACPP | {"batch": 64}
PLAIN = EXACT | {"speculate": False}
CODE = "".join(f"def scale_{n}(value):\n    return value * {n}\n\n" for n in range(20))
EDIT = f"Repeat this code exactly.\n```python\n{CODE}```"


class Reply(NamedTuple):
    text: str
    logprobs: object
    cached: int
    prompt: int


def smol_f32():
    return assets.reference_gguf("smol-f32", assets.smol_folder, "--outtype", "f32")


@contextlib.contextmanager
def serve(source, snapshots=None, options=EXACT, **keys):
    variant = {"source": str(source), "engine": "llamacpp", "context": 2048, "options": options}
    with run_gateway({"models": {"m": variant | keys}, "snapshots": snapshots or {}}) as gateway:
        yield gateway


def run(gateway, prompt, **fields):
    """`prompt` is text, tokens or messages."""
    fields = {"temperature": 0, "max_tokens": 16} | fields
    if isinstance(prompt[0], dict):
        reply = gateway.chat(messages=prompt, logprobs=True, **fields).raise_for_status().json()
        (choice,) = reply["choices"]
        text = choice["message"]["content"]
        logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
    else:
        body = {"prompt": prompt, "logprobs": 0} | fields
        reply = gateway.http.post("/v1/completions", json=body).raise_for_status().json()
        (choice,) = reply["choices"]
        text, logprobs = choice["text"], choice["logprobs"]["token_logprobs"]
    usage = reply["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Reply(text, pytest.approx(logprobs, abs=5e-3), cached, usage["prompt_tokens"])


def cold(source, *prompts, context=2048, **fields):
    found = []
    with serve(source, {"enabled": False}, PLAIN, context=context) as gateway:
        for prompt in prompts:
            text, logprobs, cached, _ = run(gateway, prompt, **fields)
            found.append((text, logprobs.expected))
            assert cached == 0
            unload(gateway)
    return found


def unload(gateway):
    gateway.http.post("/admin/unload", json={"model": "m"}).raise_for_status()
