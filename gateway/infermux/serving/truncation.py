"""Embedding texts that are too long, for a client that asks to have them cut."""

from collections.abc import Awaitable, Callable

from msgspec import structs

from infermux.core.errors import ContextLengthExceeded
from infermux.core.operations import Embed, Embeddings
from infermux.core.record import Record

# For an engine that does not say by how much.
_BLIND_SHARE = 0.9


async def embed_cut(
    task: Embed, embed: Callable[[Embed], Awaitable[object]], record: Record
) -> Embeddings:
    """No engine says which input it refused, so a refused batch is halved."""
    while True:
        try:
            answer = await embed(task)
        except ContextLengthExceeded as error:
            if (half := len(task.inputs) // 2) > 0:
                parts = task.inputs[:half], task.inputs[half:]
                a, b = [
                    await embed_cut(structs.replace(task, inputs=p), embed, record) for p in parts
                ]
                return Embeddings(a.vectors + b.vectors, a.tokens + b.tokens)
            (text,) = task.inputs
            known = 0 < error.context <= error.tokens
            share = 0.98 * error.context / error.tokens if known else _BLIND_SHARE
            if not (start := text[: int(len(text) * share)]):
                raise
            task = structs.replace(task, inputs=(start,))
            record.leave_out("end_of_input")
        else:
            assert isinstance(answer, Embeddings)
            return answer
