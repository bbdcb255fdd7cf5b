"""A strict stand-in for OpenVINO Model Server, with OpenVINO behind it.

It takes only the flags, paths and fields that OVMS documents, within their documented ranges, and
it has OVMS's quirks. It answers through a gateway of its own, in the same process.
"""

import argparse
import json
import os
import re
import sys
import threading
from pathlib import Path

from infermux.api.http.body import parse_form
from infermux.testing import run_gateway
from tests.support import http_server

TASKS = {"text_generation": "generate", "embeddings": "embed", "rerank": "rerank"}
TASKS |= {"speech2text": "transcribe"}
TOOL_PARSERS = (
    "llama3",
    "phi4",
    "hermes3",
    "mistral",
    "qwen3coder",
    "gptoss",
    "devstral",
    "gemma4",
)
FLAGS = {
    None: {
        **dict.fromkeys(("model_name", "rest_bind_address", "grpc_bind_address", "cache_dir"), str),
        "model_path": Path,
        "rest_port": int,
        "plugin_config": json.loads,
        "target_device": lambda text: re.fullmatch(r"CPU|NPU|GPU(\.\d)?|(AUTO|HETERO).*", text)[0],
    },
    "text_generation": {
        **dict.fromkeys(("cache_size", "max_num_seqs", "max_prompt_len"), int),
        "tool_parser": TOOL_PARSERS.index,
        "reasoning_parser": ("qwen3", "gptoss", "gemma4").index,
    },
    "embeddings": {"pooling": ("CLS", "LAST", "MEAN").index},
}


def anything(_):
    return True


def text(value):
    return isinstance(value, str)


GENERATION = {
    **dict.fromkeys(("model", "stream", "repetition_penalty"), anything),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), lambda value: -2 <= value <= 2),
    "stream_options": lambda value: set(value) == {"include_usage"},
    "temperature": lambda value: 0 <= value <= 2,
    "top_p": lambda value: 0 < value <= 1,
    "min_p": lambda value: 0 <= value < 1,
    "top_k": lambda value: value == -1 or value > 0,
    "seed": lambda value: 0 <= value < 2**32,
    "stop": lambda value: len(value) <= 4,
    "max_tokens": lambda value: isinstance(value, int) and value > 0,
}
CHAT = ("messages", "tools", "tool_choice", "response_format", "chat_template_kwargs")
ROUTES = {
    "/chat/completions": GENERATION | dict.fromkeys((*CHAT, "reasoning_effort"), anything),
    "/completions": GENERATION | {"prompt": text},
    "/embeddings": {"model": text, "input": lambda items: all(map(text, items))},
    "/rerank": {"model": text, "query": text, "documents": lambda items: len(items) <= 100},
    "/audio/transcriptions": {
        **dict.fromkeys(("model", "language", "temperature", "timestamp_granularities[]"), text),
        "file": lambda data: data.startswith(b"RIFF"),
    },
}


def failure(message, status="INVALID_ARGUMENT"):
    return {"error": f"Mediapipe execution failed. MP status - {status}: {message}"}


def handle(request):
    if request.command == "GET":
        return request.answer(
            200 if request.path == f"/v2/models/{flags.model_name}/ready" else 404
        )
    data = request.rfile.read(int(request.headers["content-length"]))
    if not request.path.startswith("/v3") or (route := request.path[3:]) not in ROUTES:
        return request.answer(400, {"error": "Invalid request URL"})
    if request.headers["authorization"] != f"Bearer {os.environ['API_KEY']}":
        return request.answer(
            401, {"error": "Unauthorized request due to invalid or missing api-key"}
        )
    kind = request.headers["content-type"]
    body = parse_form(data, kind) if "multipart" in kind else json.loads(data)
    if wrong := [key for key in body if not ROUTES[route].get(key, lambda _: False)(body[key])]:
        return request.answer(400, failure(f"not in the documentation: {wrong}"))
    if "completions" in route:
        return stream(request, route, body)
    reply = engine.http.post(f"/v1{route}", content=data, headers={"content-type": kind})
    return request.answer(
        *((200, reply.content) if reply.is_success else (400, failure(reply.text)))
    )


def stream(request, route, body):
    stops, said = body.pop("stop", []), ""
    if "exhaust the GPU" in json.dumps(body):
        ROUTES["exhausted"] = True
    if "exhausted" in ROUTES:
        return request.answer(400, failure("[GPU] CL_OUT_OF_RESOURCES exception", "INTERNAL"))
    with engine.http.stream("POST", f"/v1{route}", json=body) as reply:
        if not reply.is_success:
            return request.answer(400, failure(reply.read().decode()))
        request.send_response(200)
        request.end_headers()
        for line in filter(None, reply.iter_lines()):
            chunk = json.loads(line[6:]) if line.startswith("data: {") else {}
            if "error" in chunk:
                return request.wfile.write(json.dumps(failure(chunk["error"]["message"])).encode())
            if usage := chunk.get("usage"):
                del usage["prompt_tokens_details"]
            for choice in chunk.get("choices", ()):
                said += choice.get("text") or choice.get("delta", {}).get("content") or ""
                # A stream includes the stop string.
                if any(stop in said for stop in stops):
                    choice["finish_reason"] = "stop"
                    return request.wfile.write(b"data: %b\n\n" % json.dumps(chunk).encode())
            request.wfile.write(
                b"data: %b\n\n" % (json.dumps(chunk) if chunk else "[DONE]").encode()
            )
    return None


parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--task", choices=TASKS, required=True)
for name, read in (FLAGS[None] | FLAGS.get(parser.parse_known_args()[0].task, {})).items():
    parser.add_argument(f"--{name}", type=read)
flags = parser.parse_args()
if flags.rest_bind_address != "127.0.0.1":
    sys.exit("it would listen on every address")
variant = {"engine": "openvino", "source": str(flags.model_path), "task": TASKS[flags.task]}
with run_gateway({"models": {flags.model_name: variant | {"pinned": True}}}) as engine:
    engine.http.post("/admin/load", json={"model": flags.model_name}).raise_for_status()
    with http_server(handle, flags.rest_port):
        threading.Event().wait()
