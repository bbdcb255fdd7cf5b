"""What every embedder and reranker does with tokens: check, truncate and batch them."""

from collections.abc import Iterator, Sequence

from infermux.core.errors import ContextLengthExceeded, InvalidRequest
from infermux.core.operations import Embed, Embeddings, Rerank, Scores
from infermux.core.prefixes import common_prefix
from infermux.runtime.task_model import TaskBackend


def check_own_ids(ids: Sequence[int], markers: Sequence[int]) -> None:
    """Refuse token ids that lack the `markers` which the model's tokenizer puts around an input."""
    ends = (ids[0] == markers[0], ids[-1] == markers[-1]) if markers else (False,)
    if not (all(ends) if len(markers) > 1 else any(ends)):
        raise _foreign_ids_error()


def _foreign_ids_error() -> InvalidRequest:
    return InvalidRequest(
        "`input` has token ids that cannot be shown to be this model's, so its vectors could be "
        "wrong. LangChain's OpenAIEmbeddings sends tiktoken's ids by default.",
        "Send text: in LangChain, set `check_embedding_ctx_length=False`.",
        param="input",
    )


class EncoderBackend(TaskBackend):
    """A subclass supplies `window`, `vocabulary_size`, `tokenize`, and `vectors` or `relevance`."""

    window: int
    vocabulary_size: int
    # Inputs of about one length go to `vectors` together, up to this many tokens with padding.
    batch_tokens = 0

    def tokenize(self, text: str, document: str | None = None) -> tuple[list[int], list[int]]:
        """Return the tokens and token types of a text, or of a query and a document."""
        raise NotImplementedError

    def vectors(self, batch: list[list[int]], prefix: int) -> list[list[float]]:
        """Embed each input. Its first `prefix` tokens are the model's instruction prompt."""
        raise NotImplementedError

    def relevance(self, tokens: list[int], types: list[int]) -> float:
        raise NotImplementedError

    def embeddings(self, task: Embed) -> Iterator[Embeddings]:
        limit, suffix = self._token_limit(task, "input")
        inputs, cut = [], 0
        for index, item in enumerate(task.inputs):
            tokens = self.tokenize(item)[0] if isinstance(item, str) else self._checked_ids(item)
            _check(tokens, limit, task, "input", index)
            inputs.append(_truncate(tokens, limit, suffix))
            cut += len(tokens) > limit
            if index % 256 == 255:
                yield Embeddings([])
        prefix = len(self.tokenize(task.prefix)[0]) - suffix if task.prefix else 0
        found: dict[int, list[float]] = {}
        for batch in self._batches(inputs):
            found |= zip(batch, self.vectors([inputs[at] for at in batch], prefix), strict=True)
            yield Embeddings([])
        yield Embeddings([found[at] for at in range(len(inputs))], sum(map(len, inputs)), cut)

    def scores(self, task: Rerank) -> Iterator[Scores]:
        """Score each document alone, so that not even rounding depends on the others."""
        limit, suffix = self._token_limit(task, "query", task.query)
        for index, document in enumerate(task.documents):
            whole = self.tokenize(task.query, document)
            _check(whole[0], limit, task, "documents", index)
            tokens, types = (_truncate(row, limit, suffix) for row in whole)
            yield Scores([self.relevance(tokens, types)], len(tokens), int(len(whole[0]) > limit))

    def _token_limit(self, task: Embed | Rerank, param: str, *query: str) -> tuple[int, int]:
        """Return an input's token limit, and how many special tokens follow its text."""
        fixed, longer = (self.tokenize(*(*query, text))[0] for text in ("", "a"))
        if len(fixed) >= self.window:
            error = ContextLengthExceeded.of(len(fixed) + 1, self.window)
            raise ContextLengthExceeded(str(error), f"Shorten `{param}`.", param=param)
        if task.max_tokens and len(fixed) >= task.max_tokens:
            name = "truncate_prompt_tokens"
            cause = f"`{name}` leaves no room for the text."
            raise InvalidRequest(cause, f"Make it more than {len(fixed)}.", param=name)
        suffix = len(fixed) - common_prefix(fixed, longer)
        return min(task.max_tokens or self.window, self.window), suffix

    def _checked_ids(self, ids: tuple[int, ...]) -> list[int]:
        check_own_ids(ids, self.tokenize("")[0])
        if not 0 <= min(ids) <= max(ids) < self.vocabulary_size:
            raise _foreign_ids_error()
        return list(ids)

    def _batches(self, inputs: list[list[int]]) -> Iterator[list[int]]:
        batch: list[int] = []
        for at in sorted(range(len(inputs)), key=lambda at: len(inputs[at])):
            if batch and (len(batch) + 1) * len(inputs[at]) > self.batch_tokens:
                yield batch
                batch = []
            batch.append(at)
        yield batch


def _check(tokens: list[int], limit: int, task: Embed | Rerank, param: str, index: int) -> None:
    if not tokens:
        raise InvalidRequest(f"`{param}[{index}]` has no tokens.", "Send text.", param=param)
    if len(tokens) > limit and not task.truncate:
        raise ContextLengthExceeded.of(len(tokens), limit).of_item(param, index)


def _truncate(row: list[int], limit: int, suffix: int) -> list[int]:
    return row if len(row) <= limit else row[: limit - suffix] + row[len(row) - suffix :]
