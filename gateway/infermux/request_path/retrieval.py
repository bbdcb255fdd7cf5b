"""What embedding and reranking need on any engine: the model's prompts, and inputs that fit."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import structs

from infermux.core.errors import ContextLengthExceeded, InvalidRequest, did_you_mean, quote
from infermux.core.operations import Embed, Embeddings, Rerank, Scores
from infermux.core.record import Record
from infermux.core.variant import Capabilities
from infermux.request_path.demands import MAX_CHARACTERS_PER_TOKEN

Ask = Callable[[Embed | Rerank], Awaitable[Any]]
# The share of a too-long input to keep, if the engine does not say how long it was.
_DEFAULT_KEPT_SHARE = 0.9
# A text has at most one token for each byte, plus this many special tokens.
_MAX_SPECIAL_TOKENS = 4
_CONCURRENCY = 8
_MAX_TEXT_CHARACTERS = 2**21
# The names that models give the prompt for each side of a search.
_QUERY_NAMES = ("query", "search_query", "retrieval.query")
_DOCUMENT_NAMES = ("document", "passage", "corpus", "search_document", "retrieval.passage")


async def answer(
    task: Embed | Rerank, capabilities: Capabilities, ask: Ask, record: Record
) -> object:
    if isinstance(task, Embed) and not capabilities.adds_prompts:
        prefix = _find_prompt(task, capabilities.prompts)
        texts = tuple(prefix + item if isinstance(item, str) else item for item in task.inputs)
        task = structs.replace(task, inputs=texts, prefix=prefix or task.prefix)
    task, is_clipped = _clipped(task, capabilities.context)
    found = await (ask(task) if capabilities.truncates else _ask_truncating(task, ask, 0))
    if found.truncated or is_clipped:
        record.leave_out("end_of_input")
    return found


def _clipped(task: Embed | Rerank, window: int | None) -> tuple[Embed | Rerank, bool]:
    """Cut any text that is far longer than the window. Also returns whether any was cut.

    A tokenizer needs some 60 bytes of memory for each character that it is given.
    """
    if not window:
        return task, False
    longest, items = min(MAX_CHARACTERS_PER_TOKEN * window, _MAX_TEXT_CHARACTERS), _items(task)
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


def _find_prompt(task: Embed, prompts: dict[str, str]) -> str:
    """Find the model's prompt by `prompt_name`, which must exist, or by the hint `input_type`."""
    if name := task.prompt_name:
        if name not in prompts:
            remedy = did_you_mean(name, filter(None, prompts)) or "It has none, so leave it out."
            cause = f"This model has no prompt named {quote(name)}."
            raise InvalidRequest(cause, remedy, param="prompt_name")
        return prompts[name]
    alike = next((side for side in (_QUERY_NAMES, _DOCUMENT_NAMES) if task.input_type in side), ())
    return next((prompts[n] for n in (task.input_type, *alike, "") if n in prompts), "")


async def _ask_truncating(task: Embed | Rerank, ask: Ask, first: int) -> Embeddings | Scores:
    """Ask an engine that cannot truncate, and retry with shorter inputs if it refuses.

    Servers do not say which item was too long, so a batch is halved, and they may not expose a
    tokenizer, so an item is cut by characters. `first` is the index of the task's first item.
    """
    items, cut = _items(task), False
    if (may_exceed := _may_exceed_max_tokens(task)) and len(items) > 1:
        return await _ask_one_by_one(task, ask, first)
    while True:
        try:
            found: Embeddings | Scores = await ask(task)
            if may_exceed and not found.tokens:
                cause = "This model's server does not count tokens, so it cannot cut to a number."
                raise InvalidRequest(cause, "Use -1.", param="truncate_prompt_tokens")
            if len(items) == 1 and task.max_tokens and found.tokens > task.max_tokens:
                raise ContextLengthExceeded.of(found.tokens, task.max_tokens)
            return structs.replace(found, truncated=found.truncated + cut)
        except ContextLengthExceeded as error:
            if half := len(items) // 2:
                head = await _ask_truncating(_with_items(task, items[:half]), ask, first)
                tail = await _ask_truncating(_with_items(task, items[half:]), ask, first + half)
                return _joined([head, tail])
            known = 0 < error.context <= error.tokens
            share = 0.98 * error.context / error.tokens if known else _DEFAULT_KEPT_SHARE
            items, cut = (_start_of(items[0], int(len(items[0]) * share)),), True
            if not (task.truncate and items[0]):
                param = "input" if isinstance(task, Embed) else "documents"
                raise error.of_item(param, first) from None
            task = _with_items(task, items)


def _start_of(item: str | tuple[int, ...], length: int) -> str | tuple[int, ...]:
    """Cut an item to `length`. Token ids keep their last, which is the end marker."""
    return item[:length] if isinstance(item, str) or length < 2 else (*item[: length - 1], item[-1])


def _may_exceed_max_tokens(task: Embed | Rerank) -> bool:
    if not task.max_tokens:
        return False
    beside = _MAX_SPECIAL_TOKENS + (len(task.query.encode()) if isinstance(task, Rerank) else 0)
    sizes = (len(item.encode() if isinstance(item, str) else item) for item in _items(task))
    return beside + max(sizes) > task.max_tokens


async def _ask_one_by_one(task: Embed | Rerank, ask: Ask, first: int) -> Embeddings | Scores:
    """Send each item alone to learn its token count, since a server counts only whole batches."""
    waiting, found = enumerate(_items(task), first), {}

    async def work() -> None:
        for at, item in waiting:
            found[at] = await _ask_truncating(_with_items(task, (item,)), ask, at)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(_CONCURRENCY):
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
