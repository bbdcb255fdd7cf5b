"""Turning a request to fill in the middle into token ids, which any engine can continue."""

from typing import Any

from msgspec import structs

from infermux.catalog.entry import CatalogEntry
from infermux.core.errors import InvalidRequest
from infermux.core.model import Model
from infermux.core.operations import Tokenize, Tokenized
from infermux.core.request import Request
from infermux.prompting.infill import INFILL_MARKERS, InfillTokens, flatten_layout
from infermux.request_path.checks import checked_answer
from infermux.request_path.tokenizing import TOKENIZING
from infermux.runtime.threads import in_background
from infermux.weights.metadata import token_ids


async def infill_tokens(entry: CatalogEntry) -> InfillTokens | None:
    """Read the infill tokens from a variant's weights, if those are on this machine."""
    if not (weights := entry.variant and entry.variant.weights):
        return None
    return InfillTokens.among(await in_background(lambda: token_ids(weights, INFILL_MARKERS)))


async def as_tokens(request: Request, model: Model, entry: CatalogEntry) -> Request:
    variant, infill = entry.variant, request.infill
    assert variant
    assert infill

    async def tokenize(*texts: str, **how: Any) -> list[list[int]]:
        task = Tokenize(model=request.model, relay=request.relay, texts=texts, **how)
        answer = await checked_answer(model, TOKENIZING, task, variant.engine)
        assert isinstance(answer, Tokenized)
        return answer.ids

    tokens = await infill_tokens(entry) or entry.infill_tokens
    if tokens is None and not variant.weights:
        found = zip(
            INFILL_MARKERS, await tokenize(*INFILL_MARKERS, parse_special=True), strict=True
        )
        tokens = InfillTokens.among({name: ids[0] for name, ids in found if len(ids) == 1})
        entry.infill_tokens = tokens
    if tokens is None:
        raise InvalidRequest(
            "This model has no tokens for filling in the middle, and so takes no `suffix`.",
            "Choose a code model, such as Qwen's Coder.",
            param="suffix",
        )
    layout = tokens.layout(infill, str(request.prompt or ""))
    texts = (part for part in layout if isinstance(part, str))
    start, *encoded = await tokenize("", *texts, add_special=True)
    prompt = (*start, *flatten_layout(layout, encoded))
    return structs.replace(request, prompt=prompt, stop_tokens=dict(tokens.ends), infill=None)
