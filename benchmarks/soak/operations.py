"""Asking for the other operations. Each answer must give back its request's own number."""

import base64
import io
import json

import httpx
from PIL import Image

from benchmarks.soak.dialects import Reply, failed
from tests.support import tone

PATHS = {
    "embeddings": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "transcriptions": "/v1/audio/transcriptions",
    "translations": "/v1/audio/translations",
    "speech": "/v1/audio/speech",
    "images": "/v1/images/generations",
}
_SOUND = tone(seconds=0.1)


def request_of(api, model, text):
    """Its body, and the type of that."""
    if api in ("transcriptions", "translations"):
        form = {"data": {"model": model, "prompt": text}, "files": {"file": ("a.wav", _SOUND)}}
        request = httpx.Request("POST", "/", **form)
        return request.read(), request.headers["content-type"]
    fields = {
        "embeddings": {"input": text},
        "rerank": {"query": text, "documents": ["a"]},
        "speech": {"input": text, "response_format": "pcm"},
        "images": {"prompt": text},
    }
    return json.dumps({"model": model, **fields[api]}).encode(), "application/json"


def reply_of(api, response):
    reply = Reply()
    if not response.complete:
        return reply
    if api == "speech" and response.status == 200:
        return Reply(response.body.decode(), "ok")
    if failed(reply, item := json.loads(response.body)):
        return reply
    if api == "embeddings":
        answer = json.dumps(item["data"][0]["embedding"])
    elif api == "rerank":
        answer = round(item["results"][0]["relevance_score"] * 2**24)
    elif api == "images":
        picture = Image.open(io.BytesIO(base64.b64decode(item["data"][0]["b64_json"])))
        answer = int.from_bytes(bytes(picture.getpixel((0, 0))))
    else:
        answer = item["text"]
    return Reply(str(answer), "ok", prompt=item.get("usage", {}).get("total_tokens", 0))
