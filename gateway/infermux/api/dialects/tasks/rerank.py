"""/v1/rerank, as Cohere's and Jina's clients send it."""

import math
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from infermux.api.dialects.tasks.embeddings import (
    InputUsage,
    Truncation,
    check_inputs,
    truncation_fields,
)
from infermux.core.dialect import Endpoint, OperationSpec, TaskCall, parse_body
from infermux.core.limits import Limits
from infermux.core.operations import Rerank, Scores
from infermux.core.record import Record


class Document(Struct):
    text: str


class RerankBody(Struct):
    query: Annotated[str, Meta(min_length=1)]
    documents: Annotated[list[str | Document], Meta(min_length=1)]
    model: str | None = None
    top_n: Annotated[int, Meta(ge=0)] | None = None
    return_documents: bool | None = None
    truncate_prompt_tokens: Truncation = None


class Ranked(Struct):
    index: int
    relevance_score: float
    document: Document | UnsetType = UNSET


class Ranking(Struct):
    id: str
    model: str
    results: list[Ranked]
    usage: InputUsage


def decode_rerank(raw: dict[str, Any], limits: Limits, record: Record) -> TaskCall:
    body = parse_body(raw, RerankBody)
    check_inputs(len(body.documents), limits, "documents")
    texts = tuple(item if isinstance(item, str) else item.text for item in body.documents)

    def render(answer: Scores) -> bytes:
        best = sorted(enumerate(answer.scores), key=lambda pair: -pair[1])[: body.top_n or None]
        results = [
            Ranked(index, score, Document(texts[index]) if body.return_documents else UNSET)
            for index, score in best
        ]
        usage = InputUsage(answer.tokens, answer.tokens)
        return msgspec.json.encode(Ranking(f"rerank-{record.id}", record.model, results, usage))

    task = Rerank(
        model=body.model or "",
        query=body.query,
        documents=tuple(text or " " for text in texts),
        **truncation_fields(body.truncate_prompt_tokens),
    )
    return TaskCall(task, render)


def _is_sound(task: Rerank, answer: Scores) -> bool:
    return len(answer.scores) == len(task.documents) and math.isfinite(sum(answer.scores))


RERANK = OperationSpec(
    name="rerank",
    task=Rerank,
    answer=Scores,
    is_sound=_is_sound,
    endpoints=tuple(
        Endpoint(
            name="rerank",
            path=path,
            summary="Order documents by their relevance to a query.",
            decode=decode_rerank,
            body=RerankBody,
            reply=Ranking,
        )
        # /v1/reranking is llama-server's alias, and /v2/rerank is Cohere's second version.
        for path in ("/v1/rerank", "/v1/reranking", "/v2/rerank")
    ),
)
