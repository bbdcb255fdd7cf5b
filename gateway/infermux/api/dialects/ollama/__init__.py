"""Ollama's routes that use a model. Those that list and change models are in `api.routes`."""

from infermux.api.dialects.ollama import wire
from infermux.api.dialects.ollama.decode import decode_chat, decode_generate
from infermux.api.dialects.ollama.embed import decode_embed, decode_embeddings
from infermux.api.dialects.ollama.encode import NDJSON, error_body
from infermux.core.dialect import Dialect, Endpoint

OLLAMA = Dialect(
    name="ollama",
    root="/api",
    error_body=error_body,
    endpoints=(
        Endpoint(
            name="ollama_chat",
            path="/api/chat",
            summary="Continue a conversation. With no messages, load or unload the model.",
            decode=decode_chat,
            stream_type=NDJSON,
            body=wire.ChatBody,
            reply=wire.Line,
        ),
        Endpoint(
            name="ollama_generate",
            path="/api/generate",
            summary="Answer a prompt, or fill in the middle. With none, load or unload the model.",
            decode=decode_generate,
            stream_type=NDJSON,
            body=wire.GenerateBody,
            reply=wire.Line,
        ),
        Endpoint(
            name="ollama_embed",
            path="/api/embed",
            summary="Turn texts into vectors of length 1.",
            decode=decode_embed,
            body=wire.EmbedBody,
            reply=wire.Embedded,
        ),
        Endpoint(
            name="ollama_embeddings",
            path="/api/embeddings",
            summary="Turn one text into a vector.",
            decode=decode_embeddings,
            body=wire.EmbeddingsBody,
            reply=wire.Embedding,
        ),
    ),
)
