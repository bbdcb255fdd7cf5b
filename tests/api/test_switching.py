"""What clients and scripts that were written for other servers ask."""

import pytest

from infermux.sdk import Capabilities
from infermux.testing import ScriptedEngine, run_gateway
from tests.api.support import AUDIO, BODIES, IMAGES, SPEECH, bearer, ok, post
from tests.support import echo_server, error_of, instances, scripted, tone


@pytest.mark.parametrize("path", ["/v1/reranking", "/v2/rerank"])
def test_other_paths_for_reranking(path):
    with scripted() as (gateway, _):
        results = ok(gateway.http.post(path, json=BODIES["/v1/rerank"]))["results"]
    assert results == [{"index": 0, "relevance_score": 1}]


@pytest.mark.parametrize(
    ("method", "path"),
    [("GET", "/unload"), ("POST", "/api/models/unload"), ("POST", "/api/models/unload/m")],
)
def test_llama_swaps_routes_need_what_admin_needs(method, path):
    with scripted(config={"server": {"api_keys": ["user"], "admin_keys": ["root"]}}) as (
        gateway,
        _,
    ):
        gateway.http.headers.update(bearer("root"))
        ok(gateway.chat())
        for asked in ((method, path), ("GET", "/running")):
            assert gateway.http.request(*asked, headers=bearer("user")).status_code == 403
        assert ok(gateway.http.get("/running")) == {
            "running": [{"model": "m", "state": "ready", "ttl": 1800}]
        }
        gateway.http.request(method, path).raise_for_status()
        assert ok(gateway.http.get("/running")) == {"running": []}


def test_an_image_on_another_site_cannot_unload():
    with scripted() as (gateway, _):
        ok(gateway.chat())
        error_of(
            gateway.http.get("/unload", headers={"sec-fetch-site": "cross-site"}), 403, "forbidden"
        )
        assert instances(gateway)


def test_a_servers_root_gets_its_slash():
    with run_gateway({"models": {"m": echo_server()}}) as gateway:
        reply = gateway.http.get("/upstream/m?tab=2")
    assert (reply.status_code, reply.headers["location"]) == (307, "/upstream/m/?tab=2")


def test_openais_names_mean_the_only_model_that_does_the_job():
    def only(operation):
        able = Capabilities(operations=frozenset({operation}), voices=("amy", "joe"))
        return ScriptedEngine([operation], name=operation, capabilities=able)

    engines = [only(name) for name in ("generate", "transcribe", "speak", "generate_image")]
    models = {engine.name: {"engine": engine.name} for engine in engines}
    with run_gateway({"models": models | {"again": models["generate_image"]}}, engines) as gateway:
        heard = gateway.http.post(AUDIO, files={"file": tone()}, data={"model": "whisper-1"})
        assert ok(heard) == {"text": "transcribe"}
        assert post(gateway, SPEECH, model="tts-1").content == b"speak"
        error_of(post(gateway, IMAGES, model="dall-e-3"), 404, "model_not_found")
        for query in ("", "?model=speak", "?model=tts-1"):
            assert ok(gateway.http.get(f"/v1/audio/voices{query}")) == {"voices": ["amy", "joe"]}
        error_of(gateway.http.get("/v1/audio/voices?model=generate"), 400, "invalid_request")
