"""Ollama's /api/embed, and the older /api/embeddings."""

import time

import msgspec

from infermux.api.dialects import Json
from infermux.api.dialects.ollama import wire
from infermux.api.dialects.ollama.decode import parse_keep_alive
from infermux.api.dialects.ollama.encode import nanoseconds
from infermux.api.dialects.tasks.embeddings import check_inputs, unit_vectors
from infermux.core.dialect import LoadCall, TaskCall, parse_body
from infermux.core.limits import Limits
from infermux.core.operations import Embed, Embeddings
from infermux.core.record import Record


def decode_embed(raw: Json, limits: Limits, record: Record) -> TaskCall | LoadCall:
    body = parse_body(raw, wire.EmbedBody)
    record.keep_alive, name = parse_keep_alive(body), body.model or ""
    if not body.input:
        empty = msgspec.json.encode({"model": name, "embeddings": []})
        return LoadCall(name, record.keep_alive == 0, lambda: empty)
    texts = [body.input] if isinstance(body.input, str) else body.input
    check_inputs(len(texts), limits, "input")

    def render(answer: Embeddings) -> bytes:
        vectors = unit_vectors(answer, body.dimensions or None).tolist()
        total, load = map(nanoseconds, (time.monotonic() - record.arrived, record.load_seconds))
        reply = wire.Embedded(name or record.model, vectors, total, load, answer.tokens)
        return msgspec.json.encode(reply)

    # Ollama accepts an empty text, but an engine is never given one.
    inputs = tuple(text or " " for text in texts)
    return TaskCall(Embed(model=name, inputs=inputs, truncate=body.truncate is not False), render)


def decode_embeddings(raw: Json, limits: Limits, record: Record) -> TaskCall | LoadCall:
    body = parse_body(raw, wire.EmbeddingsBody)
    record.keep_alive, name = parse_keep_alive(body), body.model or ""
    if not body.prompt:
        empty = msgspec.json.encode(wire.Embedding([]))
        return LoadCall(name, record.keep_alive == 0, lambda: empty)

    def render(answer: Embeddings) -> bytes:
        return msgspec.json.encode(wire.Embedding(answer.vectors[0]))

    return TaskCall(Embed(model=name, inputs=(body.prompt,)), render)
