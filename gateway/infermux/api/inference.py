"""The routes that use a model. Each is a dialect, and an `Exchange` does the rest."""

import functools
from typing import Any

from litestar import post
from litestar.handlers import HTTPRouteHandler
from litestar.response.base import ASGIResponse

from infermux.api.body import BodyBudget, read_form
from infermux.api.chat import wire as chat
from infermux.api.chat.decode import decode_chat, decode_completion
from infermux.api.chat.encode import error_body
from infermux.api.dialect import Dialect
from infermux.api.exchange import Exchange
from infermux.api.messages import encode as anthropic
from infermux.api.messages.decode import decode_count, decode_messages
from infermux.api.messages.wire import MessagesBody, TokenCount
from infermux.api.responses.decode import decode_response
from infermux.api.responses.store import Store
from infermux.api.responses.wire import ResponsesBody
from infermux.api.tasks.embeddings import EmbeddingBody, EmbeddingList, decode_embeddings
from infermux.api.tasks.rerank import Ranking, RerankBody, decode_rerank
from infermux.api.tasks.transcriptions import Transcription, TranscriptionForm, decode_transcription
from infermux.gateway.service import Gateway


def inference_routes(gateway: Gateway) -> list[HTTPRouteHandler]:
    bodies = BodyBudget()

    def route(path: str, summary: str, dialect: Dialect, **types: Any) -> HTTPRouteHandler:
        async def handle() -> ASGIResponse:
            return Exchange(gateway, dialect, bodies)

        handle.__doc__ = summary
        return post(path, **types)(handle)

    def streaming(body: type, reply: object = dict[str, Any]) -> dict[str, Any]:
        return {"body": body, "reply": reply, "streams": True}

    return [
        route(
            "/v1/chat/completions",
            "Continue a conversation.",
            Dialect("chat", decode_chat, error_body),
            **streaming(chat.ChatBody, chat.Completion),
        ),
        route(
            "/v1/completions",
            "Continue raw text, with no chat template.",
            Dialect("completions", decode_completion, error_body),
            **streaming(chat.CompletionBody, chat.Completion),
        ),
        route(
            "/v1/responses",
            "Continue a conversation, in OpenAI's Responses API.",
            Dialect("responses", functools.partial(decode_response, Store()), error_body),
            **streaming(ResponsesBody),
        ),
        route(
            "/v1/messages",
            "Continue a conversation, in Anthropic's Messages API.",
            Dialect("messages", decode_messages, anthropic.error_body),
            **streaming(MessagesBody),
        ),
        route(
            "/v1/messages/count_tokens",
            "Measure a prompt. Nothing is downloaded, loaded or evicted.",
            Dialect("count_tokens", decode_count, anthropic.error_body),
            body=MessagesBody,
            reply=TokenCount,
        ),
        route(
            "/v1/embeddings",
            "Turn texts into vectors of length 1.",
            Dialect("embeddings", decode_embeddings, error_body),
            body=EmbeddingBody,
            reply=EmbeddingList,
        ),
        route(
            "/v1/rerank",
            "Order documents by their relevance to a query.",
            Dialect("rerank", decode_rerank, error_body),
            body=RerankBody,
            reply=Ranking,
        ),
        route(
            "/v1/audio/transcriptions",
            "Write down speech.",
            Dialect("transcriptions", decode_transcription, error_body, read_form),
            form=TranscriptionForm,
            reply=Transcription,
        ),
    ]
