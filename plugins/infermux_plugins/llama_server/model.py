"""A model in a running llama-server."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from infermux.sdk import Event, InfermuxError, Request, ServerModel, request_body
from infermux_plugins.llama_server.admission import Claim, SharedCache, resumed

# Only the projector knows. A large image takes about this many with most of them.
_MEDIA_TOKENS = 1024


class LlamaServerModel(ServerModel):
    scores_are_logits = True

    @functools.cached_property
    def _cache(self) -> SharedCache:
        return SharedCache(self.context or 2**31, self._prompt_tokens)

    @functools.cached_property
    def _claims(self) -> dict[object, Claim]:
        """By the task that is reading its reply."""
        return {}

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        async with contextlib.aclosing(resumed(request, self._attempt)) as events:
            async for event in events:
                yield event

    async def _attempt(self, request: Request, least: int) -> AsyncGenerator[Event, None]:
        async with (
            self._cache.room_for(request, least) as claim,
            contextlib.aclosing(super().generate(request)) as events,
        ):
            while True:
                self._claims[task := asyncio.current_task()] = claim
                try:
                    event = await anext(events, None)
                finally:
                    del self._claims[task]
                if event is None:
                    return
                yield event

    def heard(self) -> None:
        super().heard()
        self._cache.grew(self._claims[asyncio.current_task()])

    async def _prompt_tokens(self, request: Request) -> int:
        async def ask(route: str, body: object) -> Any:
            return msgspec.json.decode(await self.call("POST", f"{self.origin}/{route}", body))

        if isinstance(request.prompt, tuple):
            return len(request.prompt)
        try:
            text = request.prompt
            if text is None:
                text = (await ask("apply-template", request_body(request, self.model)))["prompt"]
            tokens = (await ask("tokenize", {"content": text, "add_special": True}))["tokens"]
        except (InfermuxError, ValueError, LookupError):
            # It runs alone, and the server then says what is wrong with it.
            return self.context or 0
        return len(tokens) + _MEDIA_TOKENS * len(request.media())
