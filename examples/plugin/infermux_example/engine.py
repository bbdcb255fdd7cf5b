"""An engine that reads the format, and does the operation."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

from infermux import sdk
from infermux_example.format import read_phrases
from infermux_example.operation import LookUp, Matches


class Phrasebook(sdk.Model):
    # Its replies may have tool calls in them, as text.
    leaves_markup = True

    def __init__(self, phrases: dict[str, str]) -> None:
        self._phrases = phrases

    async def generate(self, request: sdk.Request) -> AsyncGenerator[sdk.Event, None]:
        question = "".join(p.text for p in request.messages[-1].parts if isinstance(p, sdk.Text))
        reply = self._phrases.get(question, "I don't know.")
        yield sdk.Started()
        stops = sdk.StopScanner(request.stop)
        kept = reply[: request.max_tokens]
        yield sdk.TextDelta(stops.feed(kept) + stops.finish())
        reason: sdk.FinishReason = "stop" if stops.found or kept == reply else "length"
        yield sdk.Finish(reason, sdk.Usage(len(question), len(kept)), stops.found)

    async def look_up(self, task: LookUp) -> Matches:
        return Matches([question for question in self._phrases if task.word in question])


class PhrasebookEngine(sdk.Engine):
    name = "phrasebook"
    formats = ("phrasebook",)

    async def inspect(self, variant: sdk.Variant) -> sdk.Capabilities:
        return sdk.Capabilities(
            operations=frozenset({"generate", "look_up"}), features=frozenset({"tools"})
        )

    @contextlib.asynccontextmanager
    async def open(
        self, variant: sdk.Variant, placement: sdk.Placement
    ) -> AsyncIterator[sdk.Model]:
        assert variant.weights
        yield Phrasebook(await asyncio.to_thread(read_phrases, variant.weights.path))
