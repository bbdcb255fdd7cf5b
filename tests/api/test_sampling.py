"""A sampling setting reaches the engine through every dialect, or the client is told."""

import pytest
from msgspec import structs

from infermux.core.extras import ENGINE_DEMANDS, SAMPLER_HINTS
from infermux.sdk import Sampling
from tests.support import scripted

HELLO = [{"role": "user", "content": "Hello."}]
BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/messages": {"messages": HELLO, "max_tokens": 5},
    "/v1/responses": {"input": "Hello.", "store": False},
    "/api/chat": {"messages": HELLO, "stream": False},
    "/api/generate": {"prompt": "Hello.", "stream": False},
}
EACH_DIALECT = pytest.mark.parametrize("path", BODIES)


def send(gateway, path, settings):
    if path.startswith("/api"):
        renamed = {"repetition_penalty": "repeat_penalty"}
        settings = {"options": {renamed.get(name, name): one for name, one in settings.items()}}
    return gateway.http.post(path, json=BODIES[path] | settings).raise_for_status()


def test_no_setting_is_also_an_engines_own_field():
    assert not {*ENGINE_DEMANDS, *SAMPLER_HINTS} & set(Sampling.__struct_fields__)


@EACH_DIALECT
def test_every_setting_arrives(path):
    settings = {
        field.name: 0.5 if "float" in str(field.type) else 7 for field in structs.fields(Sampling)
    }
    with scripted() as (gateway, engine):
        send(gateway, path, settings)
    assert engine.requests[0].sampling == Sampling(**settings)


@EACH_DIALECT
def test_a_hint_that_the_engine_lacks_is_named(path):
    with scripted() as (gateway, _):
        reply = send(gateway, path, {"repeat_last_n": 128})
    assert reply.headers["x-infermux-left-out"] == "repeat_last_n"


def test_ollamas_options_name_another_engines_sampler_unless_it_is_off():
    with scripted() as (gateway, _):
        reply = send(gateway, "/api/chat", {"xtc_probability": 0.5, "tfs_z": 1, "num_gpu": 3})
    assert reply.headers["x-infermux-left-out"] == "xtc_probability"
