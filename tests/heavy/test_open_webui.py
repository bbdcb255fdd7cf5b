"""Open WebUI, with an Ollama connection and no other."""

import json

import httpx

from benchmarks import peers
from infermux.testing import run_gateway
from tests import assets
from tests.heavy.namespace import offline
from tests.support import QUESTION

SETTINGS = {
    **dict.fromkeys(("ENABLE_OPENAI_API", "ENABLE_EVALUATION_ARENA_MODELS", "WEBUI_AUTH"), "False"),
    **dict.fromkeys(("OFFLINE_MODE", "SCARF_NO_ANALYTICS"), "True"),
    "ANONYMIZED_TELEMETRY": "False",
    "RAG_EMBEDDING_ENGINE": "ollama",
    "WEBUI_SECRET_KEY": "a test's own, which is long enough for it",
}


def test_it_lists_the_models_and_holds_a_chat(request):
    if not offline(request, assets.open_webui, assets.smol_gguf):
        return

    def serve(folder, port):
        command = assets.open_webui() / "open-webui", "serve", "--host", "127.0.0.1", "--port", port
        return command, SETTINGS | {"OLLAMA_BASE_URL": gateway.url, "DATA_DIR": str(folder)}

    def say(text):
        talk.append({"role": "user", "content": text})
        body = {"model": "terse:latest", "messages": talk, "stream": True}
        lines = http.post("/api/chat/completions", json=body).raise_for_status().text.splitlines()
        chunks = (json.loads(line[6:]) for line in lines if line.startswith("data: {"))
        reply = "".join(c["delta"].get("content") or "" for one in chunks for c in one["choices"])
        talk.append({"role": "assistant", "content": reply})
        return reply

    smol = {"source": str(assets.smol_gguf()), "defaults": {"temperature": 0, "max_tokens": 16}}
    models, talk = {"smol:135m": smol, "terse": {"from": "smol:135m", "system": "Be brief."}}, []
    with (
        run_gateway({"models": models}) as gateway,
        peers.started(serve, ready="/health") as webui,
        httpx.Client(base_url=webui.url, timeout=300, trust_env=False) as http,
    ):
        user = http.post("/api/v1/auths/signin", json={"email": "", "password": ""}).json()
        http.headers["authorization"] = f"Bearer {user['token']}"
        listed = {
            model["id"]: model["owned_by"] for model in http.get("/api/models").json()["data"]
        }
        assert listed == {"smol:135m": "ollama", "terse:latest": "ollama"}
        assert "Paris" in say(QUESTION)
        assert "Rome" in say("What is the capital of Italy?")
        assert gateway.metric("requests_total", api="ollama_chat", outcome="ok") == 2
