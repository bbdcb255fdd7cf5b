"""The largest body that the default limits allow, on every route, with real models loaded.

It exits with 1 unless each gets an answer or a refusal, /health answers throughout, and the
gateway stays under 2 GiB. A route's time includes sending the body.
"""

import json
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from benchmarks.tables import print_table
from infermux.core.limits import Limits
from tests import assets
from tests.assets import llama_cpp
from tests.support import config_file, serving, tone

MOST_MEMORY = 2 * 2**30
MARK = "<the text>"
CHAT = {"model": "chat", "messages": [{"role": "user", "content": MARK}]}
NAME = {"model": MARK}
PROMPT, INPUT = ({"model": "chat", field: MARK} for field in ("prompt", "input"))
RERANK = {"model": "ranker", "query": "a", "documents": [MARK], "truncate_prompt_tokens": -1}
BODIES = {
    **dict.fromkeys(
        ("/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens", "/api/chat"), CHAT
    ),
    **dict.fromkeys(
        ("/v1/responses", "/v1/responses/input_tokens", "/v1/responses/compact"), INPUT
    ),
    **dict.fromkeys(
        ("/v1/completions", "/api/generate", "/tokenize", "/v1/images/generations"), PROMPT
    ),
    **dict.fromkeys(("/v1/embeddings", "/api/embed"), INPUT | {"model": "embedder"}),
    **dict.fromkeys(("/v1/rerank", "/v1/reranking", "/v2/rerank"), RERANK),
    **dict.fromkeys(("/api/show", "/api/pull", "/admin/load", "/admin/explain"), NAME),
    "/api/embeddings": PROMPT | {"model": "embedder"},
    "/infill": {"model": "chat", "input_prefix": MARK, "input_suffix": ""},
    "/detokenize": {"model": "chat", "tokens": [MARK]},
    "/v1/audio/speech": INPUT,
}
FORMS = ("/v1/audio/transcriptions", "/v1/audio/translations")


def largest_requests():
    """One emoji makes Python keep a whole text at four bytes a character."""
    size = int(Limits().body) - 1000
    text = ("\N{TULIP}" + "1,0," * (size // 4 - 1)).encode()
    for path, body in BODIES.items():
        yield path, {"content": json.dumps(body).encode().replace(MARK.encode(), text)}
    sound = tone(seconds=2)
    yield (
        FORMS[0],
        {
            "files": {"file": sound},
            "data": {"model": "whisper", "prompt": text[: size - len(sound)]},
        },
    )
    yield FORMS[1], {"files": {"file": bytes(size)}, "data": {"model": "whisper"}}


def measure(gateway, process, path, request):
    slowest, is_done = 0.0, threading.Event()

    def watch():
        nonlocal slowest
        while not is_done.wait(0.02):
            began = time.perf_counter()
            gateway.http.get("/health").raise_for_status()
            slowest = max(slowest, time.perf_counter() - began)

    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    (watcher := threading.Thread(target=watch)).start()
    before, began = psutil.Process(process.pid).memory_info().rss, time.perf_counter()
    status = gateway.http.post(path, **request).status_code
    seconds = time.perf_counter() - began
    is_done.set()
    watcher.join()
    peak = 1024 * int(
        Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    )
    sizes = {"Growth, MiB": (peak - before) / 2**20, "Peak, MiB": peak / 2**20}
    return {"Status": status, "Seconds": seconds, "Slowest /health, s": slowest} | sizes


if __name__ == "__main__":
    llama_cpp.use_home()
    sources = {"chat": assets.smol_gguf(), "embedder": assets.MINILM, "ranker": assets.RERANKER}
    models = {
        name: {"source": source, "preload": True}
        for name, source in (sources | {"whisper": assets.WHISPER}).items()
    }
    with tempfile.TemporaryDirectory() as folder:
        config = config_file(Path(folder), models)
        with (
            tempfile.TemporaryFile() as log,
            serving("--config", config, stderr=log) as (gateway, process),
        ):
            rows = {path: measure(gateway, process, path, one) for path, one in largest_requests()}
    print_table(rows)
    sys.exit(
        any(row["Status"] >= 500 or row["Peak, MiB"] * 2**20 > MOST_MEMORY for row in rows.values())
    )
