"""Several choices as one stream of events. Engines only ever see one choice at a time."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing

from msgspec import structs

from infermux.core.events import Event, Finish, Started, Usage
from infermux.core.request import Request

Generate = Callable[[Request], AsyncGenerator[Event, None]]


def all_choices(
    requests: Sequence[Request], n: int, generate: Generate
) -> AsyncGenerator[Event, None]:
    """Stream `n` choices for each request, with one `Started`. Each prompt is counted once."""
    if len(requests) == n == 1:
        return generate(requests[0])
    return _merged([_seeded(request, k) for request in requests for k in range(n)], n, generate)


def _seeded(request: Request, choice: int) -> Request:
    """Offset the seed, or all the choices would be the same."""
    if (seed := request.sampling.seed) is None or choice == 0:
        return request
    sampling = structs.replace(request.sampling, seed=(seed + choice) % 2**63)
    return structs.replace(request, sampling=sampling)


async def _merged(
    requests: Sequence[Request], n: int, generate: Generate
) -> AsyncGenerator[Event, None]:
    queue: asyncio.Queue[Event | Exception | None] = asyncio.Queue(len(requests))

    usages: list[list[Usage]] = [[] for _ in range(len(requests) // n)]

    def counted(prompt: int, usage: Usage) -> Usage:
        """Count the prompt in its last choice only. A hit on a sibling's prefill is not counted."""
        usages[prompt].append(usage)
        if len(usages[prompt]) < n:
            return structs.replace(usage, prompt=0, cached=0)
        return structs.replace(usage, cached=min(each.cached for each in usages[prompt]))

    async def run(index: int) -> None:
        try:
            async with aclosing(generate(requests[index])) as events:
                async for event in events:
                    if isinstance(event, Finish):
                        event = structs.replace(event, usage=counted(index // n, event.usage))
                    await queue.put(structs.replace(event, index=index))
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    tasks = [asyncio.create_task(run(index)) for index in range(len(requests))]
    try:
        # Nothing goes out until every prompt has been accepted, so that a refusal keeps its status.
        running, unaccepted = len(tasks), set(range(len(usages)))
        held: list[Event] = [Started()]
        while running:
            match await queue.get():
                case None:
                    running -= 1
                case Exception() as error:
                    raise error
                case Started(index):
                    unaccepted.discard(index // n)
                case event:
                    held.append(event)
            if not unaccepted:
                for ready in held:
                    yield ready
                held.clear()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
