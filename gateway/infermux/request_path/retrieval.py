"""What embedding and reranking need on any engine: the model's prompts, and inputs that fit."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import structs

from infermux.core.engine import Capabilities
from infermux.core.errors import ContextLengthExceeded, InvalidRequest, did_you_mean, quote
from infermux.core.operations import Embed, Embeddings, Rerank, Scores
from infermux.core.record import Record
from infermux.request_path.demands import MOST_CHARACTERS_PER_TOKEN

Ask = Callable[[Embed | Rerank], Awaitable[Any]]
# For an engine that does not say by how much.
_BLIND_SHARE = 0.9
# A text has no more tokens than it has bytes, but for its model's markers.
_MARKERS = 4
_AT_ONCE = 8
_LONGEST_TEXT = 2**21
# The names that models give the prompt for each side of a search.
_QUERY = ("query", "search_query", "retrieval.query")
_DOCUMENT = ("document", "passage", "corpus", "search_document", "retrieval.passage")


async def answer(task: Embed | Rerank, able: Capabilities, ask: Ask, record: Record) -> object:
    if (
        isinstance(task, Embed)
        and not able.adds_prompts
        and (prefix := _prompt(task, able.prompts))
    ):
        texts = tuple(prefix + item if isinstance(item, str) else item for item in task.inputs)
        task = structs.replace(task, inputs=texts, prefix=prefix)
    task, is_clipped = _clipped(task, able.context)
    found = await (ask(task) if able.truncates else _fitted(task, ask, 0))
    if found.truncated or is_clipped:
        record.leave_out("end_of_input")
    return found


def _clipped(task: Embed | Rerank, window: int | None) -> tuple[Embed | Rerank, bool]:
    """The task with no text far longer than its window could take, and whether any was cut.

    A tokenizer needs some 60 bytes of memory for each character that it is given.
    """
    if not window:
        return task, False
    longest, items = min(MOST_CHARACTERS_PER_TOKEN * window, _LONGEST_TEXT), _items(task)
    if isinstance(task, Rerank) and len(task.query) > longest:
        error = ContextLengthExceeded.of(max(len(task.query) // 4, window + 1), window)
        raise ContextLengthExceeded(str(error), "Shorten `query`.", param="query")
    too_long = [
        at for at, item in enumerate(items) if isinstance(item, str) and len(item) > longest
    ]
    if too_long and not task.truncate:
        error = ContextLengthExceeded.of(max(len(items[too_long[0]]) // 4, window + 1), window)
        raise error.of_item("input" if isinstance(task, Embed) else "documents", too_long[0])
    kept = tuple(item[:longest] if isinstance(item, str) else item for item in items)
    return _with_items(task, kept), bool(too_long)


def _prompt(task: Embed, prompts: dict[str, str]) -> str:
    """A prompt's name is a demand, and the type of the input is a hint."""
    if name := task.prompt_name:
        if name not in prompts:
            remedy = did_you_mean(name, filter(None, prompts)) or "It has none, so leave it out."
            cause = f"This model has no prompt named {quote(name)}."
            raise InvalidRequest(cause, remedy, param="prompt_name")
        return prompts[name]
    alike = next((names for names in (_QUERY, _DOCUMENT) if task.input_type in names), ())
    return next((prompts[n] for n in (task.input_type, *alike, "") if n in prompts), "")


async def _fitted(task: Embed | Rerank, ask: Ask, first: int) -> Embeddings | Scores:
    """Servers do not say which item they refused, so a refused batch is halved.

    Nor do they all share their tokenizers, so an item is cut by its share of characters.
    """
    items, cut = _items(task), False
    if (doubtful := _may_pass_cap(task)) and len(items) > 1:
        return await _one_by_one(task, ask, first)
    while True:
        try:
            found: Embeddings | Scores = await ask(task)
            if doubtful and not found.tokens:
                cause = "This model's server does not count tokens, so it cannot cut to a number."
                raise InvalidRequest(cause, "Use -1.", param="truncate_prompt_tokens")
            if len(items) == 1 and task.max_tokens and found.tokens > task.max_tokens:
                raise ContextLengthExceeded.of(found.tokens, task.max_tokens)
            return structs.replace(found, truncated=found.truncated + cut)
        except ContextLengthExceeded as error:
            if len(items) > 1:
                return await _halved(task, ask, first)
            known = 0 < error.context <= error.tokens
            share = 0.98 * error.context / error.tokens if known else _BLIND_SHARE
            items, cut = (_start_of(items[0], int(len(items[0]) * share)),), True
            if not (task.truncate and items[0]):
                param = "input" if isinstance(task, Embed) else "documents"
                raise error.of_item(param, first) from None
            task = _with_items(task, items)


def _start_of(item: str | tuple[int, ...], length: int) -> str | tuple[int, ...]:
    """Token ids keep the marker at their end."""
    return item[:length] if isinstance(item, str) or length < 2 else (*item[: length - 1], item[-1])


def _may_pass_cap(task: Embed | Rerank) -> bool:
    if not task.max_tokens:
        return False
    beside = _MARKERS + (len(task.query.encode()) if isinstance(task, Rerank) else 0)
    sizes = (len(item.encode() if isinstance(item, str) else item) for item in _items(task))
    return beside + max(sizes) > task.max_tokens


async def _halved(task: Embed | Rerank, ask: Ask, first: int) -> Embeddings | Scores:
    items = _items(task)
    half = len(items) // 2
    a = await _fitted(_with_items(task, items[:half]), ask, first)
    b = await _fitted(_with_items(task, items[half:]), ask, first + half)
    return _joined([a, b])


async def _one_by_one(task: Embed | Rerank, ask: Ask, first: int) -> Embeddings | Scores:
    """A server counts the tokens of a whole batch, so only then is each item's count known."""
    waiting, found = enumerate(_items(task), first), {}

    async def work() -> None:
        for at, item in waiting:
            found[at] = await _fitted(_with_items(task, (item,)), ask, at)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(_AT_ONCE):
                group.create_task(work())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return _joined([found[at] for at in sorted(found)])


def _joined(parts: list[Embeddings | Scores]) -> Embeddings | Scores:
    values, tokens, truncated = zip(*map(structs.astuple, parts), strict=True)
    return type(parts[0])([one for some in values for one in some], sum(tokens), sum(truncated))


def _items(task: Embed | Rerank) -> tuple[str | tuple[int, ...], ...]:
    return task.inputs if isinstance(task, Embed) else task.documents


def _with_items(task: Embed | Rerank, items: object) -> Embed | Rerank:
    return structs.replace(task, **{"inputs" if isinstance(task, Embed) else "documents": items})
