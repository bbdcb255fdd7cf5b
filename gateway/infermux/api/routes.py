"""The routes that clients and monitors use."""

import asyncio
from typing import Any

from litestar import Request, Response, get, post
from litestar.datastructures import State
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath
from litestar.response.base import ASGIResponse
from msgspec import Struct
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from infermux.api.body import read_form
from infermux.api.chat import wire
from infermux.api.chat.decode import decode_chat, decode_completion
from infermux.api.chat.encode import error_body
from infermux.api.dialect import Dialect
from infermux.api.exchange import Exchange
from infermux.api.listing import ModelCard, ModelList, model_card
from infermux.api.openapi import openapi_document
from infermux.api.tasks.embeddings import EmbeddingBody, EmbeddingList, decode_embeddings
from infermux.api.tasks.rerank import Ranking, RerankBody, decode_rerank
from infermux.api.tasks.transcriptions import Transcription, TranscriptionForm, decode_transcription
from infermux.gateway.service import Gateway

CHAT = Dialect("chat", decode_chat, error_body)
COMPLETIONS = Dialect("completions", decode_completion, error_body)
EMBEDDINGS = Dialect("embeddings", decode_embeddings, error_body)
RERANK = Dialect("rerank", decode_rerank, error_body)
TRANSCRIPTIONS = Dialect("transcriptions", decode_transcription, error_body, read_form)


class Status(Struct, omit_defaults=True):
    status: str
    # Preloads that failed, by model, with the error code of each.
    failed: dict[str, str] = {}


def public_routes(gateway: Gateway) -> list[HTTPRouteHandler]:
    @post("/v1/chat/completions", body=wire.ChatBody, reply=wire.Completion, streams=True)
    async def chat() -> ASGIResponse:
        """Continue a conversation."""
        return Exchange(gateway, CHAT)

    @post("/v1/completions", body=wire.CompletionBody, reply=wire.Completion, streams=True)
    async def completions() -> ASGIResponse:
        """Continue raw text, with no chat template."""
        return Exchange(gateway, COMPLETIONS)

    @post("/v1/embeddings", body=EmbeddingBody, reply=EmbeddingList)
    async def embeddings() -> ASGIResponse:
        """Turn texts into vectors of length 1."""
        return Exchange(gateway, EMBEDDINGS)

    @post("/v1/rerank", body=RerankBody, reply=Ranking)
    async def rerank() -> ASGIResponse:
        """Order documents by their relevance to a query."""
        return Exchange(gateway, RERANK)

    @post("/v1/audio/transcriptions", form=TranscriptionForm, reply=Transcription)
    async def transcriptions() -> ASGIResponse:
        """Write down speech."""
        return Exchange(gateway, TRANSCRIPTIONS)

    @get("/v1/models", reply=ModelList)
    async def models() -> ModelList:
        """List the models. Nothing is downloaded or loaded."""
        return ModelList(await asyncio.gather(*(model_card(gateway, n) for n in gateway.models)))

    @get("/v1/models/{name:path}", reply=ModelCard)
    async def model(name: FromPath[str]) -> ModelCard:
        """Describe one model, by any of its names."""
        return await model_card(gateway, gateway.names.find(name.removeprefix("/")))

    @get("/health", reply=Status)
    async def health() -> Status:
        """Say that the process is alive."""
        return Status("ok")

    @get("/ready", reply=Status)
    async def ready() -> Response[Status]:
        """Answer 503 until every preload has finished or failed."""
        if not gateway.settled.is_set():
            return Response(Status("loading"), status_code=503)
        failed = {
            name: error.code
            for name, error in gateway.preload_errors.items()
            if name in gateway.models
            and not any(served.unit and served.unit.instances for served in gateway.models[name])
        }
        return Response(Status("ready", failed))

    @get("/metrics")
    async def metrics() -> Response[bytes]:
        """Prometheus metrics."""
        return Response(
            gateway.metrics.render(), headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4}
        )

    @get(["/schema", "/schema/openapi.json"], reply=dict[str, Any])
    async def schema(request: Request[None, None, State]) -> dict[str, Any]:
        """This document."""
        return openapi_document(request.app)

    generating = [chat, completions, embeddings, rerank, transcriptions]
    return [*generating, models, model, health, ready, metrics, schema]
