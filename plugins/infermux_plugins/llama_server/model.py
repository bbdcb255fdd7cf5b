"""A model in a running llama-server."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from msgspec import structs

from infermux.sdk import (
    Event,
    Finish,
    GenerationStats,
    InfermuxError,
    Request,
    ServerModel,
    anchored,
    request_body,
)
from infermux.sdk.unstable import llama_server_budget, thinking_limit
from infermux_plugins.llama_server.admission import Claim, SharedCache, with_resumption
from infermux_plugins.llama_server.slots import ServerSlots
from infermux_plugins.llama_server.speculation import check_logprobs

# Only the projector knows an item's real count. With most, a large image takes about this many.
_MEDIA_TOKENS = 1024


class _Timings(msgspec.Struct):
    draft_n: int = 0
    draft_n_accepted: int = 0


class _LastChunk(msgspec.Struct):
    timings: _Timings


class LlamaServerModel(ServerModel):
    scores_are_logits = has_tokenizer = True
    slots: ServerSlots
    # The server chooses each request's slot, unless slots are saved or a request has had a salt.
    chooses_slots = has_tenants = False

    @functools.cached_property
    def _has_own_budget(self) -> bool:
        return any(word.partition("=")[0] == "--reasoning-budget" for word in self.launch.args)

    @functools.cached_property
    def _cache(self) -> SharedCache:
        return SharedCache(self.context or 2**31, self._prompt_size)

    @functools.cached_property
    def _claims(self) -> dict[object, Claim]:
        """The claim of each task that is reading a reply, for `heard` to find."""
        return {}

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        check_logprobs(self.variant, request)
        self.variant.check_adapter(request)
        if wanted := request.response_format:
            wanted = structs.replace(wanted, schema=anchored(wanted.schema))
            request = structs.replace(request, response_format=wanted)
        if adapters := self.variant.adapters:
            scales = [
                {"id": n, "scale": float(a == request.adapter)} for n, a in enumerate(adapters)
            ]
            request = structs.replace(request, extra=request.extra | {"lora": scales})
        # A resumed reply keeps the first limit, since the server counts the thought so far.
        request = structs.replace(request, extra=request.extra | self._budget_fields(request))
        async with contextlib.aclosing(with_resumption(request, self._attempt)) as events:
            async for event in events:
                yield event

    async def _attempt(self, request: Request, min_tokens: int) -> AsyncGenerator[Event, None]:
        async with contextlib.AsyncExitStack() as stack:
            claim = await stack.enter_async_context(self._cache.room_for(request, min_tokens))
            slot = None
            self.has_tenants |= bool(request.cache_salt)
            if self.has_tenants or (self.chooses_slots and "id_slot" not in request.extra):
                slot = await stack.enter_async_context(self.slots.slot_for(request))
                extra = request.extra | {"id_slot": slot.number}
                if slot.salt != request.cache_salt:
                    slot.salt, extra["cache_prompt"] = None, False
                request = structs.replace(request, extra=extra)
            events = await stack.enter_async_context(contextlib.aclosing(super().generate(request)))
            while True:
                self._claims[task := asyncio.current_task()] = claim
                try:
                    event = await anext(events, None)
                finally:
                    del self._claims[task]
                if event is None:
                    return
                if slot:
                    slot.prefilled, slot.salt = True, request.cache_salt
                if slot and isinstance(event, Finish):
                    slot.size = event.usage.prompt + event.usage.completion
                    stats = event.shortcuts or GenerationStats()
                    stats = structs.replace(stats, restored="disk" if slot.restored else None)
                    event = structs.replace(event, shortcuts=stats)
                yield event

    def thinking_fields(self, request: Request) -> dict[str, Any]:
        """Add none, since `generate` has put them in `extra`."""
        return {}

    def _budget_fields(self, request: Request) -> dict[str, Any]:
        if request.thinking_budget is None and self._has_own_budget:
            return {}
        template = self.chat_template or ""
        limit = thinking_limit(request, request.max_tokens, template)
        return llama_server_budget(request, limit, template)

    def stats(self, chunk: bytes) -> GenerationStats | None:
        with contextlib.suppress(ValueError):
            timings = msgspec.json.decode(chunk, type=_LastChunk).timings
            return GenerationStats(None, timings.draft_n, timings.draft_n_accepted)
        return None

    def heard(self) -> None:
        super().heard()
        self._cache.count_chunk(self._claims[asyncio.current_task()])

    async def _prompt_size(self, request: Request) -> int:
        if not (tokens := await self.prompt_tokens(request)):
            # Claim the whole cache, so the request runs alone and gets the server's own error.
            return self.context or 0
        return len(tokens) + _MEDIA_TOKENS * len(request.media())

    async def prompt_tokens(self, request: Request) -> list[int]:
        """Return a prompt's text tokens, or an empty list if the server refuses the prompt."""

        async def ask(route: str, body: object) -> Any:
            return msgspec.json.decode(await self.call("POST", f"{self.origin}/{route}", body))

        if isinstance(request.prompt, tuple):
            return list(request.prompt)
        try:
            text = request.prompt
            if text is None:
                text = (await ask("apply-template", request_body(request, self.model)))["prompt"]
            return list((await ask("tokenize", {"content": text, "add_special": True}))["tokens"])
        except (InfermuxError, ValueError, LookupError):
            return []
